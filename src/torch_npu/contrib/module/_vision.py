"""Layers of detection and classification networks."""

import collections
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.utils import _pair

_ops = torch.ops.npu


class ChannelShuffle(nn.Module):
    """ShuffleNet's shuffle of two branches. With `split_shuffle`, it returns two halves again."""

    def __init__(self, in_channels: int, groups: int = 2, split_shuffle: bool = True) -> None:
        super().__init__()
        if in_channels % groups:
            raise ValueError(f"groups is {groups}, but it must divide {in_channels} channels.")
        self.groups, self.group_len = groups, in_channels // groups
        self.split_shuffle = split_shuffle

    def forward(self, x1: Tensor, x2: Tensor) -> Any:
        grouped = torch.cat([x1, x2], 1).unflatten(1, (self.groups, self.group_len))
        mixed = grouped.transpose(1, 2).flatten(1, 2)
        if not self.split_shuffle:
            return mixed
        return tuple(part.clone() for part in mixed.tensor_split([self.group_len], 1))


class Focus(nn.Module):
    """YOLOv5's stem: moves each 2x2 patch into channels, and convolves."""

    def __init__(
        self, c1: int, c2: int, k: Any = 1, s: Any = 1, p: Any = None, g: int = 1, act: bool = True
    ) -> None:
        super().__init__()
        padding: Any = tuple(side // 2 for side in _pair(k)) if p is None else p
        layers = collections.OrderedDict[str, nn.Module](
            conv=nn.Conv2d(4 * c1, c2, k, s, padding, groups=g, bias=False),
            bn=nn.BatchNorm2d(c2),
            act=nn.LeakyReLU(0.1) if act else nn.Identity(),
        )
        self.conv = nn.Sequential(layers)

    def forward(self, x: Tensor) -> Tensor:
        corners = [x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)]
        return self.conv(torch.cat(corners, 1))


class ModulatedDeformConv(nn.Module):
    """With `pack` it predicts its offsets and mask. Otherwise it takes (x, offset, mask)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        deformable_groups: int = 1,
        bias: bool = True,
        pack: bool = True,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding, self.dilation = map(
            _pair, (kernel_size, stride, padding, dilation)
        )
        self.groups, self.deformable_groups, self.pack = groups, deformable_groups, pack
        taps = math.prod(self.kernel_size)
        bound = 1 / math.sqrt(in_channels * taps)
        weight = torch.empty(out_channels, in_channels // groups, *self.kernel_size)
        self.weight = nn.Parameter(weight.uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None
        if pack:
            planes = 3 * deformable_groups * taps
            self.conv_offset = nn.Conv2d(
                in_channels, planes, kernel_size, stride, padding, dilation
            )
            for parameter in self.conv_offset.parameters():
                nn.init.zeros_(parameter)

    def forward(self, x: Any) -> Tensor:
        if self.pack:
            predicted = self.conv_offset(x)
            offset, mask = predicted.tensor_split([predicted.shape[1] // 3 * 2], 1)
            mask = mask.sigmoid()
        else:
            x, offset, mask = x
        planes = torch.cat([offset[:, 1::2], offset[:, ::2], mask], 1)  # it comes in (y, x) pairs
        rows, columns = self.padding
        return _ops.npu_deformable_conv2d(
            x.float(), self.weight, planes.float(), self.bias, self.kernel_size,
            (1, 1, *self.stride), (rows, rows, columns, columns), (1, 1, *self.dilation),
            self.groups, self.deformable_groups,
        )[0]  # fmt: skip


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
        options = self.spatial_scale, *self.output_size, self.sampling_ratio, 3 * self.aligned
        return _Align.apply(input_tensor.float(), rois, options)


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
