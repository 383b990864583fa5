"""The arithmetic of quantisation: rounding, 4-bit packing, packed scales and exact products."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from torch_npu._kernels import routines, weights
from torch_npu._kernels.calls import Call
from torch_npu._kernels.processor import processor
from torch_npu._ops.define import checks, wide, wide_dtype
from torch_npu._ops.define.dtype_codes import INT4

SCALE_DTYPES = (torch.float32, torch.bfloat16)
PACKED_SCALES = (torch.int64, torch.uint64)
INT8_OR_INT4 = (torch.int8, INT4)

# A sum of this many products of int8 values stays within float32's 24 bits.
_EXACT_TERMS = 1024
_SMALLEST_FUSED = 1 << 15  # elements, for each thread

# A packed scale is a float32's leading 19 bits, a 9-bit offset at bit 37, and a flag at bit 46.
_DROPPED_BITS = 13
_OFFSET_SHIFT = 37
_SIGNED_FLAG = 1 << 46


def bounds(dtype: torch.dtype) -> tuple[int, int]:
    return (-8, 7) if dtype == INT4 else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def quantise(
    values: Tensor, dtype: torch.dtype = torch.int8, container: torch.dtype = torch.int32
) -> Tensor:
    """Round to even and saturate; NaN gives 0. Four-bit results are packed into `container`."""
    low, high = bounds(dtype)
    rounded = values.nan_to_num(0.0).round().clamp(low, high)
    if dtype == INT4:
        return pack_int4(rounded, container)
    if dtype == torch.int32:  # float32 rounds its upper bound up
        rounded = rounded.long().clamp(low, high)
    return rounded.to(dtype)


def quantise_rows(values: Tensor, dtype: torch.dtype = torch.int8) -> tuple[Tensor, Tensor]:
    """Scale each row to the dtype's range. Returns the integers and the scales that undo it."""
    scale = row_peaks(values) / bounds(dtype)[1]
    return quantise(values / scale.unsqueeze(-1), dtype), scale.float()


def row_peaks(values: Tensor) -> Tensor:
    checks.require(values.shape[-1] > 0, "the rows to quantise are empty, so they have no scale.")
    return values.abs().amax(-1)


def affine(
    values: Tensor, scale: Tensor | None, offset: Tensor | None = None, divide: bool = False
) -> Tensor:
    """`values * scale + offset`, or `values / scale + offset`."""
    values = wide(values)
    if scale is not None:
        values = values / scale if divide else values * scale
    return values if offset is None else values + offset


