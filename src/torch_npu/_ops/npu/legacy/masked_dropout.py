"""Dropouts that return their masks. A mask has a bit or a byte for each element; 1 means keep.

Each random operator only draws, with ATen, and hands over to one that is deterministic. So
compilers see the randomness, and gradients can be recomputed.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, checks, operator, wide
from torch_npu._ops.define.gradients import Call, Gradient, through
from torch_npu._ops.npu.bits import pack_bits, unpack_bits

DRAWN = "_npu_drawn"  # the namespace of those that take the draw as an extra argument
_MASK_BLOCK = 128


def draw_bytes(like: Tensor, shape: Sequence[int], p: float) -> Tensor:
    _require_probability(p)
    mask = like.new_empty(shape, dtype=torch.uint8)
    return mask.bernoulli_(1 - p) if p else mask.fill_(1)


def padded_count(x: Tensor) -> int:
    return (x.numel() + _MASK_BLOCK - 1) // _MASK_BLOCK * _MASK_BLOCK


def drop(x: Tensor, mask: Tensor, p: float, bits: bool = False) -> Tensor:
    """Not yet rounded. The mask may be longer than needed."""
    _require_probability(p)
    checks.require(x.is_floating_point(), f"dropout needs a floating input, not {x.dtype}.")
    checks.require(mask.dtype == torch.uint8, f"mask has dtype {mask.dtype}, but must be uint8.")
    count = math.prod(x.shape)
    needed = (count + 7) // 8 if bits else count
    checks.require(mask.numel() >= needed, "mask is too short for the input.")
    keep = mask.flatten()[:needed]
    keep = unpack_bits(keep)[:count] if bits else keep != 0
    return (wide(x) * (1 / (1 - p) if p < 1 else 0)).masked_fill_(~keep.reshape(x.shape), 0)


def _require_probability(p: float) -> None:
    checks.require(0 <= p <= 1, f"the dropout probability is {p}, but it must be from 0 to 1.")


@operator("npu_dropout_backward(Tensor grad_output, Tensor mask, float p) -> Tensor", ALL_CHIPS)
def drop_by_bits(x: Tensor, mask: Tensor, p: float) -> Tensor:
    """The gradient of `_npu_dropout` and `npu_dropout_do_mask`.

        y = grad_output * mask / (1 - p)

    Args:
        grad_output: the result's gradient.
        mask, p: from the forward call.

    Returns:
        y.

    Evidence: op-plugin's DropoutKernelNpu.cpp.
    """
    return drop(x, mask, p, bits=True).to(x.dtype)


@operator(
    "npu_dropout_do_mask(Tensor self, Tensor mask, float p) -> (Tensor, Tensor)",
    ALL_CHIPS,
    gradient=through("npu_dropout_backward", "self", shape_only=["self"]),
)
def apply_mask(x: Tensor, mask: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """Dropout with a given mask of bits.

        y = self * mask / (1 - p)

    Args:
        self: floating.
        mask: uint8, with a bit for each element from the lowest on, set to keep it. It may be
            longer.
        p: the chance of dropping that the mask was drawn with.

    Returns:
        y and the mask.

    Evidence: op-plugin's DropoutKernelNpu.cpp.
    """
    return drop_by_bits(x, mask, p), mask


@operator("_npu_dropout(Tensor self, float p) -> (Tensor, Tensor)", ALL_CHIPS, composite=True)
def dropout(x: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """Dropout that returns its mask as bits.

        y = self * mask / (1 - p)

    Args:
        self: floating.
        p: the chance of dropping an element.

    Returns:
        y, and the uint8 mask, which is padded to a multiple of 128 bits.

    Differences: the masks are fresh draws from the device's generator, and not the chip's bits.

    Evidence: op-plugin's torch_npu-_npu_dropout.md (beta) and DropoutKernelNpu.cpp.
    """
    return torch.ops.npu.npu_dropout_do_mask(x, pack_bits(draw_bytes(x, [padded_count(x)], p)), p)


def _byte_gradient(call: Call, grad: Tensor) -> dict[str, Tensor]:
    return {"grad_output": torch.ops.npu._dropout_with_byte_mask_backward(grad, call.mask, call.p)}


@operator(
    "_dropout_with_byte_mask_backward(Tensor grad_output, Tensor mask, float p) -> Tensor",
    ALL_CHIPS,
    gradient=Gradient(_byte_gradient, shape_only=["grad_output"]),
)
def drop_by_bytes(x: Tensor, mask: Tensor, p: float) -> Tensor:
    """The gradient of `_dropout_with_byte_mask`.

        y = grad_output * mask / (1 - p)

    Args:
        grad_output: the result's gradient.
        mask, p: from the forward call.

    Returns:
        y.

    Evidence: op-plugin's DropoutWithByteMaskKernelNpu.cpp.
    """
    return drop(x, mask, p).to(x.dtype)


@operator(
    "_dropout_with_byte_mask(Tensor self, float p) -> (Tensor, Tensor)", ALL_CHIPS, composite=True
)
def byte_dropout_and_mask(x: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """Dropout that returns its mask as bytes.

        y = self * mask / (1 - p)

    Args:
        self: floating.
        p: the chance of dropping an element.

    Returns:
        y, and a uint8 mask of the same shape.

    Differences: the chip repeats one mask from call to call. Here each is a fresh draw.

    Evidence: op-plugin's DropoutWithByteMaskKernelNpu.cpp.
    """
    mask = draw_bytes(x, x.shape, p)
    return torch.ops.npu._dropout_with_byte_mask_backward(x, mask, p), mask


@operator(
    "dropout_with_byte_mask(Tensor self, float p, bool train) -> Tensor", ALL_CHIPS, composite=True
)
def byte_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """Dropout that keeps a mask of bytes for its gradient.

        y = self * mask / (1 - p) if train else self

    Args:
        self: floating.
        p: the chance of dropping an element.
        train: False drops nothing.

    Returns:
        y.

    Differences: the chip repeats one mask from call to call. Here each is a fresh draw.

    Evidence: op-plugin's DropoutWithByteMaskKernelNpu.cpp.
    """
    checks.require(x.device.type in ("npu", "meta"), f"self is on {x.device}, not on an npu.")
    return byte_dropout_and_mask(x, p if train else 0.0)[0]


_ADD_SOFTMAX = (
    "npu_dropout_with_add_softmax(Tensor self, Tensor x1, Scalar alpha, float prob, int dim"
)


@operator(
    f"{DRAWN}::{_ADD_SOFTMAX}, Tensor mask) -> (Tensor, Tensor)",
    ALL_CHIPS,
    gradient=Gradient(outputs=[1]),
)
def _add_softmax_and_drop(
    x: Tensor, addend: Tensor, alpha: float, p: float, dim: int, mask: Tensor
) -> tuple[Tensor, Tensor]:
    checks.require_shape("x1", addend, x.shape)
    checks.require(p < 1, f"prob is {p}, but it must be below 1.")
    dim = checks.require_dim("dim", dim, x)
    checks.limit_same_dtype(checks.OLDER_FLOATS, self=x, x1=addend)
    checks.limit_rank("self", x, 4)
    checks.limit(dim == x.dim() - 1, f"dim is {dim}, but it must be the last")
    checks.limit_multiple("the product of the first two sizes of self", math.prod(x.shape[:2]), 32)
    for size in x.shape[2:]:
        checks.limit_choice("one of the last two sizes of self", size, (128, 256, 384, 512))
    weights = wide(addend).add(x, alpha=alpha).softmax(dim)
    return weights.to(x.dtype), drop(weights, mask, p).to(x.dtype)


@operator(f"{_ADD_SOFTMAX}) -> (Tensor, Tensor, Tensor)", ALL_CHIPS, composite=True)
def add_softmax_dropout(
    x: Tensor, addend: Tensor, alpha: float, p: float, dim: int
) -> tuple[Tensor, ...]:
    """A scaled sum, a softmax and a dropout.

        p = softmax(alpha * self + x1, dim)
        y = p * mask / (1 - prob)

    Args:
        self, x1: (N, C, H, W), both float16 or both float32. 32 divides N * C, and H and W are 128,
            256, 384 or 512.
        alpha: multiplies `self`.
        prob: the chance of dropping an element, below 1.
        dim: the last one.

    Returns:
        The flat mask of bytes, p and y.

    Differences: the vendor hands `x1` the incoming gradient unchanged. Here it gets the true one.
    The mask is not the chip's.

    Evidence: op-plugin's torch_npu-npu_dropout_with_add_softmax.md (beta).
    """
    mask = draw_bytes(x, [padded_count(x)], p)
    drawn = getattr(torch.ops, DRAWN).npu_dropout_with_add_softmax
    return mask, *drawn(x, addend, alpha, p, dim, mask)
