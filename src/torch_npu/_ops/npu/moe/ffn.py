"""A feed-forward block, for one expert or for several."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks, dtype_codes
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu import row_groups
from torch_npu._ops.npu.moe.expert_layers import ACTIVATIONS, Layer
from torch_npu._ops.npu.quant import integers

_PLAIN = ("fastgelu", "gelu", "relu", "silu")
_GATED = {"geglu": "gelu", "swiglu": "silu", "reglu": "relu"}  # these activate the right half
_FIELDS = {
    "weight": "weight",
    "bias": "bias",
    "scale": "deq_scale",
    "antiquant_scale": "antiquant_scale",
    "antiquant_offset": "antiquant_offset",
}


def _names(number: int) -> dict[str, str]:
    return {field: f"{argument}{number}" for field, argument in _FIELDS.items()}


def _activate(hidden: Tensor, activation: str) -> Tensor:
    if activation in _PLAIN:
        return ACTIVATIONS[activation](hidden)
    half = hidden.shape[1] // 2
    return hidden[:, :half] * ACTIVATIONS[_GATED[activation]](hidden[:, half:])


def _check_layers(x: Tensor, first: Layer, second: Layer, activation: str) -> int:
    """Return the first layer's number of columns."""
    columns = first.check(x, **_names(1))
    is_gated = activation in _GATED
    checks.require(columns % 2 == 0 or not is_gated, f"{activation} needs weight1's columns even.")
    width = columns // 2 if is_gated else columns
    outputs = second.check(x.new_empty(0, width), **_names(2))
    checks.limit(outputs == x.shape[1], f"weight2 must have {x.shape[1]} columns, like x,")
    return columns


def _result_dtype(
    x: Tensor, output_dtype: torch.dtype | None, arguments: dict[str, Tensor | None]
) -> torch.dtype:
    quantising = {name: arguments[name] for name in ("scale", "offset", "deq_scale1", "deq_scale2")}
    if x.is_floating_point():
        checks.limit_dtype(checks.HALVES, x=x)
        for name, values in quantising.items():
            checks.require(values is None, f"{name} needs an int8 x.")
        return x.dtype
    for name, values in quantising.items():
        checks.require(values is not None, f"an int8 x needs {name}.")
    for name in ("weight1", "weight2"):
        weight = arguments[name]
        assert weight is not None
        dtype_codes.decode(f"the dtype of {name}, beside an integer x,", weight.dtype, [torch.int8])
    dtype = dtype_codes.decode("output_dtype", output_dtype, checks.HALVES)
    scales = [dtype] if dtype == torch.bfloat16 else [torch.float32, *integers.PACKED_SCALES]
    checks.limit_dtype(
        [torch.float32], scale=quantising.pop("scale"), offset=quantising.pop("offset")
    )
    checks.limit_same_dtype(scales, **quantising)
    return dtype


@operator(
    "npu_ffn(Tensor x, Tensor weight1, Tensor weight2, str activation, *, "
    "int[]? expert_tokens=None, int[]? expert_tokens_index=None, Tensor? bias1=None, "
    "Tensor? bias2=None, Tensor? scale=None, Tensor? offset=None, Tensor? deq_scale1=None, "
    "Tensor? deq_scale2=None, Tensor? antiquant_scale1=None, Tensor? antiquant_scale2=None, "
    "Tensor? antiquant_offset1=None, Tensor? antiquant_offset2=None, int? inner_precise=None, "
    "ScalarType? output_dtype=None) -> Tensor"
)
def ffn(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    activation: str,
    *,
    expert_tokens: list[int] | None,
    expert_tokens_index: list[int] | None,
    inner_precise: int | None,
    output_dtype: torch.dtype | None,
    **arguments: Any,
) -> Tensor:
    activation = activation.lower()
    checks.require_choice("activation", activation, (*_PLAIN, *_GATED))
    checks.require_choice("inner_precise", inner_precise or 0, (0, 1))
    checks.require_rank("x", x, *range(2, 9))
    checks.require(
        expert_tokens is None or expert_tokens_index is None,
        "give expert_tokens or expert_tokens_index, not both.",
    )
    group_list = expert_tokens or expert_tokens_index
    if activation in _GATED:
        checks.limit(
            not group_list and x.dtype == weight1.dtype == torch.float16 and inner_precise == 1,
            f"{activation} needs float16 tensors, inner_precise=1 and no experts",
        )
    elif x.dtype == weight1.dtype == torch.bfloat16:
        checks.limit_choice("inner_precise, for bfloat16,", inner_precise or 0, [0])
    arguments |= {"weight1": weight1, "weight2": weight2}
    dtype = _result_dtype(x, output_dtype, arguments)
    first, second = (
        Layer(**{field: arguments[name] for field, name in _names(number).items()})
        for number in (1, 2)
    )
    rows, experts = x.flatten(0, -2), 1
    groups = [(0, slice(0, rows.shape[0]))]
    if group_list:
        experts = first.check_stack(**_names(1))
        checks.require(
            second.check_stack(**_names(2)) == experts, f"weight2 needs {experts} experts."
        )
        checks.limit_range("the number of experts", experts, 1, 256)
        name = "expert_tokens" if expert_tokens else "expert_tokens_index"
        kind = row_groups.SIZES if expert_tokens else row_groups.TOTALS
        groups = row_groups.spans(name, group_list, kind, experts, rows.shape[0])
        checks.require(groups[-1][1].stop == rows.shape[0], f"{name} must cover all rows of x.")

    def layers(index: int) -> tuple[Layer, Layer]:
        return (first.expert(index), second.expert(index)) if group_list else (first, second)

    columns = _check_layers(rows, *layers(0), activation)
    scale, offset = arguments["scale"], arguments["offset"]
    checks.require_shape(
        "scale", scale, (experts,), (experts, columns) if group_list else (columns,)
    )
    checks.require_shape("offset", offset, (experts,))
    parts = []
    for index, part in groups:
        inner, outer = layers(index)
        hidden = _activate(inner.apply(rows[part]), activation)
        if scale is not None:
            hidden = integers.quantise(hidden * scale.reshape(experts, -1)[index] + offset[index])
        parts.append(outer.apply(hidden).to(dtype))
    return torch.cat(parts).unflatten(0, x.shape[:-1])