def pack_int4(values: Tensor, container: torch.dtype = torch.int32) -> Tensor:
    """Pack along the last dimension, with the first value in the lowest bits."""
    count, size = 2 * container.itemsize, values.shape[-1]
    checks.require(
        size % count == 0, f"int4 needs a last dimension that is a multiple of {count}, not {size}."
    )
    shifts = torch.arange(0, 4 * count, 4, dtype=container, device=values.device)
    nibbles = values.to(container).unflatten(-1, (size // count, count)) & 15
    return (nibbles << shifts).sum(-1, dtype=container)


def unpack_int4(packed: Tensor) -> Tensor:
    """int32 values as eight int4 values each, in int8. Other tensors are returned as they are."""
    if packed.dtype != torch.int32:
        return packed
    shifts = torch.arange(28, -4, -4, dtype=torch.int32, device=packed.device)
    return ((packed.unsqueeze(-1) << shifts) >> 28).to(torch.int8).flatten(-2)


def unpacked_size(packed: Tensor) -> int:
    """The last size of `unpack_int4(packed)`."""
    return packed.shape[-1] * (8 if packed.dtype == torch.int32 else 1)


def is_transposed(matrix: Tensor) -> bool:
    return matrix.stride(-2) == 1 and matrix.stride(-1) == matrix.shape[-2]


def weight_columns(name: str, weight: Tensor, k: int) -> int:
    """Check that a weight, which may be packed, stands for a (k, n) matrix, and return n.

    The packed dimension is the one that is contiguous in memory: n, or k in a transposed view.
    """
    rows = weight.shape[-2]
    if weight.dtype == torch.int32 and is_transposed(weight) and rows * 8 == k:
        return weight.shape[-1]
    if weight.dtype == torch.int32 and is_transposed(weight) and min(weight.shape[-2:]) > 1:
        rows *= 8
    checks.require(
        rows == k,
        f"{name} has shape {tuple(weight.shape)}, which holds {rows} rows, but the input has {k} "
        "columns.",
    )
    return unpacked_size(weight)


def unpack_weight(weight: Tensor, k: int) -> Tensor:
    """The (k, n) matrix of a weight that `weight_columns` has accepted."""
    weight = weights.unpack(weight)
    return unpack_int4(weight) if weight.shape[-2] == k else unpack_int4(weight.mT).mT


def pack_scale(scale: Tensor, offset: Tensor | None, to_nearest: bool) -> Tensor:
    bits = scale.float().contiguous().view(torch.int32).long() & 0xFFFFFFFF
    if to_nearest:  # ties go to even
        bits = bits + (1 << _DROPPED_BITS - 1) - 1 + (bits >> _DROPPED_BITS & 1)
    packed = (bits >> _DROPPED_BITS << _DROPPED_BITS) & 0xFFFFFFFF | _SIGNED_FLAG
    if offset is None:
        return packed
    return packed | (_nine_bits(offset).long() & 0x1FF) << _OFFSET_SHIFT


def scale_values(scale: Tensor) -> Tensor:
    """A scale in float32, whether or not it is packed."""
    if scale.dtype not in PACKED_SCALES:
        return wide(scale)
    return scale.view(torch.int64).to(torch.int32).view(torch.float32)


def requantise(scaled: Tensor, scale: Tensor, offset: Tensor | None = None) -> Tensor:
    """Finish an int8 result: add `offset`, or else the one in a packed `scale`, as an integer."""
    if offset is None and scale.dtype in PACKED_SCALES:
        offset = ((scale.view(torch.int64) >> _OFFSET_SHIFT & 0x1FF) ^ 0x100) - 0x100
    return quantise(scaled if offset is None else scaled.round() + _nine_bits(offset))


def _nine_bits(offset: Tensor) -> Tensor:
    return wide(offset).round().clamp(-256, 255)


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight` for values of int8's size, exactly, in int32.

    Without VNNI, PyTorch's integer product is far slower than its float32 one.
    """
    if not checks.has_values(x):
        return (x.float() @ weights.unpack(weight).float()).int()
    if (sums := weights.multiply_exactly(x, weight)) is not None:
        return sums
    if _suits_int8_product(x, weights.unpack(weight)):
        return torch._int_mm(x.contiguous(), weight)
    pieces = zip(x.split(_EXACT_TERMS, -1), weight.split(_EXACT_TERMS, -2), strict=True)
    parts = (float_product(a.float(), b, None).int() for a, b in pieces)
    return functools.reduce(Tensor.add_, parts)


def _suits_int8_product(x: Tensor, weight: Tensor) -> bool:
    return (
        x.is_cpu
        and processor().has_int8
        and bool(torch.backends.mkldnn.enabled)
        and x.dtype == weight.dtype == torch.int8
        and x.dim() == weight.dim() == 2
        and min(*x.shape, *weight.shape) > 1  # oneDNN misreads the strides of a single line
        and (weight.is_contiguous() or weight.T.is_contiguous())
    )


def float_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Unrounded `x @ weight + bias`."""
    if (found := weights.multiply(x, weight)) is None:
        found = wide(x) @ weights.unpack(weight).to(wide_dtype(x))
    return affine(found, None, bias)


def antiquantised_product(
    x: Tensor, packed: Tensor, scale: Tensor, offset: Tensor | None, group: int, bias: Tensor | None
) -> Tensor:
    """`float_product` with `antiquantise(unpack_weight(packed), ...)`."""
    k, scales = x.shape[-1], scale_values(scale)
    if 0 < group < k:
        sums = weights.multiply_scaled(x, packed, scales, group)
    elif (sums := weights.multiply(x, packed)) is not None:  # a column's scale can follow the sum
        sums *= scales
    if sums is None:
        return float_product(x, antiquantise(unpack_weight(packed, k), scale, offset, group), bias)
    if offset is not None:
        totals = (
            functional.pad(wide(x), (0, -k % (group or k))).unflatten(1, (-1, group or k)).sum(2)
        )
        sums += totals @ torch.atleast_2d(offset * scales)
    return affine(sums, None, bias)


def dequantise(
    sums: Tensor, scale: Tensor | None, token_scale: Tensor | None, bias: Tensor | None
) -> Tensor:
    """Scale integer sums by column and by row. An integer bias comes first, a floating one last."""
    if bias is not None and not bias.is_floating_point():
        sums, bias = sums + bias, None
    values = wide(sums) if scale is None else sums * scale_values(scale)
    if token_scale is not None:
        values = values * token_scale.unsqueeze(-1)
    return values if bias is None else values + bias


def dequantise_to(
    dtype: torch.dtype, sums: Tensor, scale: Tensor, token_scale: Tensor | None, bias: Tensor | None
) -> Tensor:
    """`dequantise`, rounded to a half-precision dtype."""
    if bias is not None and not bias.is_floating_point():
        sums, bias = sums + bias, None
    is_plain = sums.is_cpu and checks.has_values(sums) and sums.dim() == 2 and bias is None
    scales = [scale_values(scale), *([] if token_scale is None else [token_scale])]
    if is_plain and sums.dtype == torch.int32 and sums.numel() >= _SMALLEST_FUSED and all(
        (given.dtype, given.shape) == (torch.float32, (size,))
        for given, size in zip(scales, sums.shape[::-1], strict=False)
    ):  # fmt: skip
        out, (rows, columns) = torch.empty_like(sums, dtype=dtype), sums.shape
        given = sums.contiguous(), scales[0].contiguous(), scales[-1].contiguous()
        routine = routines.Routine("column_scaling", (dtype, token_scale is not None))
        threads = min(sums.numel() // _SMALLEST_FUSED, rows)
        words = routines.ColumnScaling(*given, out, columns)
        if out.is_contiguous() and Call(routine, words, rows, threads).run():
            return out
    return dequantise(sums, scale, token_scale, bias).to(dtype)


def scaled_product(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """`x @ (weight * scale)`, where each row of the scale serves an equal share of k."""
    scales = torch.atleast_2d(scale_values(scale))
    k, groups = x.shape[-1], scales.shape[0]
    checks.require(
        groups > 0 and k % groups == 0, f"the scale's {groups} groups must divide k, which is {k}."
    )
    x, weight = x.unflatten(-1, (groups, k // groups)), weight.unflatten(-2, (groups, k // groups))
    total = product(x[:, 0], weight[0]) * scales[0]
    for group in range(1, groups):
        total += product(x[:, group], weight[group]) * scales[group]
    return total


def mixed_product(
    x: Tensor, weight: Tensor, scale: Tensor, assist: Tensor | None, offset: Tensor | None = None
) -> Tensor:
    """The product of int8 inputs and int4 weights, as the chip takes it.

    It splits each input into two signed nibbles, which together stand for `x - 8`. The caller's
    `assist`, which should be `8 * (weight * scale).sum(0)`, makes up the difference.
    """
    total = scaled_product(x.to(torch.int16) - 8, weight, scale)
    if assist is not None:
        total = total + assist
    return total if offset is None else total + x.sum(-1, keepdim=True) * offset


def antiquantise(weight: Tensor, scale: Tensor, offset: Tensor | None, group_size: int) -> Tensor:
    """`(weight + offset) * scale`. With a `group_size`, a row of each serves that many rows."""

    def spread(values: Tensor) -> Tensor:
        return values.repeat_interleave(group_size, 0)[: weight.shape[0]] if group_size else values

    shifted = wide(weight) if offset is None else wide(weight) + spread(offset)
    return shifted * spread(scale_values(scale))
