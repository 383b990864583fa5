"""The two quantised halves of a mixture of experts, each as one operator."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._formats import Format, storage
from torch_npu._kernels import weights
from torch_npu._ops.define import A2_A3, checks, dtype_codes, operator
from torch_npu._ops.define.forms import Refuses
from torch_npu._ops.npu import row_groups
from torch_npu._ops.npu.layers.gated_units import swiglu
from torch_npu._ops.npu.moe.expert_layers import Layer
from torch_npu._ops.npu.moe.grouped_matmul import MISSING, check_tuning
from torch_npu._ops.npu.quant import integers
from torch_npu._ops.npu.quant.matmul import limit_nz


def _products(
    x: Tensor, stack: Layer, token_scale: Tensor | None, group_list: Tensor, kind: int,
    blocks: Tensor | None = None, **names: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The unrounded products, and each row's expert. `blocks` may hold the weights' values."""
    checks.require_rank("x", x, 2)
    checks.require(not x.is_floating_point(), f"x has dtype {x.dtype}, but it must hold integers.")
    checks.require_choice("group_list_type", kind, (0, 1))
    checks.limit_dtype([torch.int64], group_list=group_list)
    experts = stack.check_stack(**names)
    checks.limit_range("the number of experts", experts, 1, 1024)
    out = x.new_zeros(x.shape[0], stack.expert(0).check(x, **names), dtype=torch.float32)
    groups = row_groups.spans("group_list", group_list, kind, experts, x.shape[0])
    for index, rows in row_groups.occupied(groups):
        scales = None if token_scale is None else token_scale[rows]
        layer = stack.expert(index)
        if blocks is not None:
            matrix = weights.unpack(blocks[index]).permute(1, 2, 0, 3).reshape(layer.weight.shape)
            layer = layer._replace(weight=matrix)
        out[rows] = layer.apply(x[rows], scales)
    return out, row_groups.owners("group_list", group_list, kind, x.shape[0])


def _unblocked_shape(weight: Tensor) -> tuple[int, int, int]:
    experts, column_blocks, row_blocks, rows, columns = weight.shape
    return experts, row_blocks * rows, column_blocks * columns


def _without_view(weight: Tensor) -> Tensor:
    """Undo a 5-D view of NZ storage: its bytes are blocked, but its elements are not."""
    info = storage.describe(weight)
    if weight.dim() == 5 and info.format == Format.FRACTAL_NZ and len(info.shape) != 5:
        return weight.view(_unblocked_shape(weight))
    if weight.dim() != 5 and weight.dtype == torch.int8:
        limit_nz("an int8 weight with 3 dimensions", weight)
    return weight


