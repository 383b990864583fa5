"""Fused operators compute in float32 and round once: widen the inputs, then `.to(x.dtype)`."""

from typing import overload

import torch
from torch import Tensor


def wide_dtype(tensor: Tensor) -> torch.dtype:
    """float32, except that float64, which only the `generic` chip lets through, is kept."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


@overload
def wide(tensor: Tensor) -> Tensor: ...
@overload
def wide(tensor: None) -> None: ...
def wide(tensor: Tensor | None) -> Tensor | None:
    """The tensor in its `wide_dtype`. It may be the argument itself, so never write to it."""
    return None if tensor is None else tensor.to(wide_dtype(tensor))
