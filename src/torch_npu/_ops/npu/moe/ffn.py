"""A feed-forward block, for one expert or for several."""

import torch
from torch import Tensor

from torch_npu._ops.define import A2_A3, Record, checks, dtype_codes, operator
from torch_npu._ops.npu import row_groups
from torch_npu._ops.npu.moe.expert_layers import ACTIVATIONS, Layer
from torch_npu._ops.npu.quant import integers

_PLAIN = ("fastgelu", "gelu", "relu", "silu")
_GATED = {"geglu": "gelu", "swiglu": "silu", "reglu": "relu"}  # these activate the right half
_FIRST, _SECOND = (
    {field: f"{'deq_scale' if field == 'scale' else field}{number}" for field in Layer._fields}
    for number in (1, 2)
)  # the arguments that hold each layer's fields


class _Call(Record):
    x: Tensor
    weight1: Tensor
    weight2: Tensor
    activation: str
    expert_tokens: list[int] | None
    expert_tokens_index: list[int] | None
    bias1: Tensor | None
    bias2: Tensor | None
    scale: Tensor | None
    offset: Tensor | None
    deq_scale1: Tensor | None
    deq_scale2: Tensor | None
    antiquant_scale1: Tensor | None
    antiquant_scale2: Tensor | None
    antiquant_offset1: Tensor | None
    antiquant_offset2: Tensor | None
    inner_precise: int | None
    output_dtype: torch.dtype | None


def _activate(hidden: Tensor, activation: str) -> Tensor:
    if activation in _PLAIN:
        return ACTIVATIONS[activation](hidden)
    half = hidden.shape[1] // 2
    return hidden[:, :half] * ACTIVATIONS[_GATED[activation]](hidden[:, half:])


def _check_layers(x: Tensor, first: Layer, second: Layer, activation: str) -> int:
    """Return the first layer's number of columns."""
    columns = first.check(x, **_FIRST)
    is_gated = activation in _GATED
    checks.require(columns % 2 == 0 or not is_gated, f"{activation} needs weight1's columns even.")
    width = columns // 2 if is_gated else columns
    outputs = second.check(x.new_empty(0, width), **_SECOND)
    checks.limit(outputs == x.shape[1], f"weight2 must have {x.shape[1]} columns, like x,")
    return columns


def _result_dtype(call: _Call) -> torch.dtype:
    quantising = {"scale": call.scale, "offset": call.offset}
    dequantising = {"deq_scale1": call.deq_scale1, "deq_scale2": call.deq_scale2}
    if call.x.is_floating_point():
        checks.limit_dtype(checks.HALVES, x=call.x)
        for name, values in (quantising | dequantising).items():
            checks.require(values is None, f"{name} needs an int8 x.")
        return call.x.dtype
    for name, values in (quantising | dequantising).items():
        checks.require(values is not None, f"an int8 x needs {name}.")
    for name, weight in ("weight1", call.weight1), ("weight2", call.weight2):
        dtype_codes.decode(f"the dtype of {name}, beside an integer x,", weight.dtype, [torch.int8])
    dtype = dtype_codes.decode("output_dtype", call.output_dtype, checks.HALVES)
    scales = [dtype] if dtype == torch.bfloat16 else [torch.float32, *integers.PACKED_SCALES]
    checks.limit_dtype([torch.float32], **quantising)
    checks.limit_same_dtype(scales, **dequantising)
    return dtype