def _swiglu_quant(
    x: Tensor,
    stack: Layer,
    x_scale: Tensor,
    group_list: Tensor,
    kind: int,
    smooth_scale: Tensor | None = None,
    **names: str,
) -> tuple[Tensor, Tensor]:
    checks.require_shape("x_scale", x_scale, x.shape[:1])
    checks.limit_dtype([torch.float32], x_scale=x_scale, smooth_scale=smooth_scale)
    if stack.weight.dtype == torch.int8:
        checks.require(stack.bias is None, f"{names['bias']} is only for int4 weights.")
        checks.limit_dtype(checks.FLOATS, weight_scale=stack.scale)
    blocks = stack.weight if stack.weight.dim() == 5 else None
    if (
        blocks is not None
    ):  # it is in NZ order whatever its format says: the caller did the blocking
        checks.require_shape("weight", blocks, (None, None, None, 16, 32 // blocks.itemsize))
        stack = stack._replace(weight=blocks.new_empty(()).expand(_unblocked_shape(blocks)))
    names["scale"] = "weight_scale"
    values, owners = _products(x, stack, x_scale, group_list, kind, blocks, **names)
    checks.require(values.shape[1] % 2 == 0, "weight needs an even number of columns.")
    values = swiglu(values, -1)
    if smooth_scale is not None:
        experts = stack.weight.shape[0]
        checks.require_shape("smooth_scale", smooth_scale, (experts, values.shape[1]), (experts,))
        checks.limit(x.dtype == torch.int32, "smooth_scale is only for int4 inputs")
        values = values * row_groups.take(smooth_scale.reshape(experts, -1), owners)
    return integers.quantise_rows(values)


@operator(
    "npu_grouped_matmul_swiglu_quant(Tensor x, Tensor weight, Tensor group_list, "
    "Tensor weight_scale, Tensor x_scale, *, Tensor? bias=None, Tensor? offset=None) "
    "-> (Tensor, Tensor, Tensor)",
    A2_A3,
    check_on_npu=lambda *, weight: {"weight": _without_view(weight)},
    blocked_arguments=["weight"],
    form=Refuses(reserved="offset"),
)
def grouped_matmul_swiglu_quant(
    x: Tensor,
    weight: Tensor,
    group_list: Tensor,
    weight_scale: Tensor,
    x_scale: Tensor,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The first half of a quantised mixture of experts: a grouped product, SwiGLU and quantisation.

        a, b = halves((x[rows of i] @ weight[i]) * weight_scale[i] * x_scale)
        y_scale = max(abs(silu(a) * b)) / 127, for each row
        y = int8(silu(a) * b / y_scale)

    Args:
        x: (rows, k) in int8, or int4 packed in int32.
        weight: at most 1024 (k, n) matrices of int8 or packed int4. int8 ones must be in
            FRACTAL_NZ, or have five dimensions: a view of such a tensor, or blocks made by hand.
        group_list: running totals of rows, in int64.
        weight_scale: (experts, n), floating for int8 weights. int4 ones need packed scales, and may
            have a row for each share of k.
        x_scale: float32, one for each row.
        bias: only for an int8 `x` with int4 weights, which is taken as `x - 8`. It must be
            `8 * (weight * weight_scale).sum(-2)`, in float32.

    Returns:
        y, y_scale in float32, and a scalar zero in the place of a reserved offset.

    Differences: rows in no group are zeros. The chip leaves them unwritten.

    Evidence: op-plugin's _op_plugin_docs.py, and torch_npu-npu_grouped_matmul_swiglu_quant_v2.md
    for int4.
    """
    stack = Layer(weight, bias, weight_scale)
    y, scale = _swiglu_quant(x, stack, x_scale, group_list, row_groups.TOTALS, bias="bias")
    return y, scale, scale.new_zeros(())


@operator(
    "npu_grouped_matmul_swiglu_quant_v2(Tensor x, Tensor[] weight, Tensor[] weight_scale, "
    "Tensor x_scale, Tensor group_list, *, Tensor? smooth_scale=None, "
    "Tensor[]? weight_assist_matrix=None, Tensor? bias=None, int? dequant_mode=0, "
    "int? dequant_dtype=0, int? quant_mode=0, int? quant_dtype=1, int? group_list_type=0, "
    "int[]? tuning_config=None, int? x_dtype=None, int? weight_dtype=None, "
    "int? weight_scale_dtype=None, int? x_scale_dtype=None) -> (Tensor, Tensor)",
    A2_A3,
    check_on_npu=lambda *, weight: {"weight": [_without_view(each) for each in weight]},
    blocked_arguments=["weight"],
    form=Refuses(
        reserved="bias", overrides="x_dtype weight_dtype weight_scale_dtype x_scale_dtype"
    ),
    missing=MISSING,
)
def grouped_matmul_swiglu_quant_v2(
    x: Tensor,
    weight: list[Tensor],
    weight_scale: list[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    smooth_scale: Tensor | None,
    weight_assist_matrix: list[Tensor] | None,
    dequant_mode: int | None,
    dequant_dtype: int | None,
    quant_mode: int | None,
    quant_dtype: int | None,
    group_list_type: int | None,
    tuning_config: list[int] | None,
) -> tuple[Tensor, Tensor]:
    """`npu_grouped_matmul_swiglu_quant`, with smoothing and a choice of group list.

        a, b = halves((x[rows of i] @ weight[i]) * weight_scale[i] * x_scale)
        y, y_scale = quantise_each_row(silu(a) * b * smooth_scale[i])

    Args:
        x, x_scale: as for `npu_grouped_matmul_swiglu_quant`.
        weight, weight_scale: likewise, each in a list of one tensor.
        group_list, group_list_type: int64 running totals (0) or sizes (1).
        smooth_scale: float32, (experts, n / 2) or (experts,). Only for an int4 `x`.
        weight_assist_matrix: the first version's `bias`, in a list of one tensor.
        dequant_mode: `weight_scale` is (experts, n) for 0, and (experts, shares of k, n) for 1.
        dequant_dtype, quant_dtype: float32 and int8, for which 0 also stands.
        quant_mode: must be 0, for a scale for each row.
        tuning_config: its first entry steers the chip's tiling, and changes no result.

    Returns:
        y in int8, and y_scale in float32.

    Differences: rows in no group are zeros. The chip leaves them unwritten.

    Evidence: op-plugin's torch_npu-npu_grouped_matmul_swiglu_quant_v2.md.
    """
    check_tuning(tuning_config)
    if 2 in (dequant_mode, quant_mode):
        checks.absent("mx quantisation, which needs an Ascend 950,")
    checks.require_choice("quant_mode", quant_mode or 0, [0])
    dtype_codes.decode("dequant_dtype", dequant_dtype or None, [torch.float32])
    dtype_codes.decode("quant_dtype", quant_dtype or None, [torch.int8])
    assist: Sequence[Tensor | None] = weight_assist_matrix or [None]
    checks.require(
        len(weight) == len(weight_scale) == len(assist) == 1,
        "weight, weight_scale and weight_assist_matrix each take one tensor.",
    )
    checks.require_choice("dequant_mode", dequant_mode or 0, (0, 1))
    checks.require_rank(
        f"weight_scale, for dequant_mode {dequant_mode},", weight_scale[0], 3 if dequant_mode else 2
    )
    stack, kind = Layer(weight[0], assist[0], weight_scale[0]), group_list_type or 0
    return _swiglu_quant(
        x, stack, x_scale, group_list, kind, smooth_scale, bias="weight_assist_matrix"
    )


@operator(
    "npu_grouped_matmul_finalize_routing(Tensor x, Tensor w, Tensor group_list, *, "
    "Tensor? scale=None, Tensor? bias=None, Tensor? offset=None, Tensor? pertoken_scale=None, "
    "Tensor? shared_input=None, Tensor? logit=None, Tensor? row_index=None, "
    "ScalarType? dtype=None, float? shared_input_weight=1.0, int? shared_input_offset=0, "
    "int? output_bs=0, int? group_list_type=1, int[]? tuning_config=None, int? x_dtype=None, "
    "int? w_dtype=None, int? scale_dtype=None, int? pertoken_scale_dtype=None) -> Tensor",
    A2_A3,
    check_on_npu=lambda *, w: limit_nz("an int8 w", w) if w.dtype == torch.int8 else None,
    blocked_arguments=["w"],
    form=Refuses(overrides="x_dtype w_dtype scale_dtype pertoken_scale_dtype"),
    missing=MISSING,
)
def grouped_matmul_finalize_routing(
    x: Tensor,
    w: Tensor,
    group_list: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    offset: Tensor | None,
    pertoken_scale: Tensor | None,
    shared_input: Tensor | None,
    logit: Tensor | None,
    row_index: Tensor | None,
    dtype: torch.dtype | None,
    shared_input_weight: float | None,
    shared_input_offset: int | None,
    output_bs: int | None,
    group_list_type: int | None,
    tuning_config: list[int] | None,
) -> Tensor:
    """The second half of a quantised mixture of experts: a grouped product, summed by token.

        rows = (x[rows of i] @ w[i]) * scale[i] * pertoken_scale
        y[row_index[r]] += logit[r] * rows[r]
        y[shared_input_offset + t] += shared_input_weight * shared_input[t]

    Args:
        x: (rows, k) in int8.
        w: at most 1024 (k, n) matrices: int8 in FRACTAL_NZ, or int4 packed in int32.
        group_list, group_list_type: int64 running totals (0) or sizes (1).
        scale: required, one for each expert and column. float32, or packed for int4 weights.
        bias, offset: for int4 weights, as in `npu_grouped_matmul`.
        pertoken_scale, logit: float32, one for each row.
        shared_input: the shared expert's rows, in bfloat16.
        row_index: required. Each row's token, in int32 or int64.
        dtype: None or float32.
        shared_input_weight, shared_input_offset: see the formula.
        output_bs: the number of tokens. 0 stands for the number of rows.
        tuning_config: its first entry steers the chip's tiling, and changes no result.

    Returns:
        y, (tokens, n) in float32.

    Evidence: op-plugin's torch_npu-npu_grouped_matmul_finalize_routing.md.
    """
    dtype_codes.decode("dtype", dtype, [torch.float32])
    dtype_codes.decode("the dtype of x", x.dtype, [torch.int8])
    check_tuning(tuning_config)
    if scale is None or row_index is None:
        checks.refuse("scale and row_index are needed.")
    by_row = {"pertoken_scale": pertoken_scale, "logit": logit}
    checks.require_shapes(x.shape[:1], **by_row, row_index=row_index)
    checks.limit_dtype([torch.float32], **by_row)
    checks.limit_dtype(checks.INDICES, row_index=row_index)
    checks.limit_dtype([torch.bfloat16], shared_input=shared_input)
    if w.dtype == torch.int8:
        checks.limit_dtype([torch.float32], scale=scale)
    kind = row_groups.SIZES if group_list_type is None else group_list_type
    stack = Layer(w, bias, scale, offset)
    values, owners = _products(x, stack, pertoken_scale, group_list, kind, weight="w")

    tokens, start = output_bs or x.shape[0], shared_input_offset or 0
    checks.require(tokens >= 0, f"output_bs is {tokens}, which is negative.")
    unused = owners == w.shape[0]
    row_index = row_index.masked_fill(unused, 0)
    checks.require_indices("row_index", row_index, 0, tokens)
    if logit is not None:
        values = values * logit.masked_fill(unused, 0).float().unsqueeze(1)
    out = values.new_zeros(tokens, values.shape[1]).index_add_(0, row_index, values)
    if shared_input is not None:
        checks.require_shape("shared_input", shared_input, (None, out.shape[1]))
        checks.require(
            0 <= start <= tokens - shared_input.shape[0],
            f"shared_input does not fit in {tokens} rows from shared_input_offset {start}.",
        )
        factor = 1.0 if shared_input_weight is None else shared_input_weight
        out[start : start + shared_input.shape[0]] += shared_input.float() * factor
    return out
