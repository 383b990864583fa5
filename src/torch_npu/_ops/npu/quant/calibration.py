"""The search for a quantisation scale by input feature map reconstruction (IFMR)."""

import math

import torch
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, checks, operator, wide


@operator(
    "npu_ifmr(Tensor data, Tensor data_min, Tensor data_max, Tensor cumsum, float min_percentile, "
    "float max_percentile, float search_start, float search_end, float search_step, "
    "bool with_offset) -> (Tensor, Tensor)",
    ALL_CHIPS,
)
def ifmr(
    data: Tensor, least: Tensor, greatest: Tensor, cumsum: Tensor, low_share: float,
    high_share: float, start: float, end: float, step: float, with_offset: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Searches for the int8 scale that loses least, by input feature map reconstruction.

        low, high = the histogram's values at 1 - min_percentile and at max_percentile
        for factor in arange(search_start, search_end, search_step):
            scale = (high * factor - low) / 255            with_offset
            scale = max(|low|, |high|) * factor / 127      without
        keep the scale whose round trip of data has the least squared error

    Args:
        data: float16 or float32.
        data_min, data_max: its extremes, each of shape (1,).
        cumsum: the running totals of its histogram, in int32.
        min_percentile, max_percentile: the shares of the data to keep above `low` and below `high`.
        search_start, search_end, search_step: the positive factors to try.
        with_offset: whether the range may be asymmetric. It then always includes 0.

    Returns:
        The scale and the offset, each of shape (1,).

    Evidence: op-plugin's IfmrKernelNpu.cpp and test_ifmr.py.
    """
    checks.require_shapes((1,), data_min=least, data_max=greatest)
    checks.require_rank("cumsum", cumsum, 1)
    checks.require(
        0 < start < end and step > 0,
        "search_start and search_step must be positive, and search_end above search_start.",
    )
    checks.limit_same_dtype(checks.OLDER_FLOATS, data=data, data_min=least, data_max=greatest)
    checks.limit_dtype([torch.int32], cumsum=cumsum)
    x, shares = wide(data), cumsum / data.numel()
    low, high = (
        wide(least) + (shares < share).sum() / cumsum.shape[0] * (wide(greatest) - least)
        for share in (1 - low_share, high_share)
    )
    factors = start + step * torch.arange(math.ceil((end - start) / step), device=x.device)
    if with_offset:
        low = low.clamp(max=0)
        scales = (high.clamp(min=0) * factors - low) / 255
    else:
        scales = high.abs().maximum(low.abs()) * factors / 127
    scales = scales.where(scales >= torch.finfo(torch.float32).eps, 1)
    offsets = -128 - (low / scales).round() if with_offset else torch.zeros_like(scales)

    def loss(scale: Tensor, offset: Tensor) -> Tensor:
        levels = ((x / scale).round() + offset).clamp(-128, 127)
        return ((levels - offset) * scale - x).square().sum()

    best = torch.stack(list(map(loss, scales, offsets))).argmin(0, keepdim=True)
    return scales[best].to(least.dtype), offsets[best].to(least.dtype)