@operator(
    "npu_ffn(Tensor x, Tensor weight1, Tensor weight2, str activation, *, "
    "int[]? expert_tokens=None, int[]? expert_tokens_index=None, Tensor? bias1=None, "
    "Tensor? bias2=None, Tensor? scale=None, Tensor? offset=None, Tensor? deq_scale1=None, "
    "Tensor? deq_scale2=None, Tensor? antiquant_scale1=None, Tensor? antiquant_scale2=None, "
    "Tensor? antiquant_offset1=None, Tensor? antiquant_offset2=None, int? inner_precise=None, "
    "ScalarType? output_dtype=None) -> Tensor",
    A2_A3,
    blocked_arguments=["weight1", "weight2"],
)
def ffn(call: _Call) -> Tensor:
    """A feed-forward block, or one for each expert's rows.

        y = activation(x @ weight1 + bias1) @ weight2 + bias2

        with int8 weights, each stands for (weight + antiquant_offset) * antiquant_scale

        with int8 x and weights:
            hidden = int8(activation((x @ weight1 + bias1) * deq_scale1) * scale + offset)
            y = (hidden @ weight2 + bias2) * deq_scale2

    Args:
        x: float16, bfloat16 or int8, with 2 to 8 dimensions.
        weight1, weight2: matrices. `weight2` has as many columns as `x`. With experts, these and
            the tensors below have a leading dimension of at most 256 experts.
        activation: "gelu", "fastgelu", "relu" or "silu". "geglu", "swiglu" and "reglu" multiply the
            left half by the activated right half, and need float16, no experts and
            `inner_precise` 1.
        expert_tokens, expert_tokens_index: the experts' numbers of rows, or their running totals.
            Give at most one. It must cover all rows.
        bias1, bias2: float16, float32 or int32, for an `x` of float16, bfloat16 or int8.
        scale, offset: float32, one value for each expert. `scale` may have one for each column.
        deq_scale1, deq_scale2: one for each column: bfloat16 for a bfloat16 result, and otherwise
            float32 or packed by `npu_trans_quant_param`.
        antiquant_scale1, antiquant_scale2, antiquant_offset1, antiquant_offset2: one for each
            column, in the dtype of `x`.
        inner_precise: 0, or 1 for the chip's faster arithmetic, which plain bfloat16 lacks.
        output_dtype: float16 (the default) or bfloat16. Only an int8 `x` uses it.

    Returns:
        y, in the shape of `x`.

    Differences: dequantised weights and hidden values are float32 whatever `inner_precise` says;
    the chip holds them in half precision. A float32 scale is used whole, not cut to 19 bits.

    Evidence: op-plugin's torch_npu-npu_ffn.md.
    """
    x, activation, precise = call.x, call.activation.lower(), call.inner_precise or 0
    checks.require_choice("activation", activation, (*_PLAIN, *_GATED))
    checks.require_choice("inner_precise", precise, (0, 1))
    checks.require_rank("x", x, *range(2, 9))
    checks.require(
        call.expert_tokens is None or call.expert_tokens_index is None,
        "give expert_tokens or expert_tokens_index, not both.",
    )
    group_list = call.expert_tokens or call.expert_tokens_index
    if activation in _GATED:
        checks.limit(
            not group_list and x.dtype == call.weight1.dtype == torch.float16 and precise == 1,
            f"{activation} needs float16 tensors, inner_precise=1 and no experts",
        )
    elif x.dtype == call.weight1.dtype == torch.bfloat16:
        checks.limit_choice("inner_precise, for bfloat16,", precise, [0])
    dtype = _result_dtype(call)
    antiquant1 = call.antiquant_scale1, call.antiquant_offset1
    antiquant2 = call.antiquant_scale2, call.antiquant_offset2
    first = Layer(call.weight1, call.bias1, call.deq_scale1, None, *antiquant1)
    second = Layer(call.weight2, call.bias2, call.deq_scale2, None, *antiquant2)
    rows, experts = x.flatten(0, -2), 1
    groups = [(rows, first, second)]
    if group_list:
        experts = first.check_stack(**_FIRST)
        checks.require(
            second.check_stack(**_SECOND) == experts, f"weight2 needs {experts} experts."
        )
        checks.limit_range("the number of experts", experts, 1, 256)
        name = "expert_tokens" if call.expert_tokens else "expert_tokens_index"
        kind = row_groups.SIZES if call.expert_tokens else row_groups.TOTALS
        spans = row_groups.spans(name, group_list, kind, experts, rows.shape[0])
        checks.require(spans[-1][1].stop == rows.shape[0], f"{name} must cover all rows of x.")
        groups = [(rows[span], first.expert(i), second.expert(i)) for i, span in spans]

    columns = _check_layers(*groups[0], activation)
    scale, offset = call.scale, call.offset
    by_column = (experts, columns) if group_list else (columns,)
    checks.require_shape("scale", scale, (experts,), by_column)
    checks.require_shape("offset", offset, (experts,))
    parts = []
    for index, (part, inner, outer) in enumerate(groups):
        hidden = _activate(inner.apply(part), activation)
        if scale is not None and offset is not None:
            hidden = integers.quantise(hidden * scale.reshape(experts, -1)[index] + offset[index])
        parts.append(outer.apply(hidden).to(dtype))
    return torch.cat(parts).unflatten(0, x.shape[:-1])
