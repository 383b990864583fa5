"""The search for a quantisation scale by input feature map reconstruction (IFMR)."""

import math

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator


@operator(
    "npu_ifmr(Tensor data, Tensor data_min, Tensor data_max, Tensor cumsum, float min_percentile, "
    "float max_percentile, float search_start, float search_end, float search_step, "
    "bool with_offset) -> (Tensor, Tensor)"
)
def ifmr(
    data: Tensor, least: Tensor, greatest: Tensor, cumsum: Tensor, low_share: float,
    high_share: float, start: float, end: float, step: float, with_offset: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Stretch the histogram's percentile range by each factor; keep the best int8 round trip."""
    checks.require_shape("data_min", least, (1,))
    checks.require_shape("data_max", greatest, (1,))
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
