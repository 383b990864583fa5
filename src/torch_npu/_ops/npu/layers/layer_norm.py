"""Layer normalisation, alone and of a residual sum."""

import math

import torch
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, checks, operator, wide
from torch_npu._ops.define.gradients import through
from torch_npu._ops.npu.layers.rms_norm import norm_backward, normalised_dims


def _normalise(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> tuple[Tensor, ...]:
    """The result, the mean and the reciprocal standard deviation of a wide x."""
    normalised_dims(x, gamma)
    checks.require_shape("beta", beta, gamma.shape)
    checks.limit_same_dtype(checks.FLOATS, gamma=gamma, beta=beta)
    return torch.native_layer_norm(x, gamma.shape, gamma.to(x.dtype), beta.to(x.dtype), epsilon)


@operator(
    "npu_add_layer_norm(Tensor x1, Tensor x2, Tensor gamma, Tensor beta, float epsilon=1e-05, "
    "bool additional_output=False) -> (Tensor, Tensor, Tensor, Tensor)",
    ALL_CHIPS,
    gradient=through(
        "npu_add_layer_norm_backward", "x1 x2 gamma beta", outputs=[0, 3], mean=1, rstd=2
    ),
    no_effect="additional_output",
)
def add_layer_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor, epsilon: float
) -> tuple[Tensor, ...]:
    """A residual sum and its layer normalisation over the last dimensions.

        total = x1 + x2
        rstd = 1 / sqrt(var(total) + epsilon)
        y = (total - mean(total)) * rstd * gamma + beta

    Args:
        x1, x2: float16, bfloat16 or float32, of one shape with at most 8 dimensions.
        gamma, beta: have their last sizes, and share a dtype.
        epsilon: keeps the root above zero.

    Returns:
        y, mean, rstd and total. mean and rstd are float32, with one last size of 1. y and total
        are float32 if the dtypes of `x1` and `x2` differ.

    Differences: total is always filled. The chip writes it only with `additional_output`.

    Evidence: op-plugin's AddLayerNormKernelNpuOpApi.cpp.
    """
    checks.require_shape("x2", x2, x1.shape)
    checks.limit_dtype(checks.FLOATS, x1=x1, x2=x2)
    dtype, total = torch.promote_types(x1.dtype, x2.dtype), wide(x1) + x2
    y, mean, rstd = _normalise(total, gamma, beta, epsilon)
    rows = (*x1.shape[: x1.dim() - gamma.dim()], 1)
    return y.to(dtype), mean.reshape(rows), rstd.reshape(rows), total.to(dtype)


