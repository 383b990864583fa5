"""Blocks that say how their operators are to run."""

from typing import Any

from torchair import _markers, scope

__all__ = ["deterministic", "limit_core_num"]


def limit_core_num(op_aicore_num: int, op_vectorcore_num: int, stream: Any = None) -> scope._Scope:
    """As TorchAir's. The limit binds nothing, so it is the same on any `stream`."""
    return scope.limit_core_num(op_aicore_num, op_vectorcore_num)


def deterministic(level: int) -> scope._Scope:
    """Runs the block under `torch.npu.set_deterministic_level(level)`."""
    return scope._Scope({_markers.LEVEL: level})
