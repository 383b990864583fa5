"""The vendor's quicker spellings of ordinary operators."""

from collections.abc import Sequence

import torch
from torch import Tensor


def npu_fast_condition_index_put(x: Tensor, condition: Tensor, value: float) -> Tensor:
    """A copy of `x` that holds `value` wherever `condition` is true."""
    if condition.dtype != torch.bool:
        raise TypeError(f"condition is {condition.dtype}, but it must be torch.bool.")
    return torch.where(condition, value, x)


def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    """`torch.roll` over the height and width of an (n, h, w, c) tensor."""
    if x.dim() != 4 or len(shifts) != 2 or tuple(dims) != (1, 2):
        raise ValueError(
            f"roll takes a 4-D tensor, two shifts and dims (1, 2), but got {x.dim()} dimensions, "
            f"shifts {shifts} and dims {dims}."
        )
    return x.roll(tuple(shifts), (1, 2))


def dropout_with_byte_mask(
    input1: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    if not 0 <= p <= 1:
        raise ValueError(f"The dropout probability is {p}, but it must be between 0 and 1.")
    if inplace:
        raise ValueError("dropout_with_byte_mask cannot work in place.")
    return torch.ops.npu.dropout_with_byte_mask(input1, p, training)