@operator(
    "npu_add_layer_norm_backward(Tensor? dy_opt, Tensor x1, Tensor x2, Tensor rstd, Tensor mean, "
    "Tensor gamma, Tensor? dsum_opt) -> (Tensor, Tensor, Tensor, Tensor)",
    ALL_CHIPS,
)
def add_layer_norm_backward(
    dy: Tensor | None, x1: Tensor, x2: Tensor, rstd: Tensor, mean: Tensor, gamma: Tensor,
    dsum: Tensor | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The gradients of `npu_add_layer_norm`.

        dx, dgamma, dbeta = layer_norm_backward(dy_opt, x1 + x2, mean, rstd, gamma)
        dx1 = dx2 = dx + dsum_opt

    Args:
        dy_opt, dsum_opt: the gradients of y and of the sum. None stands for zeros.
        x1, x2, gamma: the forward call's.
        rstd, mean: its float32 results.

    Returns:
        dx1, dx2, and dgamma and dbeta in float32.

    Evidence: op-plugin's AddLayerNormBackwardKernelNpuOpApi.cpp.
    """
    checks.require_shapes(x1.shape, x2=x2, dsum_opt=dsum)
    checks.limit_dtype(checks.FLOATS, dy_opt=dy, x1=x1, x2=x2, gamma=gamma, dsum_opt=dsum)
    dy = torch.zeros_like(x1) if dy is None else dy
    dx, dgamma = norm_backward(dy, wide(x1) + x2, gamma, mean, rstd)
    dx = dx if dsum is None else dx + dsum
    return dx.to(x1.dtype), dx.to(x2.dtype), dgamma, wide(dy).sum_to_size(gamma.shape)


def _deep_sum(x: Tensor, gx: Tensor, gamma: Tensor, alpha: float) -> Tensor:
    checks.require_shape("gx", gx, x.shape)
    checks.limit_same_dtype(checks.FLOATS, x=x, gx=gx, gamma=gamma)
    checks.limit_rank("x", x, *range(2, 9))
    return wide(x) * alpha + gx


@operator(
    "npu_deep_norm(Tensor x, Tensor gx, Tensor beta, Tensor gamma, float alpha=0.3, "
    "float epsilon=1e-06) -> (Tensor, Tensor, Tensor)",
    ALL_CHIPS,
    gradient=through("npu_deep_norm_backward", "x gx beta gamma", outputs=[2], mean=0, rstd=1),
)
def deep_norm(
    x: Tensor, gx: Tensor, beta: Tensor, gamma: Tensor, alpha: float, epsilon: float
) -> tuple[Tensor, ...]:
    """DeepNet's layer normalisation of a weighted residual sum.

        total = alpha * x + gx
        rstd = 1 / sqrt(var(total) + epsilon)
        y = (total - mean(total)) * rstd * gamma + beta

    Args:
        x, gx: float16, bfloat16 or float32, of one shape with 2 to 8 dimensions.
        beta, gamma: have their last sizes and their dtype. Note the order.
        alpha: the weight of `x`.
        epsilon: keeps the root above zero.

    Returns:
        mean and rstd, in float32 with the normalised sizes kept as 1, and then y.

    Evidence: op-plugin's DeepNormKernelOpApi.cpp and test_npu_deep_norm.py.
    """
    y, mean, rstd = _normalise(_deep_sum(x, gx, gamma, alpha), gamma, beta, epsilon)
    return mean, rstd, y.to(x.dtype)


@operator(
    "npu_deep_norm_backward(Tensor dy, Tensor x, Tensor gx, Tensor gamma, Tensor mean, "
    "Tensor rstd, float alpha=0.3) -> (Tensor, Tensor, Tensor, Tensor)",
    ALL_CHIPS,
)
def deep_norm_backward(
    dy: Tensor, x: Tensor, gx: Tensor, gamma: Tensor, mean: Tensor, rstd: Tensor, alpha: float
) -> tuple[Tensor, ...]:
    """The gradients of `npu_deep_norm`.

        dgx, dgamma, dbeta = layer_norm_backward(dy, alpha * x + gx, mean, rstd, gamma)
        dx = alpha * dgx

    Args:
        dy: the gradient of y.
        x, gx, gamma, alpha: the forward call's.
        mean, rstd: its float32 results.

    Returns:
        dx, dgx, and dbeta and dgamma in float32.

    Evidence: op-plugin's DeepNormBackwardKernelOpApi.cpp.
    """
    dsum, dgamma = norm_backward(dy, _deep_sum(x, gx, gamma, alpha), gamma, mean, rstd)
    return (dsum * alpha).to(x.dtype), dsum.to(gx.dtype), wide(dy).sum_to_size(gamma.shape), dgamma


@operator(
    "npu_layer_norm_eval(Tensor input, int[] normalized_shape, Tensor? weight=None, "
    "Tensor? bias=None, float eps=1e-05) -> Tensor",
    ALL_CHIPS,
)
def layer_norm_eval(
    x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """Layer normalisation that returns no statistics, and so has no gradient.

        y = (input - mean(input)) / sqrt(var(input) + eps) * weight + bias

    Args:
        input: float16, bfloat16 or float32.
        normalized_shape: the last sizes of `input`, over which it is normalised.
        weight, bias: have that shape, or are flat. None stands for ones and for zeros.
        eps: keeps the root above zero.

    Returns:
        y, like `input`.

    Evidence: op-plugin's torch_npu-npu_layer_norm_eval.md.
    """
    checks.require(
        shape and list(x.shape[-len(shape) :]) == shape,
        f"normalized_shape is {shape}, but it must be the last sizes of the input's shape, "
        f"{tuple(x.shape)}.",
    )
    checks.require_shapes(shape, [math.prod(shape)], weight=weight, bias=bias)
    checks.limit_dtype(checks.FLOATS, input=x, weight=weight, bias=bias)
    widened = wide(x)
    weight, bias = (p if p is None else p.to(widened.dtype).reshape(shape) for p in (weight, bias))
    return torch.layer_norm(widened, shape, weight, bias, eps).to(x.dtype)
