"""Operators that only move, repeat or cut elements. Each returns a contiguous copy."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.gradients import Call, Gradient
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator

_CHANNEL_BLOCK = 16


@operator("npu_broadcast(Tensor self, int[] size) -> Tensor", with_out=True)
def broadcast(x: Tensor, size: Sequence[int]) -> Tensor:
    return x.expand(size)


@operator("npu_reshape(Tensor self, int[] shape, bool can_refresh=False) -> Tensor", with_out=True)
def reshape(x: Tensor, shape: Sequence[int], _can_refresh: bool) -> Tensor:
    """With `can_refresh` the vendor skips the copy, and returns uninitialised memory."""
    return x.reshape(shape)


@operator(
    "npu_transpose(Tensor self, int[] perm, bool require_contiguous=True) -> Tensor", with_out=True
)
def transpose(x: Tensor, perm: Sequence[int], _require_contiguous: bool = True) -> Tensor:
    rank = x.dim()
    checks.require(
        sorted(dim + rank * (dim < 0) for dim in perm) == list(range(rank)),
        f"perm is {perm}, but it must name each of {rank} dimensions once.",
    )
    return x.permute(list(perm))


def _confusion_gradient(call: Call, grad: Tensor) -> dict[str, Tensor]:
    options = call.perm, call.self.shape, not call.transpose_first
    return {"self": torch.ops.npu.npu_confusion_transpose_backward(grad, *options)}


@operator(
    "npu_confusion_transpose(Tensor self, int[] perm, int[] shape, bool transpose_first) -> Tensor",
    gradient=Gradient(_confusion_gradient, shape_only=["self"]),
)
def confusion_transpose(
    x: Tensor, perm: Sequence[int], shape: Sequence[int], transpose_first: bool
) -> Tensor:
    return (
        transpose(x, perm).reshape(shape) if transpose_first else transpose(x.reshape(shape), perm)
    )


@operator(
    "npu_confusion_transpose_backward(Tensor grad, int[] perm, SymInt[] shape, "
    "bool transpose_first) -> Tensor"
)
def confusion_transpose_backward(
    grad: Tensor, perm: Sequence[int], shape: Sequence[int], transpose_first: bool
) -> Tensor:
    """`shape` is the forward input's, and `transpose_first` the opposite of the forward call's."""
    inverse = sorted(range(len(perm)), key=lambda i: perm[i] % len(perm))
    if not transpose_first:
        shape = [shape[dim] for dim in perm]
    return confusion_transpose(grad, inverse, shape, transpose_first)


@operator("reverse(Tensor self, int[] axis) -> Tensor")
def reverse(x: Tensor, axis: Sequence[int]) -> Tensor:
    return x.flip(list(axis))


@operator("npu_pad(Tensor input, int[] paddings) -> Tensor")
def pad(x: Tensor, paddings: Sequence[int]) -> Tensor:
    """Unlike PyTorch's, the pairs start at the first dimension."""
    checks.require(
        len(paddings) <= 2 * x.dim() and min(paddings, default=0) >= 0,
        f"paddings is {paddings}, but it must be at most {2 * x.dim()} sizes, none negative.",
    )
    sizes = [*paddings, *[0] * (2 * x.dim() - len(paddings))]
    return torch.constant_pad_nd(x, [n for d in range(x.dim())[::-1] for n in sizes[2 * d :][:2]])


@operator("npu_slice(Tensor self, int[] offsets, int[] size) -> Tensor", with_out=True)
def cut(x: Tensor, offsets: Sequence[int], size: Sequence[int]) -> Tensor:
    checks.require(
        len(offsets) == len(size) == x.dim(), f"offsets and size need {x.dim()} entries each."
    )
    for dim, (start, length) in enumerate(zip(offsets, size, strict=True)):
        checks.require(
            0 <= start <= start + length <= x.shape[dim],
            f"offsets[{dim}] is {start} and size[{dim}] is {length}, which do not fit the "
            f"dimension's {x.shape[dim]} elements.",
        )
        x = x.narrow(dim, start, length)
    return x


@operator(
    "npu_indexing(Tensor self, int[] begin, int[] end, int[] strides, int begin_mask=0, "
    "int end_mask=0, int ellipsis_mask=0, int new_axis_mask=0, int shrink_axis_mask=0) -> Tensor",
    with_out=True,
)
def indexing(
    x: Tensor, begin: Sequence[int], end: Sequence[int], strides: Sequence[int], *masks: int
) -> Tensor:
    """A NumPy-style subscript. Bit i of each mask changes the meaning of entry i."""
    checks.require(
        len(begin) == len(end) == len(strides), "begin, end and strides must be equally long."
    )
    checks.require(0 not in strides, f"strides is {strides}, but it must not hold 0.")
    subscript: list[Any] = []
    for i, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        no_start, no_stop, ellipsis, new_axis, shrink = (mask >> i & 1 for mask in masks)
        span = slice(None if no_start else start, None if no_stop else stop, step)
        subscript.append(... if ellipsis else None if new_axis else start if shrink else span)
    skipped = x.dim() - sum(entry is not None and entry is not ... for entry in subscript)
    checks.require(skipped >= 0, f"begin indexes more than the input's {x.dim()} dimensions.")
    checks.require(subscript.count(...) <= 1, "ellipsis_mask must have at most one bit set.")

    dim = 0
    for entry in subscript:
        if entry is ...:
            dim += skipped
        elif isinstance(entry, int):
            x = x.select(dim, entry)
        else:
            x = x.unsqueeze(dim) if entry is None else _take_span(x, dim, entry)
            dim += 1
    return x


def _take_span(x: Tensor, dim: int, span: slice) -> Tensor:
    """PyTorch has no negative steps, so those count from the other end of a flipped copy."""
    start, stop, step = span.start, span.stop, span.step
    if step < 0:
        x, step = x.flip(dim), -step
        start, stop = (None if bound is None else -1 - bound for bound in (start, stop))
    return torch.ops.aten.slice(x, dim, start, stop, step)


@operator(
    "npu_stride_copy(Tensor self, int[] shape, int[] stride, Scalar storage_offset) -> Tensor",
    on_npu=True,  # it reads beyond the view that it is given
    with_out=True,
)
def stride_copy(x: Tensor, shape: Sequence[int], stride: Sequence[int], offset: int) -> Tensor:
    return x.as_strided(shape, stride, int(offset))


@operator(
    "npu_stride_add(Tensor self, Tensor other, Scalar offset1, Scalar offset2, Scalar c1_len)"
    " -> Tensor"
)
def stride_add(a: Tensor, b: Tensor, a_start: int, b_start: int, blocks: int) -> Tensor:
    """Add two runs of channels. They are counted in blocks of 16, the last one zero padded."""
    checks.require_rank("self", a, 4, 5)
    checks.require_shape("other", b, (a.shape[0], None, *a.shape[2:]))
    checks.limit_same_dtype(checks.OLDER_FLOATS, self=a, other=b)

    def run(name: str, x: Tensor, start: int) -> Tensor:
        x = pad(wide(x), [0, 0, 0, -x.shape[1] % _CHANNEL_BLOCK])
        have = x.shape[1] // _CHANNEL_BLOCK
        checks.require(
            0 <= start < start + blocks <= have,
            f"{name} is {start} and c1_len is {blocks}, but there are {have} blocks of channels.",
        )
        return x.narrow(1, int(start) * _CHANNEL_BLOCK, int(blocks) * _CHANNEL_BLOCK)

    return (run("offset1", a, a_start) + run("offset2", b, b_start)).to(a.dtype)
