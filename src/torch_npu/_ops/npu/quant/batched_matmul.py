"""Batched matrix products with a transpose, or with a gather of each row's weights."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.quant import integers
from torch_npu._ops.npu.quant.matmul import MAX_INNER_SIZE


@operator(
    "npu_transpose_batchmatmul(Tensor input, Tensor weight, *, Tensor? bias=None, "
    "Tensor? scale=None, int[]? perm_x1=None, int[]? perm_x2=None, int[]? perm_y=None, "
    "int? batch_split_factor=1) -> Tensor"
)
def transpose_batchmatmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    perm_x1: list[int] | None,
    perm_x2: list[int] | None,
    perm_y: list[int] | None,
    batch_split_factor: int | None,
) -> Tensor:
    perm_x1, perm_x2 = perm_x1 or [0, 1, 2], perm_x2 or [0, 1, 2]
    checks.require_choice("perm_x1", perm_x1, ([0, 1, 2], [1, 0, 2]))
    checks.require_choice("perm_x2", perm_x2, ([0, 1, 2], [0, 2, 1]))
    checks.limit_choice("perm_x2", perm_x2, [[0, 1, 2]])
    checks.require_choice("perm_y", perm_y or [1, 0, 2], [[1, 0, 2]])
    checks.require(bias is None, "bias is reserved, and must be None.")
    checks.require_rank("input", x, 3)
    checks.require_rank("weight", weight, 3)
    checks.limit_same_dtype(checks.FLOATS, input=x, weight=weight)
    left, right = wide(x).permute(perm_x1), weight.permute(perm_x2)
    (batch, m, k), n = left.shape, right.shape[2]
    checks.require_shape("weight, after perm_x2,", right, (batch, k, None))
    inner = ("k", k) if perm_x1[0] == 0 else ("the batch size times k", batch * k)
    for name, size in (inner, ("n", n), ("the batch size", batch)):
        checks.limit_range(name, size, 1, MAX_INNER_SIZE)
    checks.limit_multiple("k", k, 16)
    checks.limit_multiple("n", n, 16)
    parts = 1 if batch_split_factor is None else batch_split_factor
    checks.require(
        parts > 0 and batch * n % parts == 0 and (parts == 1 or scale is None),
        f"batch_split_factor is {parts}, but it must divide {batch * n}, and be 1 with a scale.",
    )
    y = (left @ right.to(left.dtype)).transpose(0, 1)
    if scale is not None:
        checks.require_shape("scale", scale, (batch * n,))
        checks.limit_dtype(integers.PACKED_SCALES, scale=scale)
        return integers.requantise(y.reshape(m, 1, batch * n) * integers.scale_values(scale), scale)
    if parts > 1:
        y = y.reshape(m, parts, batch * n // parts).transpose(0, 1)
    return y.to(x.dtype)


_GATHER_ARGUMENTS = (
    "Tensor x, Tensor weight_b, Tensor indices, Tensor? weight_a=None, int layer_idx=0, "
    "float scale=1e-3, int y_offset=0, int y_slice_size=-1"
)


@operator(f"npu_batch_gather_matmul_(Tensor(a!) self, {_GATHER_ARGUMENTS}) -> Tensor(a!)")
def batch_gather_matmul_(
    y: Tensor,
    x: Tensor,
    weight_b: Tensor,
    indices: Tensor,
    weight_a: Tensor | None,
    layer_idx: int,
    scale: float,
    y_offset: int,
    y_slice_size: int,
) -> Tensor:
    """Add each row's LoRA adapter. A row with a negative index has none."""
    checks.require_rank("self", y, 2)
    checks.require_shape("x", x, (y.shape[0], None))
    checks.require_shape("indices", indices, y.shape[:1])
    size = y.shape[1] if y_slice_size == -1 else y_slice_size
    checks.require_shape(
        "weight_b", weight_b, (None, None, size, x.shape[1] if weight_a is None else None)
    )
    adapters, layers, _, rank = weight_b.shape
    checks.require_shape("weight_a", weight_a, (adapters, layers, rank, x.shape[1]))
    checks.require(0 <= layer_idx < layers, f"layer_idx is {layer_idx}, of {layers} layers.")
    checks.require(
        0 <= y_offset <= y.shape[1] - size,
        f"{size} columns from y_offset {y_offset} do not fit in the {y.shape[1]} of self.",
    )
    checks.limit_same_dtype([torch.float16], self=y, x=x, weight_b=weight_b, weight_a=weight_a)
    checks.limit_dtype([torch.int32], indices=indices)
    checks.limit_multiple("the last size of x", x.shape[1], 16)
    checks.limit_multiple("size 2 of weight_b", size, 16)
    if weight_a is not None:
        checks.limit_choice("the last size of weight_b", rank, range(16, 129, 16))
    checks.require_indices("indices", indices.clamp_min(0), 0, adapters)
    if not checks.has_values(indices):
        return y
    columns = y[:, y_offset : y_offset + size]
    for adapter in indices[indices >= 0].unique().tolist():
        rows = indices == adapter
        update = wide(x[rows])
        for weights in (weight_a, weight_b):
            if weights is not None:
                update = update @ weights[adapter, layer_idx].T.to(update.dtype)
        columns[rows] = (columns[rows] + update * scale).to(y.dtype)
    return y


# The vendor's schema promises a new tensor, but its kernel updates `self`, as callers expect.
@operator(f"npu_batch_gather_matmul(Tensor self, {_GATHER_ARGUMENTS}) -> Tensor", composite=True)
def batch_gather_matmul(*arguments: Any) -> Tensor:
    return torch.ops.npu.npu_batch_gather_matmul_(*arguments).clone()
