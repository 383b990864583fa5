"""Quantises new rows and writes them into an int8 cache."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks, dtype_codes
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.legacy.gather_scatter import write_spans
from torch_npu._ops.npu.quant import integers
from torch_npu._ops.npu.quant.integers import SCALE_DTYPES

_ARGUMENTS = (
    "Tensor indices, Tensor updates, Tensor quant_scales, Tensor? quant_zero_points=None, "
    "int axis=-2, int quant_axis=-1, str reduce='update', int? dst_type=None, "
    "str? round_mode='rint'"
)


@operator(f"npu_quant_scatter_(Tensor(a!) self, {_ARGUMENTS}) -> Tensor(a!)")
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
    checks.limit_dtype(SCALE_DTYPES, quant_scales=quant_scales)
    checks.limit_dtype((torch.bfloat16, torch.int32), quant_zero_points=quant_zero_points)
    checks.limit_multiple("the size of a row of updates in bytes", width * updates.itemsize, 32)
    offset = None if quant_zero_points is None else quant_zero_points.flatten()
    y = integers.quantise(integers.affine(updates, quant_scales.flatten(), offset, divide=True))
    return write_spans(cache, indices, y, axis)


@operator(f"npu_quant_scatter(Tensor self, {_ARGUMENTS}) -> Tensor")
def quant_scatter(cache: Tensor, *arguments: Any) -> Tensor:
    return quant_scatter_(cache.clone(), *arguments)
