"""Quantises new rows and writes them into an int8 cache."""

import torch
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, checks, dtype_codes, operator
from torch_npu._ops.npu import spans
from torch_npu._ops.npu.quant import integers


@operator(
    "npu_quant_scatter_(Tensor(a!) self, Tensor indices, Tensor updates, Tensor quant_scales, "
    "Tensor? quant_zero_points=None, int axis=-2, int quant_axis=-1, str reduce='update', "
    "int? dst_type=None, str? round_mode='rint') -> Tensor(a!)",
    ALL_CHIPS,
    out_of_place=True,
)
def quant_scatter_(
    cache: Tensor,
    indices: Tensor,
    updates: Tensor,
    quant_scales: Tensor,
    quant_zero_points: Tensor | None,
    axis: int,
    quant_axis: int,
    reduce: str,
    dst_type: int | None,
    round_mode: str | None,
) -> Tensor:
    """Quantises new rows and writes them into an int8 cache.

        scatter_update_(self, indices, round(updates / quant_scales + quant_zero_points), axis)

    Args:
        self: int8, with 3 to 8 dimensions.
        indices: a start along `axis` for each batch entry, or a (batch entry, start) row for each
            update.
        updates: float16 or bfloat16, shaped like `self` except in the first dimension and `axis`. A
            row takes a multiple of 32 bytes.
        quant_scales: a value for each column, in float32 or bfloat16.
        quant_zero_points: a value for each column, in int32 or bfloat16.
        axis: any but the first and the last.
        quant_axis: the last one.
        reduce, dst_type, round_mode: only "update", int8 and "rint".

    Returns:
        self.

    Differences: an index out of range is undefined on the chip, and an error here.

    Evidence: op-plugin's torch_npu-npu_quant_scatter_.md, QuantScatterKernelNpuOpApi.cpp and
    test_npu_quant_scatter.py.
    """
    dtype_codes.decode("dst_type", dst_type, [torch.int8])
    dtype_codes.decode("the dtype of self", cache.dtype, [torch.int8])
    checks.require_choice("reduce", reduce, ["update"])
    checks.require_choice("round_mode", round_mode or "rint", ["rint"])
    checks.require_rank("self", cache, *range(3, 9))
    axis = checks.require_dim("axis", axis, cache)
    checks.require(0 < axis < cache.dim() - 1, "axis must not be the first or the last dimension.")
    checks.require_choice("quant_axis", quant_axis, (-1, cache.dim() - 1))
    checks.require_rank("updates", updates, cache.dim())
    width = updates.shape[-1]
    for name, values in (("quant_scales", quant_scales), ("quant_zero_points", quant_zero_points)):
        checks.require(values is None or values.numel() == width, f"{name} needs {width} elements.")
    checks.limit_dtype(checks.HALVES, updates=updates)
    checks.limit_dtype(integers.SCALE_DTYPES, quant_scales=quant_scales)
    checks.limit_dtype((torch.bfloat16, torch.int32), quant_zero_points=quant_zero_points)
    checks.limit_multiple("the size of a row of updates in bytes", width * updates.itemsize, 32)
    offset = None if quant_zero_points is None else quant_zero_points.flatten()
    y = integers.quantise(integers.affine(updates, quant_scales.flatten(), offset, divide=True))
    return spans.write(cache, indices, y, axis)
