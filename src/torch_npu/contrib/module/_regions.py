"""Layers that pool regions of an image."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.utils import _pair

_ops = torch.ops.npu


class PSROIPool(nn.Module):
    """Position-sensitive pooling of regions, which are given as (batch, 5, count)."""

    def __init__(
        self,
        pooled_height: int = 7,
        pooled_width: int = 7,
        spatial_scale: float = 1 / 16.0,
        group_size: int = 7,
        output_dim: int = 22,
    ) -> None:
        super().__init__()
        if not pooled_height == pooled_width == group_size:
            raise ValueError("pooled_height, pooled_width and group_size must be equal.")
        self.spatial_scale, self.group_size, self.output_dim = spatial_scale, group_size, output_dim

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        options = self.spatial_scale, self.group_size, self.output_dim
        return _ops.npu_ps_roi_pooling(features, rois, *options)


class ROIAlign(nn.Module):
    """Bilinear pooling of regions, each given as (image, x0, y0, x1, y1)."""

    def __init__(
        self, output_size: Any, spatial_scale: float, sampling_ratio: int, aligned: bool = True
    ) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = _pair(output_size), spatial_scale
        self.sampling_ratio, self.aligned = sampling_ratio, aligned

    def forward(self, input_tensor: Tensor, rois: Tensor) -> Tensor:
        if rois.dim() != 2 or rois.shape[1] != 5:
            raise ValueError(f"rois is {tuple(rois.shape)}, but it must be (count, 5).")
        options = self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        return roi_align(input_tensor, rois, *options)


def roi_align(
    x: Tensor, rois: Tensor, output_size: Any, spatial_scale: float, samples: int, aligned: bool
) -> Tensor:
    return _Align.apply(x.float(), rois, (spatial_scale, *_pair(output_size), samples, 3 * aligned))


class _Align(torch.autograd.Function):
    """The operator has no gradient of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rois: Tensor, options: tuple[Any, ...]) -> Tensor:
        ctx.save_for_backward(rois)
        ctx.shape, ctx.options = x.shape, options
        return _ops.npu_roi_align(x, rois, *options)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        scale, height, width, samples, mode = ctx.options
        options = ctx.shape, width, height, scale, samples, mode
        return _ops.npu_roi_alignbk(grad, *ctx.saved_tensors, *options), None, None
