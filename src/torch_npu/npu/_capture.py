"""Records the npu operators that a thread calls, so that they can run again on the same buffers.

On the chip, captured operators do not run. Here they do, because that is how their results get a
shape. So the end of a capture undoes every write, and fills the floating results with NaN.
"""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_npu._chips import rules
from torch_npu._core import native

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_SYNCHRONISING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_UNDECLARED_WRITES = ("running_mean", "running_var")
_INDEXING = ("aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_")


class _Current(threading.local):
    recorder: "Recorder | None" = None


current = _Current()


def refuse_synchronisation(what: str) -> None:
    if current.recorder is not None:
        current.recorder.failed = True
        rules.refuse(
            f"{what} makes the host wait for the device, which is not permitted while a stream "
            "is capturing an NPUGraph. Move it out of the capture."
        )


@dataclass
class Step:
    operator: Any
    arguments: dict[str, Any]
    results: list[Tensor | None]  # None for a result that has no memory of its own

    def run(self) -> None:
        results = _finished(self.operator, self.operator(**self.arguments))
        for kept, result in zip(self.results, tree_leaves(results), strict=True):
            if kept is not None:
                kept.copy_(result)


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.failed = False
        self._known_storages: set[int] = set()  # made during the capture, or saved already
        self._undo: list[Callable[[], object]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import Dynamo

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if _is_composite(func):  # these arrive whole in inference mode
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        names = (argument.name for argument in func._schema.arguments)
        arguments = dict(zip(names, args, strict=False)) | kwargs
        inputs = _tensors(arguments)
        devices = [tensor.device for tensor in inputs] + [kwargs.get("device")]
        kinds = {device.type for device in devices if device is not None}
        if "npu" not in kinds:
            return func(*args, **kwargs)
        if _synchronises(func, arguments, kinds):
            refuse_synchronisation(func._schema.name)
        if func is torch.ops.aten.lift_fresh.default or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)

        written = _written(func, arguments)
        for tensor in written:
            self._save(tensor)
        if torch.Tag.nondeterministic_seeded in func.tags:
            self._save_generator(arguments.get("generator"), devices)
        results = _finished(func, func(*args, **kwargs))
        taken = {_storage_id(tensor) for tensor in inputs}
        kept = [
            leaf.data if isinstance(leaf, Tensor) and _storage_id(leaf) not in taken else None
            for leaf in tree_leaves(results)
        ]
        self._known_storages.update(map(_storage_id, _tensors(kept)))
        if written or _tensors(kept):
            copies = func._schema.name in ("aten::copy_", "aten::_to_copy")
            keep = Tensor.data.__get__ if copies else _buffer_or_value  # type: ignore[attr-defined]
            self.steps.append(Step(func, tree_map_only(Tensor, keep, arguments), kept))
        return results

    def undo(self) -> None:
        with torch.inference_mode():
            while self._undo:
                self._undo.pop()()
            for result in _tensors([step.results for step in self.steps]):
                if result.is_floating_point():
                    result.fill_(torch.nan)

    def _save(self, tensor: Tensor) -> None:
        if tensor.numel() and _storage_id(tensor) not in self._known_storages:
            self._known_storages.add(_storage_id(tensor))
            on_npu = tensor.device.type == "npu"
            memory: Any = native.physical_bytes(tensor) if on_npu else tensor.untyped_storage()
            self._undo.append(functools.partial(memory.copy_, memory.clone()))

    def _save_generator(self, generator: Any, devices: list[Any]) -> None:
        index = next(device.index for device in devices if device and device.type == "npu")
        generator = generator or native.default_generator(-1 if index is None else index)
        self._undo.append(functools.partial(generator.set_state, generator.get_state()))


@functools.cache
def _is_composite(operator: Any) -> bool:
    has_kernel = operator.has_kernel_for_dispatch_key
    name, own = operator.name(), torch._C.DispatchKey.PrivateUse1
    if not torch._C._dispatch_has_kernel(name) or has_kernel(own):
        return False
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE)


def _synchronises(operator: Any, arguments: dict[str, Any], device_kinds: set[str]) -> bool:
    name = operator._schema.name
    if name in ("aten::copy_", "aten::_to_copy"):
        is_fill = name == "aten::copy_" and arguments["src"].is_cpu and not arguments["src"].dim()
        return "cpu" in device_kinds and not (is_fill or arguments.get("non_blocking"))
    if name == "aten::lift_fresh":  # torch.tensor has copied a list to the device
        return arguments["self"].dim() > 0
    if name in _INDEXING:
        masks = [i for i in _tensors(arguments["indices"]) if i.dtype in (torch.bool, torch.uint8)]
        is_fill = "values" in arguments and arguments["values"].numel() == 1
        return bool(masks) and not is_fill
    if arguments.get("output_size") is not None:
        return False
    return not _SYNCHRONISING_TAGS.isdisjoint(operator.tags)


def _written(operator: Any, arguments: dict[str, Any]) -> list[Tensor]:
    if operator.namespace == "c10d":  # collectives do not declare their writes
        return _tensors(arguments)
    declared = [a.name for a in operator._schema.arguments if a.is_write]
    return _tensors([arguments.get(name) for name in (*declared, *_UNDECLARED_WRITES)])


def _finished(operator: Any, results: Any) -> Any:
    if operator.namespace == "c10d":
        for leaf in tree_leaves(results):
            if isinstance(leaf, torch.ScriptObject):
                torch.distributed.Work.unbox(leaf).wait()
    return results


def _buffer_or_value(tensor: Tensor) -> Tensor:
    """A graph keeps the address of a device tensor, but the value of a host tensor."""
    return tensor.data.clone() if tensor.is_cpu else tensor.data


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata
