"""The two quantised halves of a mixture of experts, each as one operator."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._formats import Format, storage
from torch_npu._ops.define import checks, dtype_codes
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu import row_groups
from torch_npu._ops.npu.layers.gated_units import swiglu
from torch_npu._ops.npu.moe.expert_layers import Layer
from torch_npu._ops.npu.moe.grouped_matmul import check_tuning
from torch_npu._ops.npu.quant import integers
from torch_npu._ops.npu.quant.matmul import limit_nz


def _products(
    x: Tensor, stack: Layer, token_scale: Tensor | None, group_list: Tensor, kind: int, **names: str
) -> tuple[Tensor, Tensor]:
    """The unrounded products, and each row's expert."""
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
        out[rows] = stack.expert(index).apply(x[rows], scales)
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


def _matrices(weight: Tensor) -> Tensor:
    """A 5-D weight is in NZ order whatever its format says: the caller did the blocking."""
    if weight.dim() != 5:
        return weight
    checks.require_shape("weight", weight, (None, None, None, 16, 32 // weight.itemsize))
    return weight.permute(0, 2, 3, 1, 4).reshape(_unblocked_shape(weight))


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
    stack = stack._replace(weight=_matrices(stack.weight))
    values, owners = _products(x, stack, x_scale, group_list, kind, scale="weight_scale", **names)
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
    check_on_npu=lambda x, weight, **_: {"weight": _without_view(weight)},
)
def grouped_matmul_swiglu_quant(
    x: Tensor,
    weight: Tensor,
    group_list: Tensor,
    weight_scale: Tensor,
    x_scale: Tensor,
    bias: Tensor | None,
    offset: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    checks.require(offset is None, "offset is reserved, and must be None.")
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
    check_on_npu=lambda x, weight, **_: {"weight": [_without_view(each) for each in weight]},
)
def grouped_matmul_swiglu_quant_v2(
    x: Tensor,
    weight: list[Tensor],
    weight_scale: list[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    *,
    smooth_scale: Tensor | None,
    weight_assist_matrix: list[Tensor] | None,
    bias: Tensor | None,
    dequant_mode: int | None,
    dequant_dtype: int | None,
    quant_mode: int | None,
    quant_dtype: int | None,
    group_list_type: int | None,
    tuning_config: list[int] | None,
    **overrides: Any,
) -> tuple[Tensor, Tensor]:
    dtype_codes.refuse_overrides(**overrides)
    check_tuning(tuning_config)
    if 2 in (dequant_mode, quant_mode):
        checks.absent("mx quantisation, which needs an Ascend 950,")
    checks.require_choice("quant_mode", quant_mode or 0, [0])
    dtype_codes.decode("dequant_dtype", dequant_dtype or None, [torch.float32])
    dtype_codes.decode("quant_dtype", quant_dtype or None, [torch.int8])
    checks.require(bias is None, "bias is reserved, and must be None.")
    assist: list[Any] = weight_assist_matrix or [None]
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
    check_on_npu=lambda x, w, **_: limit_nz("an int8 w", w) if w.dtype == torch.int8 else None,
)
def grouped_matmul_finalize_routing(
    x: Tensor,
    w: Tensor,
    group_list: Tensor,
    *,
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
    **overrides: Any,
) -> Tensor:
    dtype_codes.refuse_overrides(**overrides)
    dtype_codes.decode("dtype", dtype, [torch.float32])
    dtype_codes.decode("the dtype of x", x.dtype, [torch.int8])
    check_tuning(tuning_config)
    checks.require(scale is not None and row_index is not None, "scale and row_index are needed.")
    assert row_index is not None
    by_row = {"pertoken_scale": pertoken_scale, "logit": logit}
    for name, values in (by_row | {"row_index": row_index}).items():
        checks.require_shape(name, values, x.shape[:1])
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
