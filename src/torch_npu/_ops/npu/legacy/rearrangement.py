"""Operators that only move, repeat or cut elements. Each returns a contiguous copy."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, checks, operator, wide
from torch_npu._ops.define.forms import RESIZED
from torch_npu._ops.define.gradients import Call, Gradient

_CHANNEL_BLOCK = 16
_RESHAPE = "Tensor self, int[] shape, bool can_refresh=False"


@operator("npu_broadcast(Tensor self, int[] size) -> Tensor", ALL_CHIPS, out=RESIZED)
def broadcast(x: Tensor, size: Sequence[int]) -> Tensor:
    """Repeats a tensor to a larger shape.

        y = self.expand(size)

    Args:
        self, size: a tensor, and a shape that it broadcasts to.

    Returns:
        y, as a contiguous copy.

    Evidence: op-plugin's torch_npu-npu_broadcast.md (beta).
    """
    return x.expand(size)


@operator(
    f"npu_reshape.out({_RESHAPE}, *, Tensor(a!) out) -> Tensor(a!)",
    ALL_CHIPS,
    form=RESIZED,
    no_effect="can_refresh",  # sound where `out` is `self`
)
@operator(f"npu_reshape({_RESHAPE}) -> Tensor", ALL_CHIPS)
def reshape(x: Tensor, shape: Sequence[int], can_refresh: bool = False) -> Tensor:
    """The same elements in another shape.

        y = self.reshape(shape)

    Args:
        self, shape: a tensor, and a shape with as many elements.
        can_refresh: True makes the vendor skip the copy, so a new result holds garbage. Without
            `out`, it warns here.

    Returns:
        y, as a contiguous copy.

    Differences: the values are always copied.

    Evidence: op-plugin's torch_npu-npu_reshape.md (beta) and ReshapeKernelNpu.cpp.
    """
    checks.relies_on(not can_refresh, "npu_reshape needs can_refresh=False to copy the values")
    return x.reshape(shape)


@operator(
    "npu_transpose(Tensor self, int[] perm, bool require_contiguous=True) -> Tensor",
    ALL_CHIPS,
    out=RESIZED,
    no_effect="require_contiguous",
)
def transpose(x: Tensor, perm: Sequence[int]) -> Tensor:
    """Reorders the dimensions.

        y = self.permute(perm)

    Args:
        self, perm: a tensor, and each of its dimensions once.

    Returns:
        y, as a contiguous copy.

    Evidence: op-plugin's torch_npu-npu_transpose.md (beta) and TransposeKernelNpu.cpp.
    """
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
    ALL_CHIPS,
    gradient=Gradient(_confusion_gradient, shape_only=["self"]),
)
def confusion_transpose(
    x: Tensor, perm: Sequence[int], shape: Sequence[int], transpose_first: bool
) -> Tensor:
    """A transpose and a reshape, in either order.

        y = self.permute(perm).reshape(shape)    with transpose_first
        y = self.reshape(shape).permute(perm)    without

    Args:
        self: any tensor.
        perm, shape: the new order of the dimensions, and the new shape.
        transpose_first: which step comes first.

    Returns:
        y, as a contiguous copy.

    Evidence: op-plugin's torch_npu-npu_confusion_transpose.md (beta).
    """
    return (
        transpose(x, perm).reshape(shape) if transpose_first else transpose(x.reshape(shape), perm)
    )


@operator(
    "npu_confusion_transpose_backward(Tensor grad, int[] perm, SymInt[] shape, "
    "bool transpose_first) -> Tensor",
    ALL_CHIPS,
)
def confusion_transpose_backward(
    grad: Tensor, perm: Sequence[int], shape: Sequence[int], transpose_first: bool
) -> Tensor:
    """The gradient of `npu_confusion_transpose`.

        y = grad, with the forward call's two steps undone

    Args:
        grad: the result's gradient.
        perm, shape: the forward call's order, and the shape of its input.
        transpose_first: the opposite of the forward call's.

    Returns:
        y, of that shape.

    Evidence: op-plugin's torch_npu-npu_confusion_transpose.md (beta).
    """
    inverse = sorted(range(len(perm)), key=lambda i: perm[i] % len(perm))
    if not transpose_first:
        shape = [shape[dim] for dim in perm]
    return confusion_transpose(grad, inverse, shape, transpose_first)


@operator("reverse(Tensor self, int[] axis) -> Tensor", ALL_CHIPS)
def reverse(x: Tensor, axis: Sequence[int]) -> Tensor:
    """Reverses some dimensions.

        y = self.flip(axis)

    Args:
        self, axis: a tensor, and a list of its dimensions.

    Returns:
        y.

    Evidence: op-plugin's ReverseKernelNpu.cpp.
    """
    return x.flip(list(axis))


@operator("npu_pad(Tensor input, int[] paddings) -> Tensor", ALL_CHIPS)
def pad(x: Tensor, paddings: Sequence[int]) -> Tensor:
    """Pads with zeros.

        y.shape[d] = paddings[2 * d] + input.shape[d] + paddings[2 * d + 1]

    Args:
        input: any tensor.
        paddings: sizes before and after, none negative. Unlike PyTorch's, the pairs start at the
            first dimension.

    Returns:
        y.

    Evidence: op-plugin's torch_npu-npu_pad.md (beta).
    """
    checks.require(
        len(paddings) <= 2 * x.dim() and min(paddings, default=0) >= 0,
        f"paddings is {paddings}, but it must be at most {2 * x.dim()} sizes, none negative.",
    )
    sizes = [*paddings, *[0] * (2 * x.dim() - len(paddings))]
    return torch.constant_pad_nd(x, [n for d in range(x.dim())[::-1] for n in sizes[2 * d :][:2]])


@operator("npu_slice(Tensor self, int[] offsets, int[] size) -> Tensor", ALL_CHIPS, out=RESIZED)
def cut(x: Tensor, offsets: Sequence[int], size: Sequence[int]) -> Tensor:
    """Cuts out a block.

        y = self[offsets[0] : offsets[0] + size[0], offsets[1] : offsets[1] + size[1], ...]

    Args:
        self: any tensor.
        offsets, size: an entry for each dimension. The block must lie inside the tensor.

    Returns:
        y, as a contiguous copy.

    Evidence: op-plugin's torch_npu-npu_slice.md (beta).
    """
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
    ALL_CHIPS,
    out=RESIZED,
)
def indexing(
    x: Tensor, begin: Sequence[int], end: Sequence[int], strides: Sequence[int], begin_mask: int,
    end_mask: int, ellipsis_mask: int, new_axis_mask: int, shrink_axis_mask: int,
) -> Tensor:  # fmt: skip
    """A subscript in NumPy's style. Bit i of each mask changes the meaning of entry i.

        y = self[begin[0] : end[0] : strides[0], begin[1] : end[1] : strides[1], ...]

    Args:
        self: any tensor.
        begin, end, strides: equally long. A stride may be negative, but not 0.
        begin_mask, end_mask: leave out that bound.
        ellipsis_mask: makes the entry `...`; one bit at most.
        new_axis_mask: makes the entry `None`.
        shrink_axis_mask: makes the entry the single index `begin[i]`.

    Returns:
        y, as a contiguous copy.

    Differences: before the Ascend 950, the vendor's result has a shape that ignores the masks and
    negative bounds. Here it has NumPy's shape.

    Evidence: op-plugin's torch_npu-npu_indexing.md (beta).
    """
    checks.require(
        len(begin) == len(end) == len(strides), "begin, end and strides must be equally long."
    )
    checks.require(0 not in strides, f"strides is {strides}, but it must not hold 0.")
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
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
    ALL_CHIPS,
    on_npu=True,  # it reads beyond the view that it is given
    out=RESIZED,
)
def stride_copy(x: Tensor, shape: Sequence[int], stride: Sequence[int], offset: int) -> Tensor:
    """Copies a strided view of a tensor's storage.

        y = self.as_strided(shape, stride, storage_offset)

    Args:
        self: any tensor. The view may reach other parts of its storage.
        shape, stride, storage_offset: the view, in elements.

    Returns:
        y, as a contiguous copy.

    Evidence: op-plugin's AsStridedKernelNpu.cpp.
    """
    return x.as_strided(shape, stride, int(offset))


@operator(
    "npu_stride_add(Tensor self, Tensor other, Scalar offset1, Scalar offset2, Scalar c1_len)"
    " -> Tensor",
    ALL_CHIPS,
)
def stride_add(a: Tensor, b: Tensor, a_start: int, b_start: int, blocks: int) -> Tensor:
    """Adds two runs of channels, which are counted in blocks of 16.

        y = self[:, 16 * offset1 :][:, : 16 * c1_len] + other[:, 16 * offset2 :][:, : 16 * c1_len]

    Args:
        self, other: 4 or 5 dimensions, alike but for the channels; both float16 or both float32. A
            last block that is short is padded with zeros.
        offset1, offset2: the first block of each.
        c1_len: the number of blocks.

    Returns:
        y.

    Evidence: op-plugin's StrideAddKernelNpu.cpp.
    """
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
