"""The vendor's switches for `torch.use_deterministic_algorithms`."""

from typing import Any

import torch

__all__ = ["disable_deterministic_with_backward", "enable_deterministic_with_backward"]

_LEVELS = range(4)
_level = 0


def set_deterministic_level(level: int) -> None:
    """0 is off. Every higher level turns PyTorch's deterministic algorithms on, and no more."""
    global _level
    if level not in _LEVELS:
        raise ValueError(f"The deterministic level must be one of {list(_LEVELS)}, not {level!r}.")
    torch.use_deterministic_algorithms(level > 0)
    _level = level


def _get_deterministic_level() -> int:
    return max(_level, 1) if torch.are_deterministic_algorithms_enabled() else 0


class _Boundary(torch.autograd.Function):
    """The backward pass crosses the boundary the other way, so it sets the opposite mode."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, enters: bool) -> torch.Tensor:
        ctx.enters = enters
        torch.use_deterministic_algorithms(enters)
        return tensor

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        torch.use_deterministic_algorithms(not ctx.enters)
        return grads[0], None


def enable_deterministic_with_backward(tensor: torch.Tensor) -> torch.Tensor:
    """Begin, at `tensor`, a region that is deterministic in both passes."""
    return _Boundary.apply(tensor, True)


def disable_deterministic_with_backward(tensor: torch.Tensor) -> torch.Tensor:
    """End, at `tensor`, a region that is deterministic in both passes."""
    return _Boundary.apply(tensor, False)
