"""Quantisation with scales that are found from the values."""

import torch
from torch import Tensor

from torch_npu._ops.define import A2_A3, ALL_CHIPS, Record, checks, dtype_codes, operator, wide
from torch_npu._ops.define.forms import Refuses
from torch_npu._ops.npu.quant import integers
from torch_npu._ops.npu.quant.quantise import scaled_by_group


class _ByToken(Record):
    input: Tensor
    smooth_scales: Tensor | None
    group_index: Tensor | None
    dst_type: int | None
    quant_mode: str
    dst_type_max: float

    def smoothed(self) -> tuple[Tensor, torch.dtype]:
        """The values to quantise, and the dtype to give them."""
        x, scales, ends = self.input, self.smooth_scales, self.group_index
        target = dtype_codes.decode("dst_type", self.dst_type, integers.INT8_OR_INT4)
        if self.quant_mode in ("pertensor", "perchannel"):
            checks.absent(f"quant_mode={self.quant_mode!r}")
        checks.require_choice("quant_mode", self.quant_mode, ["pertoken"])
        dtype_codes.refuse_overrides(dst_type_max=self.dst_type_max or None)
        checks.require(x.dim() > 1, f"input has shape {tuple(x.shape)}, but it needs 2 dimensions.")
        checks.limit_same_dtype(checks.HALVES, input=x, smooth_scales=scales)
        if ends is None:
            checks.require_shape("smooth_scales", scales, x.shape[-1:])
            return integers.affine(x, scales), target
        if scales is None:
            checks.refuse("group_index needs smooth_scales.")
        checks.limit_dtype([torch.int32], group_index=ends)
        checks.limit_range("the length of group_index", ends.numel(), 1, 1024)
        return scaled_by_group("smooth_scales", x, scales, ends), target


_DYNAMIC_ARGUMENTS = (
    "(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None, int? dst_type=None, "
    'str quant_mode="pertoken", float dst_type_max=0.0)'
)
_OTHER_MODES = "quant_mode other than pertoken"


@operator(
    f"npu_dynamic_quant{_DYNAMIC_ARGUMENTS} -> (Tensor, Tensor)", ALL_CHIPS, missing=_OTHER_MODES
)
def dynamic_quant(call: _ByToken) -> tuple[Tensor, Tensor]:
    """Symmetric quantisation, with a scale for each row.

        x = input * smooth_scales
        scale = max(abs(x), -1) / 127    or / 7 for int4
        y = round(x / scale)

    Args:
        input: float16 or bfloat16, with 2 dimensions or more.
        smooth_scales: in that dtype, a value for each column, or a row of them for each group.
        group_index: int32 running totals of the rows in up to 1024 groups. The last covers all
            rows.
        dst_type: int8, or `torch.quint4x2` for int4, which is packed eight to an int32.
        quant_mode: "pertoken".
        dst_type_max: 0; other values are for the Ascend 950.

    Returns:
        y, and scale in float32 without the last dimension. Ties go to even, and NaN gives 0.

    Evidence: op-plugin's torch_npu-npu_dynamic_quant.md. It omits the 310P, but vllm-ascend's
    _310p/quantization/methods/w8a8_dynamic.py calls the operator there.
    """
    return integers.quantise_rows(*call.smoothed())


@operator(
    f"npu_dynamic_quant_asymmetric{_DYNAMIC_ARGUMENTS} -> (Tensor, Tensor, Tensor)",
    A2_A3,
    missing=_OTHER_MODES,
)
def dynamic_quant_asymmetric(call: _ByToken) -> tuple[Tensor, Tensor, Tensor]:
    """Quantisation that spreads each row over the whole range of the integers, `low` to `high`.

        x = input * smooth_scales
        scale = (max(x, -1) - min(x, -1)) / (high - low)
        offset = high - max(x, -1) / scale
        y = round(x / scale + offset)

    Args:
        input, smooth_scales, group_index, dst_type, quant_mode, dst_type_max: as for
            `npu_dynamic_quant`.

    Returns:
        y, then scale and offset in float32 without the last dimension.

    Differences: the scale of a constant row is a guess: float32's epsilon.

    Evidence: op-plugin's torch_npu-npu_dynamic_quant_asymmetric.md.
    """
    values, target = call.smoothed()
    low, high = integers.bounds(target)
    checks.require(values.shape[-1] > 0, "the rows to quantise are empty, so they have no scale.")
    least, most = values.aminmax(dim=-1, keepdim=True)
    # A constant row has no spread, and any positive scale represents it.
    scale = ((most - least) / (high - low)).clamp_min(torch.finfo(torch.float32).eps)
    offset = high - most / scale
    y = integers.quantise(values / scale + offset, target)
    return y, scale.squeeze(-1).float(), offset.squeeze(-1).float()


