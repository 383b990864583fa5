"""Converts between floating tensors and int8 or packed int4 ones."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._formats import Format, storage
from torch_npu._ops.define import checks, dtype_codes
from torch_npu._ops.define.dtype_codes import INT4
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu import row_groups
from torch_npu._ops.npu.quant import integers
from torch_npu._ops.npu.quant.integers import INT8_OR_INT4, SCALE_DTYPES


def _along(name: str, values: Tensor | None, x: Tensor, axis: int) -> Tensor | None:
    """Shape one value, or one for each position along `axis`, to broadcast against x."""
    if values is None or values.numel() == 1:
        return None if values is None else values.reshape(())
    axis = checks.require_dim("axis", axis, x)
    shape = [size if dim == axis else 1 for dim, size in enumerate(x.shape)]
    checks.require_shape(name, values, (1,), (x.shape[axis],), shape)
    return values.reshape(shape)


@operator(
    "npu_quantize(Tensor self, Tensor scales, Tensor? zero_points, int dtype, int axis=1, "
    "bool div_mode=True) -> Tensor"
)
def quantize(
    x: Tensor, scales: Tensor, zero_points: Tensor | None, dtype: int, axis: int, div_mode: bool
) -> Tensor:
    checks.limit_dtype(checks.FLOATS, self=x)
    checks.limit_rank("self", x, *range(1, 9))
    if div_mode:
        target = dtype_codes.decode("dtype", dtype, (torch.int8, torch.uint8, torch.int32))
        checks.limit_dtype((*SCALE_DTYPES, x.dtype), scales=scales)
        offsets = (torch.int8, torch.uint8, torch.int32, torch.bfloat16)
        checks.limit_dtype(offsets, zero_points=zero_points)
    else:
        target = dtype_codes.decode("dtype", dtype, (*INT8_OR_INT4, torch.int32))
        target = INT4 if target == torch.int32 else target
        like_x = checks.FLOATS if x.dtype == torch.float32 else [x.dtype]
        checks.limit_same_dtype(like_x, scales=scales, zero_points=zero_points)
        checks.require(axis >= -2, f"axis is {axis}, but without div_mode it must be -2 or more.")
        axis = min(axis, -1)
    scale, offset = _along("scales", scales, x, axis), _along("zero_points", zero_points, x, axis)
    return integers.quantise(integers.affine(x, scale, offset, div_mode), target)


@operator(
    "npu_anti_quant(Tensor x, Tensor scale, *, Tensor? offset=None, int? dst_dtype=None, "
    "int? src_dtype=None) -> Tensor"
)
def anti_quant(
    x: Tensor, scale: Tensor, offset: Tensor | None, dst_dtype: int | None, src_dtype: int | None
) -> Tensor:
    checks.require(x.dim() > 0 or x.dtype != torch.int32, "a packed x needs a dimension.")
    dtype_codes.decode("the dtype of x", x.dtype, (torch.int8, torch.int32))
    dtype_codes.decode("src_dtype", src_dtype, [INT4 if x.dtype == torch.int32 else torch.int8])
    target = dtype_codes.decode("dst_dtype", dst_dtype, checks.FLOATS)
    checks.limit_choice("dst_dtype", target, checks.HALVES)
    checks.limit_same_dtype(SCALE_DTYPES, scale=scale, offset=offset)
    checks.limit_rank("x", x, *range(9))
    values = integers.unpack_int4(x)
    checks.require_shape("scale", scale, (1,), values.shape[-1:])
    checks.require_shape("offset", offset, scale.shape)
    return integers.antiquantise(values, scale, offset, 0).reshape(values.shape).to(target)


def _smoothed(
    x: Tensor,
    smooth_scales: Tensor | None,
    group_index: Tensor | None,
    quant_mode: str,
    dst_type_max: float,
) -> Tensor:
    if quant_mode in ("pertensor", "perchannel"):
        checks.absent(f"quant_mode={quant_mode!r}")
    checks.require_choice("quant_mode", quant_mode, ["pertoken"])
    dtype_codes.refuse_overrides(dst_type_max=dst_type_max or None)
    checks.require(x.dim() > 1, f"input has shape {tuple(x.shape)}, but it needs 2 dimensions.")
    checks.limit_same_dtype(checks.HALVES, input=x, smooth_scales=smooth_scales)
    if group_index is None:
        checks.require_shape("smooth_scales", smooth_scales, x.shape[-1:])
        return integers.affine(x, smooth_scales, None, divide=False)
    checks.require(smooth_scales is not None, "group_index needs smooth_scales.")
    assert smooth_scales is not None
    checks.limit_dtype([torch.int32], group_index=group_index)
    checks.limit_range("the length of group_index", group_index.numel(), 1, 1024)
    return _scaled_by_group("smooth_scales", x, smooth_scales, group_index)


def _scaled_by_group(name: str, x: Tensor, scales: Tensor, ends: Tensor) -> Tensor:
    rows = x.flatten(0, -2)
    owners = row_groups.owners("group_index", ends, row_groups.TOTALS, rows.shape[0])
    checks.require_shape(name, scales, (ends.shape[0], x.shape[-1]))
    checks.require(
        not checks.has_values(owners) or (owners < ends.shape[0]).all(),
        f"group_index must end with the number of rows, {rows.shape[0]}.",
    )
    return (wide(rows) * scales[owners]).reshape(x.shape)


_DYNAMIC_ARGUMENTS = (
    "(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None, int? dst_type=None, "
    'str quant_mode="pertoken", float dst_type_max=0.0)'
)
_OTHER_MODES = "quant_mode other than pertoken"


@operator(f"npu_dynamic_quant{_DYNAMIC_ARGUMENTS} -> (Tensor, Tensor)", missing=_OTHER_MODES)
def dynamic_quant(x: Tensor, *, dst_type: int | None, **options: Any) -> tuple[Tensor, Tensor]:
    target = dtype_codes.decode("dst_type", dst_type, INT8_OR_INT4)
    return integers.quantise_rows(_smoothed(x, **options), target)


@operator(
    f"npu_dynamic_quant_asymmetric{_DYNAMIC_ARGUMENTS} -> (Tensor, Tensor, Tensor)",
    missing=_OTHER_MODES,
)
def dynamic_quant_asymmetric(
    x: Tensor, *, dst_type: int | None, **options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    target = dtype_codes.decode("dst_type", dst_type, INT8_OR_INT4)
    low, high = integers.bounds(target)
    values = _smoothed(x, **options)
    checks.require(x.shape[-1] > 0, "the rows to quantise are empty, so they have no scale.")
    least, most = values.aminmax(dim=-1, keepdim=True)
    # A constant row has no spread, and any positive scale represents it.
    scale = ((most - least) / (high - low)).clamp_min(torch.finfo(torch.float32).eps)
    offset = high - most / scale
    y = integers.quantise(values / scale + offset, target)
    return y, scale.squeeze(-1).float(), offset.squeeze(-1).float()


@operator(
    'npu_dynamic_block_quant(Tensor x, *, float min_scale=0.0, str round_mode="rint", '
    "int dst_type=1, int row_block_size=1, int col_block_size=128, float dst_type_max=0.0) "
    "-> (Tensor y, Tensor scale)"
)
def dynamic_block_quant(
    x: Tensor,
    min_scale: float,
    round_mode: str,
    dst_type: int,
    row_block_size: int,
    col_block_size: int,
    dst_type_max: float,
) -> tuple[Tensor, Tensor]:
    dtype_codes.decode("dst_type", dst_type, [torch.int8])
    dtype_codes.refuse_overrides(dst_type_max=dst_type_max or None)
    checks.require_choice("round_mode", round_mode, ["rint"])
    checks.require_choice("row_block_size", row_block_size, [1])
    checks.require_choice("col_block_size", col_block_size, [128])
    checks.require(min_scale >= 0, f"min_scale is {min_scale}, but it must be 0 or more.")
    checks.require_rank("x", x, 2, 3)
    checks.limit_dtype(checks.HALVES, x=x)
    columns = x.shape[-1]
    count = (columns + col_block_size - 1) // col_block_size
    padded = torch.nn.functional.pad(wide(x), (0, count * col_block_size - columns))
    blocks = padded.unflatten(-1, (count, col_block_size))
    scale = integers.row_peaks(blocks) / 127
    if min_scale:
        scale = scale.clamp_max(1 / min_scale)
    y = integers.quantise(blocks / scale.unsqueeze(-1))
    return y.flatten(-2).narrow(-1, 0, columns), scale.float()


@operator(
    "npu_group_quant(Tensor x, Tensor scale, Tensor group_index, *, Tensor? offset=None, "
    "ScalarType? dst_dtype=None) -> Tensor"
)
def group_quant(
    x: Tensor,
    scale: Tensor,
    group_index: Tensor,
    offset: Tensor | None,
    dst_dtype: torch.dtype | None,
) -> Tensor:
    target = dtype_codes.decode("dst_dtype", dst_dtype, INT8_OR_INT4)
    checks.require_rank("x", x, 2)
    checks.require_shape("offset", offset, (1,), ())
    checks.limit_dtype(checks.FLOATS, x=x)
    checks.limit_same_dtype(checks.FLOATS, scale=scale, offset=offset)
    checks.limit_dtype(checks.INDICES, group_index=group_index)
    scaled = _scaled_by_group("scale", x, scale, group_index)
    return integers.quantise(scaled if offset is None else scaled + offset, target)


@operator(
    "npu_kronecker_quant(Tensor x, Tensor kronecker_p1, Tensor kronecker_p2, "
    "float? clip_ratio=None, int? dst_dtype=None, float? dst_type_max=None) "
    "-> (Tensor out, Tensor quant_scale)"
)
def kronecker_quant(
    x: Tensor,
    left: Tensor,
    right: Tensor,
    clip_ratio: float | None,
    dst_dtype: int | None,
    dst_type_max: float | None,
) -> tuple[Tensor, Tensor]:
    dtype_codes.decode("dst_dtype", dst_dtype, (torch.int32, INT4))
    dtype_codes.refuse_overrides(dst_type_max=dst_type_max or None)
    ratio = 1.0 if clip_ratio is None else clip_ratio
    checks.require(0 < ratio <= 1, f"clip_ratio is {ratio}, but it must be above 0 and at most 1.")
    checks.require_rank("x", x, 3)
    checks.require_shape("kronecker_p1", left, (x.shape[1], x.shape[1]))
    checks.require_shape("kronecker_p2", right, (x.shape[2], x.shape[2]))
    checks.limit_same_dtype(checks.HALVES, x=x, kronecker_p1=left, kronecker_p2=right)
    for dim, most in enumerate((262144, 256, 256)):
        checks.limit_range(f"size {dim} of x", x.shape[dim], 1, most)
    values = wide(left) @ (wide(x) @ wide(right))
    scale = integers.row_peaks(values.flatten(1)) * (ratio / 7)
    return integers.quantise(values / scale[:, None, None], INT4), scale.float()


@operator(
    "npu_rotate_quant(Tensor x, Tensor rotation, *, Tensor? alpha=None, int? dst_dtype=None, "
    'int? axis=-1, str? round_mode="rint", int? scale_alg=0, float? dst_type_max=0.0, '
    "bool? transpose_y=False) -> (Tensor, Tensor)",
    missing="round_mode other than rint",
)
def rotate_quant(
    x: Tensor,
    rotation: Tensor,
    *,
    alpha: Tensor | None,
    dst_dtype: int | None,
    axis: int | None,
    round_mode: str | None,
    **unused: Any,
) -> tuple[Tensor, Tensor]:
    target = dtype_codes.decode("dst_dtype", dst_dtype, INT8_OR_INT4)
    dtype_codes.refuse_overrides(alpha=alpha, **{k: v or None for k, v in unused.items()})
    checks.require_choice("axis", axis, (-1, 1, None))
    if round_mode not in ("rint", None):
        checks.absent(f"round_mode={round_mode!r}")
    checks.require_rank("x", x, 2)
    checks.require_rank("rotation", rotation, 2)
    size, columns = rotation.shape[0], x.shape[1]
    checks.require_shape("rotation", rotation, (size, size))
    checks.require(
        size > 0 and columns % size == 0,
        f"rotation's size, {size}, must divide the last size of x, {columns}.",
    )
    checks.limit_same_dtype(checks.HALVES, x=x, rotation=rotation)
    checks.limit_range("the size of rotation", size, 16, 1024)
    checks.limit_range("the last size of x", columns, 128, 16000)
    checks.limit_multiple("the last size of x", columns, 8)
    rotated = wide(x).unflatten(1, (columns // size, size)) @ wide(rotation)
    return integers.quantise_rows(rotated.flatten(1), target)


@operator(
    "npu_dequant_bias(Tensor x, Tensor weight_scale, Tensor? activation_scale, Tensor? bias, *, "
    "ScalarType? output_dtype=None) -> Tensor"
)
def dequant_bias(
    x: Tensor,
    weight_scale: Tensor,
    activation_scale: Tensor | None,
    bias: Tensor | None,
    output_dtype: torch.dtype | None,
) -> Tensor:
    target = dtype_codes.decode("output_dtype", output_dtype, checks.HALVES)
    checks.require_rank("x", x, 2)
    checks.require_shape("weight_scale", weight_scale, x.shape[1:])
    checks.require_shape("activation_scale", activation_scale, x.shape[:1])
    checks.require_shape("bias", bias, x.shape[1:])
    checks.limit_dtype([torch.int32], x=x)
    checks.limit_dtype(
        [torch.float32 if target == torch.float16 else target], weight_scale=weight_scale
    )
    checks.limit_dtype([torch.float32], activation_scale=activation_scale)
    checks.limit_dtype((*checks.FLOATS, torch.int32), bias=bias)
    return integers.dequantise(x, weight_scale, activation_scale, bias).to(target)


@operator("npu_trans_quant_param(Tensor scale, Tensor? offset=None, int? round_mode=0) -> Tensor")
def trans_quant_param(scale: Tensor, offset: Tensor | None, round_mode: int | None) -> Tensor:
    checks.require_choice("round_mode", round_mode or 0, (0, 1))
    checks.require_rank("scale", scale, 1, 2)
    checks.limit_dtype([torch.float32], scale=scale, offset=offset)
    checks.limit(scale.numel() > 0, "scale must not be empty")
    if offset is not None:
        checks.require_shape("scale, beside an offset,", scale, (None,), (1, None))
        size = None if scale.shape == (1,) else scale.shape[-1]
        checks.require_shape("offset", offset, (1,), (size,), (1, scale.shape[-1]))
        offset = offset.flatten()
    return integers.pack_scale(scale, offset, to_nearest=bool(round_mode))


def _int4pack(weight: Tensor, inner_k_tiles: int) -> Tensor:  # the vendor ignores the second too
    checks.require_rank("weight", weight, 2, 3)
    if weight.dtype == torch.float32:
        checks.absent("a float32 weight, which stands for the Ascend 950's float4,")
    checks.limit_dtype([torch.int32], weight=weight)
    checks.limit(weight.is_contiguous(), "weight must be contiguous")
    checks.limit(weight.numel() > 0, "weight must not be empty")
    return integers.pack_int4(weight)


@operator(
    "npu_convert_weight_to_int4pack(Tensor weight, int inner_k_tiles=0) -> Tensor",
    fake=_int4pack,
    on_npu=True,
)
def convert_weight_to_int4pack(weight: Tensor, inner_k_tiles: int) -> Tensor:
    """Packed NZ weights stay in that format, with blocks of eight words."""
    packed = _int4pack(weight, inner_k_tiles)
    if storage.describe(weight).format != Format.FRACTAL_NZ:
        return packed
    return storage.cast(packed, Format.FRACTAL_NZ, 8)
