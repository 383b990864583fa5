"""SwiGLU with quantised results, with scales for each group of rows."""

import math

import torch
from torch import Tensor

from torch_npu._ops.define import A2_A3, checks, dtype_codes, operator, wide
from torch_npu._ops.npu import row_groups
from torch_npu._ops.npu.layers.gated_units import clipped_swiglu, swiglu
from torch_npu._ops.npu.quant import integers

_STATIC, _DYNAMIC = 0, 1
_PLAIN, _CLAMPED_INTERLEAVED, _CLAMPED = 0, 1, 2


def _gate_first(x: Tensor, activate_left: bool) -> Tensor:
    return x if activate_left else x.roll(x.shape[-1] // 2, -1)


class _Groups:
    """The rows of x, and the group that each belongs to."""

    def __init__(self, x: Tensor, group_index: Tensor | None, kind: int) -> None:
        checks.require(
            x.dim() > 1 and x.shape[-1] % 2 == 0,
            f"x has shape {tuple(x.shape)}, but it needs 2 dimensions or more, the last one even.",
        )
        self.rows, self.leading = x.flatten(0, -2), x.shape[:-1]
        self.count, self.owners = 1, None
        if group_index is not None:
            self.owners = row_groups.owners("group_index", group_index, kind, self.rows.shape[0])
            self.count = group_index.shape[0]

    def spread(self, name: str, values: Tensor | None, width: int) -> Tensor | None:
        """Each group's value, or row of values, for each of its rows."""
        if values is None:
            return None
        flat = [(width,)] if self.count == 1 else []
        checks.require_shape(
            name, values, (self.count, width), (self.count,), (self.count, 1), *flat
        )
        values = values.reshape(self.count, values.numel() // max(self.count, 1))
        return values if self.owners is None else row_groups.take(values, self.owners)

    def results(self, y: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
        scale = y.new_zeros(y.shape[0], dtype=torch.float32) if scale is None else scale.float()
        if self.owners is not None:
            y, scale = (row_groups.blank(part, self.owners == self.count) for part in (y, scale))
        return y.unflatten(0, self.leading), scale.unflatten(0, self.leading)


@operator(
    "npu_swiglu_quant(Tensor x, *, Tensor? smooth_scales=None, Tensor? offsets=None, "
    "Tensor? group_index=None, bool activate_left=False, int quant_mode=0, int group_list_type=0, "
    "ScalarType? dst_type=None) -> (Tensor, Tensor)",
    A2_A3,
)
def swiglu_quant(
    x: Tensor,
    smooth_scales: Tensor | None,
    offsets: Tensor | None,
    group_index: Tensor | None,
    activate_left: bool,
    quant_mode: int,
    group_list_type: int,
    dst_type: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    """SwiGLU, then quantisation with scales for each group of rows.

        left, right = x.chunk(2, -1)
        z = left * silu(right) * smooth_scales
        y = round(z + offsets)                                static
        y = round(z * scale), scale = 127 / max(abs(z), -1)   dynamic; 7 for int4

    Args:
        x: float16, bfloat16 or float32, with 2 dimensions or more. The last size is even, and at
            most 8192.
        smooth_scales, offsets: float32 of one shape, with a value or a row for each group. The
            dynamic mode does not use `offsets`.
        group_index: the groups of rows, in int32. None makes one group.
        activate_left: whether `silu` takes the left half instead.
        quant_mode: 0 is static, and 1 dynamic.
        group_list_type: 0 if `group_index` holds running totals, and 1 if it holds sizes.
        dst_type: int8, or `torch.quint4x2` for int4, which this operator packs two to an int8.

    Returns:
        y, and a float32 scale for each row. Unlike its kin's, it is the one that was multiplied by.

    Differences: rows in no group, and the static mode's scale, are unwritten on the chip and zeros
    here. Groups that overrun are an error.

    Evidence: op-plugin's torch_npu-npu_swiglu_quant.md and test_npu_swiglu_quant.py.
    """
    target = dtype_codes.decode("dst_type", dst_type, integers.INT8_OR_INT4)
    checks.require_choice("quant_mode", quant_mode, (_STATIC, _DYNAMIC))
    checks.require_choice("group_list_type", group_list_type, (0, 1))
    groups = _Groups(x, group_index, group_list_type)
    checks.limit_dtype(checks.FLOATS, x=x)
    checks.limit_dtype([torch.float32], smooth_scales=smooth_scales, offsets=offsets)
    checks.limit_dtype([torch.int32], group_index=group_index)
    checks.limit_range("the last size of x", x.shape[-1], 2, 8192)
    y, scale = swiglu(_gate_first(wide(groups.rows), activate_left), -1), None
    y = integers.affine(y, groups.spread("smooth_scales", smooth_scales, y.shape[1]))
    if quant_mode == _DYNAMIC:
        scale = integers.bounds(target)[1] / integers.row_peaks(y)
        y = y * scale.unsqueeze(1)
    else:
        shapes = [None if values is None else values.shape for values in (smooth_scales, offsets)]
        checks.require(shapes[0] == shapes[1], "smooth_scales and offsets must have one shape.")
        y = integers.affine(y, None, groups.spread("offsets", offsets, y.shape[1]))
    return groups.results(integers.quantise(y, target, torch.int8), scale)


def _dequantised(
    groups: _Groups, weight_scale: Tensor | None, token_scale: Tensor | None, bias: Tensor | None
) -> Tensor:
    x = groups.rows
    checks.limit_dtype((torch.int32, *checks.HALVES), x=x)
    checks.limit_dtype([torch.float32], weight_scale=weight_scale, activation_scale=token_scale)
    checks.limit_dtype((torch.int32, *checks.FLOATS), bias=bias)
    weight_scale = groups.spread("weight_scale", weight_scale, x.shape[1])
    if x.is_floating_point():  # nothing was quantised, so the chip does not read weight_scale
        checks.require(
            token_scale is None and bias is None, "activation_scale and bias need an int32 x."
        )
        return wide(x)
    checks.limit(bias is None or groups.owners is None, "bias must be None with group_index")
    checks.require_shape("activation_scale", token_scale, (*groups.leading, 1), groups.leading)
    token_scale = None if token_scale is None else token_scale.flatten()
    return integers.dequantise(
        x, weight_scale, token_scale, groups.spread("bias", bias, x.shape[1])
    )


@operator(
    "npu_dequant_swiglu_quant(Tensor x, *, Tensor? weight_scale=None, "
    "Tensor? activation_scale=None, Tensor? bias=None, Tensor? quant_scale=None, "
    "Tensor? quant_offset=None, Tensor? group_index=None, bool activate_left=False, "
    "int quant_mode=0, int? dst_type=None, int? round_mode=None, int? activate_dim=None, "
    "int swiglu_mode=0, float clamp_limit=7.0, float glu_alpha=1.702, float glu_bias=1.0) "
    "-> (Tensor, Tensor)",
    A2_A3,
)
def dequant_swiglu_quant(
    x: Tensor,
    weight_scale: Tensor | None,
    activation_scale: Tensor | None,
    bias: Tensor | None,
    quant_scale: Tensor | None,
    quant_offset: Tensor | None,
    group_index: Tensor | None,
    activate_left: bool,
    quant_mode: int,
    dst_type: int | None,
    round_mode: int | None,
    activate_dim: int | None,
    swiglu_mode: int,
    clamp_limit: float,
    glu_alpha: float,
    glu_bias: float,
) -> tuple[Tensor, Tensor]:
    """Dequantises a product's sums, applies SwiGLU, and quantises to int8 again.

        up, gate = ((x + bias) * weight_scale * activation_scale).chunk(2, -1)
        z = silu(gate) * up
        y = round(z / quant_scale + quant_offset)        static
        y, scale = npu_dynamic_quant(z * quant_scale)    dynamic

    Args:
        x: int32 with an even last size, or float16 or bfloat16, which is not dequantised.
        weight_scale: float32, with a value or a row for each group. A floating `x` does not use it.
        activation_scale: a float32 value for each row, for an int32 `x`.
        bias: for an int32 `x` without groups. A floating one is added after the scales.
        quant_scale, quant_offset: floating, with a value or a row for each group. The dynamic mode
            does not use the offset.
        group_index: the sizes of the groups of rows, in int64. With it, half the last size of `x`
            is a multiple of 64, and at most 10496.
        activate_left: whether the gate is the left half.
        quant_mode: 0 is static, and 1 dynamic.
        dst_type: int8.
        round_mode, activate_dim: for the Ascend 950; leave them at their defaults.
        swiglu_mode: 0 as above. 1 and 2 give `g * sigmoid(glu_alpha * g) * (u + glu_bias)` of the
            clamped gate and up. In mode 1 the gate is the even columns, and up the odd ones.
        clamp_limit, glu_alpha, glu_bias: for modes 1 and 2. The limit bounds the gate above, and up
            on both sides.

    Returns:
        y, and a float32 scale for each row.

    Differences: rows in no group, and the static mode's scale, are unwritten on the chip and zeros
    here. Groups that overrun are an error.

    Evidence: op-plugin's torch_npu-npu_dequant_swiglu_quant.md and
    test_npu_dequant_swiglu_quant.py.
    """
    dtype_codes.decode("dst_type", dst_type, [torch.int8])
    if round_mode or activate_dim not in (None, -1, x.dim() - 1):
        checks.absent("round_mode or activate_dim, which need an Ascend 950,")
    checks.require_choice("quant_mode", quant_mode, (_STATIC, _DYNAMIC))
    checks.require_choice("swiglu_mode", swiglu_mode, (_PLAIN, _CLAMPED_INTERLEAVED, _CLAMPED))
    checks.require(
        clamp_limit > 0 and math.isfinite(clamp_limit + glu_alpha + glu_bias),
        "clamp_limit must be positive, and it, glu_alpha and glu_bias must be finite.",
    )
    groups = _Groups(x, group_index, row_groups.SIZES)
    width = x.shape[-1] // 2
    checks.limit_dtype([torch.int64], group_index=group_index)
    checks.limit_dtype(checks.FLOATS, quant_scale=quant_scale, quant_offset=quant_offset)
    if group_index is not None:
        checks.limit_range("half the last size of x, with group_index,", width, 1, 10496)
        checks.limit_multiple("half the last size of x, with group_index,", width, 64)

    y = _dequantised(groups, weight_scale, activation_scale, bias)
    interleaved = swiglu_mode == _CLAMPED_INTERLEAVED
    y = _gate_first(y, activate_left or interleaved)
    if swiglu_mode == _PLAIN:
        y = swiglu(y, -1)
    else:
        y = clipped_swiglu(y, None, -1, glu_alpha, clamp_limit, glu_bias, interleaved)
    scale = groups.spread("quant_scale", quant_scale, width)
    if quant_mode == _DYNAMIC:
        return groups.results(*integers.quantise_rows(integers.affine(y, scale)))
    offset = groups.spread("quant_offset", quant_offset, width)
    return groups.results(integers.quantise(integers.affine(y, scale, offset, divide=True)), None)
