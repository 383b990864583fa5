"""Batched matrix products with a transpose, a gather of each row's weights, or integer weights."""

import torch
from torch import Tensor

from torch_npu._ops.define import A2_A3, ALL_CHIPS, checks, dtype_codes, operator, wide
from torch_npu._ops.define.dtype_codes import INT4
from torch_npu._ops.define.forms import Refuses
from torch_npu._ops.define.twins import HiddenWrites
from torch_npu._ops.npu.quant import integers
from torch_npu._ops.npu.quant.matmul import MAX_INNER_SIZE, OPERANDS, limit_float_bias


@operator(
    "npu_transpose_batchmatmul(Tensor input, Tensor weight, *, Tensor? bias=None, "
    "Tensor? scale=None, int[]? perm_x1=None, int[]? perm_x2=None, int[]? perm_y=None, "
    "int? batch_split_factor=1) -> Tensor",
    A2_A3,
    form=Refuses(reserved="bias"),
)
def transpose_batchmatmul(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    perm_x1: list[int] | None,
    perm_x2: list[int] | None,
    perm_y: list[int] | None,
    batch_split_factor: int | None,
) -> Tensor:
    """A batched matrix product whose result has the batch second.

        y = (input.permute(perm_x1) @ weight.permute(perm_x2)).permute(perm_y)

    Args:
        input, weight: (batch, m, k) and (batch, k, n) once permuted, in one floating dtype. k and n
            are multiples of 16, and they and the batch size are below 65536.
        scale: batch * n packed scales from `npu_trans_quant_param`, which quantise the result.
        perm_x1: [0, 1, 2], or [1, 0, 2], with which batch * k must be below 65536.
        perm_x2: [0, 1, 2]. The `generic` chip also takes [0, 2, 1].
        perm_y: [1, 0, 2].
        batch_split_factor: cuts the batch * n columns into this many parts. It is 1 with a `scale`.

    Returns:
        (m, batch, n), or (parts, m, batch * n / parts) if split, or int8 (m, 1, batch * n) if
        scaled.

    Evidence: op-plugin's torch_npu-npu_transpose_batchmatmul.md.
    """
    perm_x1, perm_x2 = perm_x1 or [0, 1, 2], perm_x2 or [0, 1, 2]
    checks.require_choice("perm_x1", perm_x1, ([0, 1, 2], [1, 0, 2]))
    checks.require_choice("perm_x2", perm_x2, ([0, 1, 2], [0, 2, 1]))
    checks.limit_choice("perm_x2", perm_x2, [[0, 1, 2]])
    checks.require_choice("perm_y", perm_y or [1, 0, 2], [[1, 0, 2]])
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


@operator(
    f"npu_batch_gather_matmul(Tensor self, {_GATHER_ARGUMENTS}) -> Tensor",
    ALL_CHIPS,
    hidden_writes=HiddenWrites(["self"], 0, lambda arguments: arguments["self"].clone()),
)
@operator(
    f"npu_batch_gather_matmul_(Tensor(a!) self, {_GATHER_ARGUMENTS}) -> Tensor(a!)", ALL_CHIPS
)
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
    """Adds each row's own LoRA adapter to `self`.

        a, b = weight_a[indices[i], layer_idx], weight_b[indices[i], layer_idx]
        self[i, y_offset : y_offset + y_slice_size] += scale * x[i] @ a.T @ b.T

    The form without an underscore changes `self` too, although its schema does not say so.

    Args:
        self, x: (rows, columns) and (rows, width). They and the weights are float16.
        weight_b: (adapters, layers, y_slice_size, rank).
        indices: each row's adapter, in int32. A row with a negative index has none.
        weight_a: (adapters, layers, rank, width), with a rank of 16, 32, ... 128. With None, that
            product is skipped and the rank is the width.
        layer_idx: the layer to use.
        scale: multiplies the update.
        y_offset, y_slice_size: the columns to change; a size of -1 means all. The size and the
            width are multiples of 16.

    Returns:
        self.

    Differences: the form without an underscore returns a copy, where the vendor returns `self`
    itself. An index that is too large is an error.

    Evidence: op-plugin's BatchGatherMatmulKernelNpuOpApi.cpp, _op_plugin_docs.py and
    test_npu_batch_gather_matmul.py, which runs on a 310P.
    """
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