@operator(
    'npu_dynamic_block_quant(Tensor x, *, float min_scale=0.0, str round_mode="rint", '
    "int dst_type=1, int row_block_size=1, int col_block_size=128, float dst_type_max=0.0) "
    "-> (Tensor y, Tensor scale)",
    A2_A3,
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
    """Symmetric int8 quantisation, with a scale for each 128 elements of a row.

        scale = min(max(abs(block)) / 127, 1 / min_scale)
        y = round(block / scale)

    Args:
        x: float16 or bfloat16, with 2 or 3 dimensions. A row's last block may be short.
        min_scale: 0 leaves the scale unbounded.
        round_mode: "rint", which takes ties to even.
        dst_type: int8.
        row_block_size, col_block_size: 1 and 128.
        dst_type_max: 0; other values are for the Ascend 950.

    Returns:
        y, and scale in float32 with the blocks as its last dimension.

    Evidence: op-plugin's torch_npu-npu_dynamic_block_quant.md and test_npu_dynamic_block_quant.py.
    The page's formula inverts the scale; its example and the test agree with the one here.
    """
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
    "npu_kronecker_quant(Tensor x, Tensor kronecker_p1, Tensor kronecker_p2, "
    "float? clip_ratio=None, int? dst_dtype=None, float? dst_type_max=None) "
    "-> (Tensor out, Tensor quant_scale)",
    A2_A3,
)
def kronecker_quant(
    x: Tensor,
    left: Tensor,
    right: Tensor,
    clip_ratio: float | None,
    dst_dtype: int | None,
    dst_type_max: float | None,
) -> tuple[Tensor, Tensor]:
    """Transforms each matrix from both sides and quantises it to int4, as FlatQuant does.

        z = kronecker_p1 @ x @ kronecker_p2
        quant_scale = clip_ratio * max(abs(z), (1, 2)) / 7
        out = round(z / quant_scale)

    Args:
        x: (batch, m, n), in float16 or bfloat16. m and n are at most 256, and 8 divides n.
        kronecker_p1, kronecker_p2: (m, m) and (n, n), in the same dtype.
        clip_ratio: above 0 and at most 1, which is the default.
        dst_dtype: int32 or `torch.quint4x2`; both mean packed int4.
        dst_type_max: None or 0; other values are for the Ascend 950.

    Returns:
        out, of shape (batch, m, n / 8) in int32, and a float32 quant_scale for each matrix.

    Differences: the way that `clip_ratio` enters is a guess from its name. The reference in the
    vendor's skipped test divides the scale by it.

    Evidence: op-plugin's KroneckerQuantKernelNpuOpApi.cpp, _op_plugin_docs.py and
    test_npu_kronecker_quant.py. The bound of 256 is from vllm-ascend's w4a4_mxfp4_flatquant.py.
    """
    dtype_codes.decode("dst_dtype", dst_dtype, (torch.int32, dtype_codes.INT4))
    dtype_codes.refuse_overrides(dst_type_max=dst_type_max or None)
    ratio = 1.0 if clip_ratio is None else clip_ratio
    checks.require(0 < ratio <= 1, f"clip_ratio is {ratio}, but it must be above 0 and at most 1.")
    checks.require_rank("x", x, 3)
    checks.require_shape("kronecker_p1", left, (x.shape[1], x.shape[1]))
    checks.require_shape("kronecker_p2", right, (x.shape[2], x.shape[2]))
    checks.limit_same_dtype(checks.HALVES, x=x, kronecker_p1=left, kronecker_p2=right)
    for dim in 1, 2:
        checks.limit_range(f"size {dim} of x", x.shape[dim], 1, 256)
    values = wide(left) @ (wide(x) @ wide(right))
    scale = integers.row_peaks(values.flatten(1)) * (ratio / 7)
    return integers.quantise(values / scale[:, None, None], dtype_codes.INT4), scale.float()


@operator(
    "npu_rotate_quant(Tensor x, Tensor rotation, *, Tensor? alpha=None, int? dst_dtype=None, "
    'int? axis=-1, str? round_mode="rint", int? scale_alg=0, float? dst_type_max=0.0, '
    "bool? transpose_y=False) -> (Tensor, Tensor)",
    A2_A3,
    form=Refuses(overrides="alpha", absent="scale_alg dst_type_max transpose_y"),
    missing="round_mode other than rint",
)
def rotate_quant(
    x: Tensor, rotation: Tensor, dst_dtype: int | None, axis: int | None, round_mode: str | None
) -> tuple[Tensor, Tensor]:
    """Rotates each block of a row, then quantises the row as `npu_dynamic_quant` does.

        y, scale = npu_dynamic_quant(x @ block_diag(rotation, ..., rotation))

    Args:
        x: (rows, n), in float16 or bfloat16. n is a multiple of 8, from 128 to 16000.
        rotation: (k, k) in the same dtype. k divides n, and is from 16 to 1024.
        dst_dtype: int8, or `torch.quint4x2` for int4, which is packed eight to an int32.
        axis: the last one.
        round_mode: "rint", which takes ties to even.

    Returns:
        y, and a float32 scale for each row.

    Evidence: op-plugin's torch_npu-npu_rotate_quant.md.
    """
    target = dtype_codes.decode("dst_dtype", dst_dtype, integers.INT8_OR_INT4)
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
