"""Deformable convolution, version 2."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.utils import _pair

__all__ = ["ModulatedDeformConv", "ModulatedDeformConv2dFunction"]

_ops = torch.ops.npu


class ModulatedDeformConv2dFunction(torch.autograd.Function):
    """Computes in float32.

    The operator wants all x offsets before all y offsets. The two indices reorder the planes to and
    from that; without them, the offsets come in (y, x) pairs.
    """

    @staticmethod
    def forward(
        ctx: Any, input_tensor: Tensor, offset_ori: Tensor, mask: Tensor, weight: Tensor,
        bias: Tensor | None = None, with_bias: bool = False, stride: Any = 1, padding: Any = 0,
        dilation: Any = 1, groups: int = 1, deformable_groups: int = 1,
        sort_index_for_npu_fp: Tensor | None = None, sort_index_for_npu_bp: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        order, back = sort_index_for_npu_fp, sort_index_for_npu_bp
        if order is None:
            order = torch.arange(offset_ori.shape[1]).view(-1, 2).flip(1).T.flatten()
        if back is None:
            back = order.cpu().argsort()
        x, device = input_tensor.float(), input_tensor.device
        planes = torch.cat([offset_ori.index_select(1, order.to(device)), mask], 1).float()
        rows, columns = _pair(padding)
        ctx.with_bias, ctx.geometry = with_bias and bias is not None, (
            weight.shape[2:], (1, 1, *_pair(stride)), (rows, rows, columns, columns),
            (1, 1, *_pair(dilation)), groups, deformable_groups,
        )  # fmt: skip
        result, samples = _ops.npu_deformable_conv2d(x, weight, planes, bias, *ctx.geometry)
        ctx.save_for_backward(x, samples, weight, planes, back.to(device))
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, *others, back = ctx.saved_tensors
        dx, dweight, dplanes, dbias = _ops.npu_deformable_conv2dbk(
            x, grad_output, *others, *ctx.geometry
        )
        found = dx, dplanes.index_select(1, back), dplanes[:, len(back) :], dweight
        return *found, dbias if ctx.with_bias else None, *[None] * 8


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
        self.in_channels, self.out_channels = in_channels, out_channels
        weight = torch.empty(out_channels, in_channels // groups, *self.kernel_size)
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        if pack:
            planes = 3 * deformable_groups * taps
            self.conv_offset = nn.Conv2d(
                in_channels, planes, kernel_size, stride, padding, dilation
            )
        self.init_param()

    def init_param(self) -> None:
        """Draw the weight afresh, and zero every other parameter."""
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        bound = (self.in_channels * math.prod(self.kernel_size)) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, x: Any) -> Tensor:
        if self.pack:
            predicted = self.conv_offset(x)
            offset, mask = predicted.tensor_split([predicted.shape[1] // 3 * 2], 1)
            mask = mask.sigmoid()
        else:
            x, offset, mask = x
        geometry = self.stride, self.padding, self.dilation, self.groups, self.deformable_groups
        return ModulatedDeformConv2dFunction.apply(
            x, offset, mask, self.weight, self.bias, True, *geometry
        )


DCNv2 = ModulatedDeformConv