@operator(
    "npu_weight_quant_batchmatmul(Tensor x, Tensor weight, Tensor antiquant_scale, "
    "Tensor? antiquant_offset=None, Tensor? quant_scale=None, Tensor? quant_offset=None, "
    "Tensor? bias=None, int antiquant_group_size=0, int inner_precise=0, int? weight_dtype=None) "
    "-> Tensor",
    ALL_CHIPS,
    blocked_arguments=["weight"],
)
def weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    quant_scale: Tensor | None,
    quant_offset: Tensor | None,
    bias: Tensor | None,
    group_size: int,
    inner_precise: int,
    weight_dtype: int | None,
) -> Tensor:
    """The product of floating inputs with int8 or int4 weights.

        y = x @ ((weight + antiquant_offset) * antiquant_scale) + bias
        y = round(y * quant_scale) + quant_offset    if there is a quant_scale

    Args:
        x: (m, k), in float16 or bfloat16. k and n are below 65536.
        weight: (k, n) in int8, or int4 from `npu_convert_weight_to_int4pack`.
        antiquant_scale: one value, one for each column, or a row for each group. It has the dtype
            of `x`, or is packed by `npu_trans_quant_param`.
        antiquant_offset: like `antiquant_scale`, but int32 if that is packed.
        quant_scale, quant_offset: one float32 value, or one for each column. The scale may be
            packed, with its offset.
        bias: n values, in float16, or in float32 if `x` is bfloat16.
        antiquant_group_size: how many rows of `weight` share a scale: a multiple of 32 below k, or
            0 for all.
        inner_precise: 0 or 1. It picks the chip's kernel, and changes no result here.
        weight_dtype: None, or the type that `weight` holds.

    Returns:
        (m, n) in the dtype of `x`, or in int8 with a `quant_scale`.

    Differences: the chip rounds the dequantised weights to half precision. Here they stay in
    float32.

    Evidence: op-plugin's torch_npu-npu_weight_quant_batchmatmul.md.
    """
    dtype_codes.decode("the dtype of weight", weight.dtype, OPERANDS)
    dtype_codes.decode("weight_dtype", weight_dtype, [INT4 if weight.itemsize == 4 else torch.int8])
    checks.require_choice("inner_precise", inner_precise, (0, 1))
    checks.require(x.dim() >= 2, f"x has shape {tuple(x.shape)}, but it needs 2 dimensions.")
    checks.limit_rank("x", x, 2)
    checks.require_rank("weight", weight, 2)
    k = x.shape[-1]
    n = integers.weight_columns("weight", weight, k)
    checks.limit_range("k", k, 1, MAX_INNER_SIZE)
    checks.limit_range("n", n, 1, MAX_INNER_SIZE)
    checks.require(group_size >= 0, f"antiquant_group_size is {group_size}, which is negative.")
    by_column = [(1,), (1, 1), (n,), (1, n)]
    if group_size:
        checks.limit_multiple("antiquant_group_size", group_size, 32)
        checks.limit_range("antiquant_group_size", group_size, 32, k - 1)
        checks.require_shape("antiquant_scale", scale, ((k + group_size - 1) // group_size, n))
    else:
        checks.require_shape("antiquant_scale", scale, *by_column)
    checks.require_shape("antiquant_offset", offset, scale.shape)
    checks.require_shape("bias", bias, (n,), (1, n))
    checks.limit_dtype(checks.HALVES, x=x)
    checks.limit_dtype((x.dtype, *integers.PACKED_SCALES), antiquant_scale=scale)
    is_packed = scale.dtype in integers.PACKED_SCALES
    checks.limit_dtype([torch.int32 if is_packed else x.dtype], antiquant_offset=offset)
    limit_float_bias(x, bias=bias)

    values = integers.antiquantised_product(x, weight, scale, offset, group_size, bias)
    if quant_scale is None:
        checks.require(quant_offset is None, "quant_offset needs quant_scale.")
        return values.to(x.dtype)
    checks.require_shape("quant_scale", quant_scale, *by_column)
    checks.require_shape("quant_offset", quant_offset, quant_scale.shape)
    checks.limit_dtype((torch.float32, *integers.PACKED_SCALES), quant_scale=quant_scale)
    checks.limit_dtype([torch.float32], quant_offset=quant_offset)
    return integers.requantise(
        values * integers.scale_values(quant_scale), quant_scale, quant_offset
    )
