"""Follows uninitialised memory until it reaches the host.

What `torch.empty` returns gets a twin on the host that holds other garbage. An operator that reads
such memory is run twice more, once on each, and a result is spoilt only where the two disagree. So
values that are masked, overwritten or never picked raise no alarm. In any doubt, memory is clean.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.utils import _pytree as pytree

from torch_npu._core import native
from torch_npu._formats.storage import describe
from torch_npu.emulator.check._findings import Site
from torch_npu.emulator.check._operators import Operand, Operator, on_npu

_LARGEST_FOLLOWED = 256 << 20  # bytes; following a storage takes two copies of it
_NOT_MADE = torch.empty(0, device="cpu")
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Origin(NamedTuple):
    allocated: Site
    first_read: tuple[str, Site] | None = None


@dataclass
class Shadow:
    origin: Origin
    dtype: torch.dtype
    # Copies of the whole storage, made at its first use. `seen` shows up writes that no operator
    # declared, such as a compiled kernel's.
    seen: Tensor = _NOT_MADE
    twin: Tensor = _NOT_MADE
    bytes_written: int = 0  # since the two were last compared


class Trial(NamedTuple):
    """The written arguments and then the results of a call, under each kind of garbage."""

    origin: Origin
    first: list[Any]
    second: list[Any]


class Uninitialised:
    def __init__(self) -> None:
        self.shadows: WeakKeyDictionary[UntypedStorage, Shadow] = WeakKeyDictionary()

    def allocated(self, tensor: Tensor, site: Site) -> None:
        if _can_follow(tensor):
            _whole(tensor, tensor.dtype).fill_(_garbage(tensor.dtype)[0])
            self._follow(tensor, Shadow(Origin(site), tensor.dtype))

    def before(self, op: Operator, values: list[Any], operands: list[Operand]) -> Trial | None:
        origins = []
        for tensor, read, written in operands:
            if not (read or written) or tensor.untyped_storage() not in self.shadows:
                continue
            if op.is_collective:  # it may write to any of its tensors, and later
                self._forget(tensor)
            elif read or not _is_whole(tensor):
                shadow = self._current_shadow(tensor)
                if shadow and read and _is_spoilt(shadow, tensor):
                    origins.append(shadow.origin)
        if not origins or op.is_random or not (op.is_aten or op.fused):
            return None
        try:
            return Trial(origins[0], self._run(op, values, "seen"), self._run(op, values, "twin"))
        except Exception:  # such as garbage for an index, or an operator that the CPU lacks
            return None

    def after(
        self, op: Operator, site: Site, operands: list[Operand], results: Any, trial: Trial | None
    ) -> Origin | None:
        """Return where the garbage came from, if some has just reached the host."""
        written = [operand.tensor for operand in operands if operand.written]
        for tensor in written:
            self._mark_clean(tensor)
        outputs = [*written, *pytree.tree_leaves(results)] if trial else []
        if trial is None or not len(outputs) == len(trial.first) == len(trial.second):
            return None
        read = trial.origin._replace(first_read=trial.origin.first_read or (op.name, site))
        leaked = None
        for output, first, second in zip(outputs, trial.first, trial.second, strict=True):
            spoilt = _differences(first, second)
            if spoilt is None or not spoilt.any():
                continue
            if not (isinstance(output, Tensor) and on_npu(output)):
                leaked = read
            elif output.shape == spoilt.shape and output.dtype == second.dtype:
                # Writing into part of a tensor is no read of the rest.
                fills = written and (not op.is_pointwise or op.family == "masked_fill")
                self._spoil(output, spoilt, second, trial.origin if fills else read)
        return leaked

    def _follow(self, tensor: Tensor, shadow: Shadow) -> None:
        self.shadows[tensor.untyped_storage()] = shadow
        native.follow_garbage(tensor, True)

    def _forget(self, tensor: Tensor) -> None:
        self.shadows.pop(tensor.untyped_storage(), None)
        native.follow_garbage(tensor, False)

    def _current_shadow(self, tensor: Tensor) -> Shadow | None:
        """The tensor's shadow with its copies made, unless someone has written behind our back."""
        storage = tensor.untyped_storage()
        shadow = self.shadows[storage]
        if _can_follow(tensor):
            if shadow.seen is _NOT_MADE:
                count = storage.nbytes() // shadow.dtype.itemsize
                shadow.seen, shadow.twin = (
                    torch.full((count,), value, dtype=shadow.dtype, device="cpu")
                    for value in _garbage(shadow.dtype)
                )
            if _fits(shadow, tensor) and _same_bits(_view(shadow.seen, tensor), _on_host(tensor)):
                return shadow
        self._forget(tensor)
        return None

    def _run(self, op: Operator, values: list[Any], copy: str) -> list[Any]:
        def stand_in(value: Any) -> Any:
            if isinstance(value, torch.device):
                return torch.device("cpu")
            if not isinstance(value, Tensor):
                return value
            shadow = self.shadows.get(value.untyped_storage())
            if shadow and _fits(shadow, value):
                return _view(getattr(shadow, copy), value).clone()
            return value.to("cpu", copy=True)

        values = pytree.tree_map(stand_in, values)
        named = {a.name: v for a, v in zip(op.arguments, values, strict=True) if a.kwarg_only}
        function = op.fused.run if op.fused else op.overload
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            results = function(*values[: len(values) - len(named)], **named)
        written = [operand.tensor for operand in op.operands(values) if operand.written]
        return written + ([] if results is None else pytree.tree_leaves(results))

    def _mark_clean(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if (shadow := self.shadows.get(storage)) is None:
            return
        if _is_whole(tensor) or not _can_follow(tensor) or not _fits(shadow, tensor):
            self._forget(tensor)
            return
        for copy in (shadow.seen, shadow.twin):
            _view(copy, tensor).copy_(_on_host(tensor))
        shadow.bytes_written += tensor.nbytes
        if shadow.bytes_written >= storage.nbytes():  # perhaps it has been filled, piece by piece
            shadow.bytes_written = 0
            if torch.equal(*(copy.view(torch.uint8) for copy in (shadow.seen, shadow.twin))):
                self._forget(tensor)

    def _spoil(self, tensor: Tensor, where: Tensor, values: Tensor, origin: Origin) -> None:
        if not _can_follow(tensor):
            return
        storage = tensor.untyped_storage()
        if (shadow := self.shadows.get(storage)) is None or not _fits(shadow, tensor):
            seen = _whole(tensor, torch.uint8).to("cpu", copy=True)
            self._follow(tensor, shadow := Shadow(origin, tensor.dtype, seen, seen.clone()))
        shadow.origin = origin
        twin = _view(shadow.twin, tensor)
        twin.copy_(torch.where(where, values, twin))


def _garbage(dtype: torch.dtype) -> tuple[float, float]:
    """For the program something harmless and unlikely, and for the twin the worst case."""
    return (0.0371, torch.nan) if dtype.is_floating_point or dtype.is_complex else (0, 1)


def _can_follow(tensor: Tensor) -> bool:
    dtype = tensor.dtype
    return (
        0 < tensor.untyped_storage().nbytes() <= _LARGEST_FOLLOWED
        and (dtype.itemsize > 1 or dtype in (torch.uint8, torch.int8, torch.bool))
        and dtype.itemsize in _BITS
        and dtype not in (torch.complex32, torch.uint16, torch.uint32, torch.uint64)
        and not (tensor.is_conj() or tensor.is_neg())
        and describe(tensor).layout is None
    )


def _fits(shadow: Shadow, tensor: Tensor) -> bool:
    return shadow.seen.nbytes == tensor.untyped_storage().nbytes()


def _is_spoilt(shadow: Shadow, tensor: Tensor) -> bool:
    return not _same_bits(_view(shadow.seen, tensor), _view(shadow.twin, tensor))


def _is_whole(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def _whole(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return native.physical_bytes(tensor).view(dtype)


def _on_host(tensor: Tensor) -> Tensor:
    return native.engine_alias(tensor).cpu()


def _view(copy: Tensor, model: Tensor) -> Tensor:
    view = torch.empty(0, dtype=model.dtype, device="cpu")
    return view.set_(copy.untyped_storage(), model.storage_offset(), model.shape, model.stride())


def _same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a.view(_BITS[a.itemsize]), b.view(_BITS[b.itemsize]))


def _differences(first: Any, second: Any) -> Tensor | None:
    pair: Sequence[Tensor] = [
        torch.as_tensor(x, device="cpu") for x in (first, second) if x is not None
    ]
    if len(pair) < 2 or pair[0].shape != pair[1].shape or pair[0].layout != torch.strided:
        return None
    a, b = pair
    return (a != b) & ((a == a) | (b == b))
