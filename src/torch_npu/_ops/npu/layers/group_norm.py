"""Group normalisation followed by SiLU or Swish."""

import math

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.gradients import Call, Gradient, named
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator


def _grouped(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """A wide x as (batch, group, channel in the group, position)."""
    checks.require(x.dim() >= 2, f"input has shape {tuple(x.shape)}, but it needs (N, C, ...).")
    checks.limit_rank("input", x, *range(2, 9))
    channels = x.shape[1]
    checks.require(
        groups > 0 and channels % groups == 0,
        f"the number of groups is {groups}, but it must divide the {channels} channels.",
    )
    checks.require_shape("weight", weight, [channels])
    checks.require_shape("bias", bias, [channels])
    checks.limit_dtype(checks.FLOATS, input=x)
    return wide(x).reshape(x.shape[0], groups, channels // groups, math.prod(x.shape[2:]))


def _affine(unit: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    channels = (*unit.shape[1:3], 1)
    scaled = unit if weight is None else unit * weight.reshape(channels)
    return scaled if bias is None else scaled + bias.reshape(channels)


def _forward(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, scale: float
) -> tuple[Tensor, ...]:
    grouped = _grouped(x, groups, weight, bias)
    variance, mean = torch.var_mean(grouped, (2, 3), correction=0, keepdim=True)
    rstd = (variance + eps).rsqrt()
    y = _affine((grouped - mean) * rstd, weight, bias)
    y = (y * (y * scale).sigmoid()).reshape(x.shape)
    return y.to(x.dtype), mean.flatten(1).to(x.dtype), rstd.flatten(1).to(x.dtype)


@operator(
    "npu_group_norm_silu(Tensor input, Tensor? weight, Tensor? bias, int group, float eps=0.00001)"
    " -> (Tensor, Tensor, Tensor)"
)
def group_norm_silu(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float
) -> tuple[Tensor, ...]:
    if weight is not None or bias is not None:
        checks.limit_same_dtype((x.dtype, torch.float32), weight=weight, bias=bias)
    checks.limit(x.numel() > 0, "input must not be empty")
    return _forward(x, groups, weight, bias, eps, 1.0)


def _gradient(call: Call, dy: Tensor) -> dict[str, Tensor]:
    grads = torch.ops.npu.npu_group_norm_swish_grad(
        dy, call.input, call.num_groups, call.weight, call.bias, *call.results[1:], [True] * 3,
        call.swish_scale,
    )  # fmt: skip
    return named("input weight bias", grads)


@operator(
    "npu_group_norm_swish(Tensor input, int num_groups, Tensor weight, Tensor bias, "
    "float? eps=1e-5, float? swish_scale=1.0) -> (Tensor, Tensor, Tensor)",
    gradient=Gradient(_gradient, saved_results=[1, 2]),
)
def group_norm_swish(
    x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float | None, scale: float | None
) -> tuple[Tensor, ...]:
    checks.limit_same_dtype(checks.FLOATS, input=x, weight=weight, bias=bias)
    eps, scale = 1e-5 if eps is None else eps, 1.0 if scale is None else scale
    return _forward(x, groups, weight, bias, eps, scale)


@operator(
    "npu_group_norm_swish_grad(Tensor grad, Tensor input, int num_groups, Tensor weight, "
    "Tensor bias, Tensor mean, Tensor rstd, bool[3] grad_input_mask, float? swish_scale=1.0)"
    " -> (Tensor, Tensor, Tensor)"
)
def group_norm_swish_grad(
    grad: Tensor, x: Tensor, groups: int, weight: Tensor, bias: Tensor, mean: Tensor, rstd: Tensor,
    wanted: list[bool], scale: float | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """All three gradients are computed. The chip leaves those that are not `wanted` unwritten."""
    grouped = _grouped(x, groups, weight, bias)
    checks.require_shape("grad", grad, x.shape)
    checks.require_shape("mean", mean, grouped.shape[:2])
    checks.require_shape("rstd", rstd, grouped.shape[:2])
    checks.limit_same_dtype(checks.FLOATS, input=x, grad=grad, weight=weight, bias=bias)
    checks.limit_range("the number of channels in a group", grouped.shape[2], 1, 4000)
    mean, rstd = mean[..., None, None], rstd[..., None, None]
    unit = (grouped - mean) * rstd
    gate = _affine(unit, weight, bias) * (1.0 if scale is None else scale)
    dy = torch.ops.aten.silu_backward(wide(grad).reshape(unit.shape), gate)
    scaled, dims = _affine(dy, weight, None), (2, 3)
    dx = scaled - scaled.mean(dims, keepdim=True) - unit * (scaled * unit).mean(dims, keepdim=True)
    return (
        (dx * rstd).reshape(x.shape).to(x.dtype),
        (dy * unit).sum((0, 3)).flatten().to(weight.dtype),
        dy.sum((0, 3)).flatten().to(bias.dtype),
    )
