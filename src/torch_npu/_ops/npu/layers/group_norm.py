"""Group normalisation followed by SiLU or Swish."""

import math

import torch
from torch import Tensor

from torch_npu._ops.define import A2_A3, ALL_CHIPS, checks, operator, wide
from torch_npu._ops.define.gradients import Call, Gradient, named


def _grouped(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """A wide x as (batch, group, channel in the group, position)."""
    checks.require(x.dim() >= 2, f"input has shape {tuple(x.shape)}, but it needs (N, C, ...).")
    checks.limit_rank("input", x, *range(2, 9))
    channels = x.shape[1]
    checks.require_divides("the number of groups", groups, channels, "the {} channels")
    checks.require_shapes([channels], weight=weight, bias=bias)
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
    " -> (Tensor, Tensor, Tensor)",
    ALL_CHIPS,
)
def group_norm_silu(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float
) -> tuple[Tensor, ...]:
    """Group normalisation followed by SiLU. It has no gradient.

        z = (input - mean) * rstd * weight + bias
        y = z * sigmoid(z)

    Args:
        input: (N, C, ...), float16, bfloat16 or float32, not empty, with at most 8 dimensions.
        weight, bias: (C,) or None. They share the dtype of `input`, or float32.
        group: the number of groups, which divides C.
        eps: is added to each group's variance.

    Returns:
        y, and mean and rstd of shape (N, group), all in the dtype of `input`.

    Evidence: op-plugin's torch_npu-npu_group_norm_silu.md.
    """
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
    A2_A3,
    gradient=Gradient(_gradient, saved_results=[1, 2]),
)
def group_norm_swish(
    x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float | None, scale: float | None
) -> tuple[Tensor, ...]:
    """Group normalisation followed by Swish.

        z = (input - mean) * rstd * weight + bias
        y = z * sigmoid(swish_scale * z)

    Args:
        input: (N, C, ...), float16, bfloat16 or float32, with at most 8 dimensions.
        num_groups: divides C. The backward pass takes at most 4,000 channels in a group.
        weight, bias: (C,), in the dtype of `input`.
        eps: is added to each group's variance. None means 1e-5.
        swish_scale: None means 1.

    Returns:
        y, and mean and rstd of shape (N, num_groups), all in the dtype of `input`.

    Evidence: op-plugin's torch_npu-npu_group_norm_swish.md.
    """
    checks.limit_same_dtype(checks.FLOATS, input=x, weight=weight, bias=bias)
    eps, scale = 1e-5 if eps is None else eps, 1.0 if scale is None else scale
    return _forward(x, groups, weight, bias, eps, scale)


@operator(
    "npu_group_norm_swish_grad(Tensor grad, Tensor input, int num_groups, Tensor weight, "
    "Tensor bias, Tensor mean, Tensor rstd, bool[3] grad_input_mask, float? swish_scale=1.0)"
    " -> (Tensor, Tensor, Tensor)",
    A2_A3,
    no_effect="grad_input_mask",
)
def group_norm_swish_grad(
    grad: Tensor, x: Tensor, groups: int, weight: Tensor, bias: Tensor, mean: Tensor, rstd: Tensor,
    scale: float | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The gradients of `npu_group_norm_swish`.

        dz = silu_backward(grad, swish_scale * z)
        dx, dweight, dbias = group_norm_backward(dz, input, mean, rstd, weight)

    Args:
        grad: the gradient of y, like `input`.
        input, num_groups, weight, bias, swish_scale: the forward call's, with at most 4,000
            channels in a group.
        mean, rstd: its results.

    Returns:
        dx, dweight and dbias.

    Differences: all three are filled. The chip leaves dweight and dbias unwritten where
    `grad_input_mask` is False.

    Evidence: op-plugin's op_plugin_functions.yaml and torch_npu-npu_group_norm_swish.md.
    """
    grouped = _grouped(x, groups, weight, bias)
    checks.require_shape("grad", grad, x.shape)
    checks.require_shapes(grouped.shape[:2], mean=mean, rstd=rstd)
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
