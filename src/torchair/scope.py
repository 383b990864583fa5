"""Blocks that tell the vendor's compiler where and how to run their operators.

They mark the graph, for passes and patterns to read, and change no result.
"""

import torch
from torch import Tensor

from torchair import _markers

__all__ = [
    "data_dump",
    "limit_core_num",
    "npu_stream_switch",
    "npu_wait_tensor",
    "op_never_timeout",
    "super_kernel",
]


class _Scope:
    def __init__(self, marks: dict[str, object]) -> None:
        self._keys, self._values = list(marks), [str(value) for value in marks.values()]

    def __enter__(self) -> None:
        torch.ops.air.scope_enter(self._keys, self._values)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        torch.ops.air.scope_exit()


def npu_stream_switch(
    stream_tag: str, stream_priority: int = 0, enable_inner_parallel: bool = True
) -> _Scope:
    """Puts the block on the stream of that name."""
    return _Scope(
        {
            _markers.STREAM: stream_tag,
            "_user_stream_priority": stream_priority,
            "_enable_inner_parallel": enable_inner_parallel,
        }
    )


def npu_wait_tensor(self: Tensor, dependency: Tensor) -> Tensor:
    """Returns `self`, for use once `dependency` has been computed."""
    torch.ops.air.wait([dependency])
    return self


def limit_core_num(op_aicore_num: int, op_vectorcore_num: int) -> _Scope:
    """Gives the block's operators no more cores than these, which the chip must have."""
    return _Scope({_markers.CUBE_CORES: op_aicore_num, _markers.VECTOR_CORES: op_vectorcore_num})


def super_kernel(scope: str | None, options: str = "") -> _Scope:
    """Lets the chip launch the block as one kernel."""
    return _Scope({"_super_kernel_scope": scope or "", "_super_kernel_options": options})


def op_never_timeout(enable: bool = True) -> _Scope:
    """Exempts the block from the chip's watchdog."""
    return _Scope({"_op_exec_never_timeout": enable})


def data_dump() -> _Scope:
    """Adds the block to the dump that `dump_config.enable_dump` would start."""
    return _Scope({"_data_dump": True})
