"""Lets `NPUGraph.update` change the arguments of a library's own operators."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_npu._core import native
from torch_npu.npu import streams

Arguments = dict[str, Any]


@dataclass
class DispatchRecord:
    """A captured call. An update edits it, and then launches it in place of the last one."""

    op_cache_entry: Any
    args: list[Any]
    kwargs: Arguments


class NpuGraphOpHandler:
    """Says how an operator is captured with `auto_dispatch_capture=True`, and how it is updated.

    `UPDATE_SPECS` maps an overload's name to entries `("arg", position, key)` or
    `("kwarg", name, key)`, where `key` is the one in the dict that `update` is given.
    """

    UPDATE_SPECS: ClassVar[dict[str, list[tuple[str, Any, str]]]] = {}

    @classmethod
    def prepare_capture(
        cls, func: Any, args: Sequence[Any], kwargs: Arguments
    ) -> tuple[Any, Sequence[Any], Arguments]:
        """The call to capture instead. It must write its results to arguments, as `.out` does."""
        return func, args, kwargs

    @classmethod
    def postprocess_result(cls, result: Any, kwargs: Arguments) -> Any:
        """What the caller gets."""
        return result

    @classmethod
    def get_update_specs(cls, op_name: str) -> list[tuple[str, Any, str]]:
        return cls.UPDATE_SPECS.get(op_name, [])

    @classmethod
    def update_args(cls, dispatch_record: DispatchRecord, update_input: Mapping[str, Any]) -> None:
        for kind, place, key in cls.get_update_specs(dispatch_record.op_cache_entry.__name__):
            if kind == "kwarg" and key in update_input:
                dispatch_record.kwargs[place] = update_input[key]
            elif kind == "arg" and key in update_input and place < len(dispatch_record.args):
                dispatch_record.args[place] = update_input[key]

    @classmethod
    def record_wrap_kwarg(cls, key: str, value: Any, tensor_param_names: Collection[str]) -> Any:
        """What the record keeps of a keyword argument: a tensor's address, or a value's copy."""
        return _kept(value)


def _kept(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_kept, value))
    if isinstance(value, torch.Tensor) and value.device.type == "npu":
        return native.pinned(value)
    return copy.deepcopy(value)


Handler = TypeVar("Handler", bound=type[NpuGraphOpHandler])
HANDLERS: dict[str, type[NpuGraphOpHandler]] = {}


def register_npu_graph_handler(op_names: str | Sequence[str]) -> Callable[[Handler], Handler]:
    """A decorator for a handler. The names are those of overloads, such as "my_op.out"."""

    def register(handler: Handler) -> Handler:
        for name in [op_names] if isinstance(op_names, str) else op_names:
            HANDLERS[name] = handler
        return handler

    return register


class HandledCalls(TorchDispatchMode):
    """Is active in a capture, and makes each call that has a handler one of the updatable ones."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: dict[int, tuple[type[NpuGraphOpHandler], DispatchRecord]] = {}
        self._stream = streams.Stream()

    def __contains__(self, place: int) -> bool:
        return place in self._calls

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler, kwargs = HANDLERS.get(func.__name__), kwargs or {}
        should_handle = getattr(handler, "should_handle", None)
        if handler is None or (should_handle and not should_handle(func, args, kwargs)):
            return func(*args, **kwargs)
        func, args, kwargs = handler.prepare_capture(func, args, kwargs)
        native.begin_updatable()
        try:
            result = func(*args, **kwargs)
        finally:
            place = native.end_updatable()
        tensors = [a.name for a in func._schema.arguments if "Tensor" in str(a.type)]
        keywords = {k: handler.record_wrap_kwarg(k, value, tensors) for k, value in kwargs.items()}
        self._calls[place] = handler, DispatchRecord(func, _kept(list(args)), keywords)
        return handler.postprocess_result(result, kwargs)

    def update(self, place: int, group: native.TaskGroup, changes: Mapping[str, Any]) -> None:
        handler, call = self._calls[place]
        call.kwargs.update({key: changes[key] for key in changes.keys() & call.kwargs.keys()})
        handler.update_args(call, changes)
        with streams.stream(self._stream):
            native.begin_update(self._stream)
            try:
                call.op_cache_entry(*call.args, **call.kwargs)
            finally:
                native.end_update(group)
