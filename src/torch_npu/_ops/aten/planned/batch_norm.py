"""Batch normalisation in training, whose statistics ATen's CPU kernel does not vectorise."""

import math

import torch

from torch_npu._kernels.copy import same
from torch_npu._kernels.geometry import Operand
from torch_npu._kernels.plan import Plan, Results, Sum
from torch_npu._kernels.tracing import Value, fma
from torch_npu._ops.planning import plans, share_a_float_type

_SMALLEST = 1 << 16  # elements


def _squared_distance(x: Value, mean: Value) -> Value:
    return (x - mean) * (x - mean)


def _inverse_root(variance: Value, epsilon: Value) -> Value:
    return variance.like(1.0) / (variance + epsilon).sqrt()


def _normalise(x: Value, mean: Value, inverse_std: Value, weight: Value, bias: Value) -> Value:
    return fma(x - mean, inverse_std * weight, bias)


def _blend(old: Value, old_share: Value, new: Value, new_share: Value) -> Value:
    return fma(new, new_share, old * old_share)


@plans("native_batch_norm", smallest=_SMALLEST)
def _plan(
    plan: Plan, x: Operand, weight: Operand | None, bias: Operand | None,
    running_mean: Operand | None, running_variance: Operand | None, training: bool,
    momentum: float, epsilon: float,
) -> Results:  # fmt: skip
    if plan.on_gpu or not (training and weight and bias and running_mean and running_variance):
        return None
    parameters = (weight, bias, running_mean, running_variance)
    if not (
        share_a_float_type(x)
        and share_a_float_type(*parameters)
        and weight.dtype in (x.dtype, torch.float32)
        and len(x.sizes) >= 2
        and all(parameter.sizes == x.sizes[1:2] for parameter in parameters)
        and (count := math.prod(x.sizes) // x.sizes[1]) > 1
    ):
        return None

    def spread(channels: Operand) -> Operand:
        return channels.unsqueeze(1, len(x.sizes) - 2)

    def number(value: float) -> Operand:
        return plan.scalar(value, torch.float32)

    mean, variance, inverse_std = (plan.empty(weight.sizes, torch.float32) for _ in range(3))
    y = plan.empty(x.sizes, x.dtype, x)
    plan.map(same, [x], [Sum(spread(mean), 1 / count)])
    plan.map(_squared_distance, [x, spread(mean)], [Sum(spread(variance), 1 / count)])
    plan.map(_inverse_root, [variance, number(epsilon)], [inverse_std])
    plan.map(_normalise, [x, *map(spread, (mean, inverse_std, weight, bias))], [y])
    for running, new, share in (
        (running_mean, mean, momentum),
        (running_variance, variance, momentum * count / (count - 1)),
    ):
        plan.map(_blend, [running, number(1 - momentum), new, number(share)], [running])
    return y, mean, inverse_std


def _moments(grad: Value, x: Value, mean: Value) -> tuple[Value, Value]:
    return grad, grad * (x - mean)


def _coefficients(
    total: Value, moment: Value, inverse_std: Value, weight: Value, share: Value
) -> tuple[Value, ...]:
    """Those of `_input_gradient`, and then the gradients of the weight and the bias."""
    slope = moment * inverse_std * inverse_std * share
    return total * share, slope, inverse_std * weight, moment * inverse_std, total


def _input_gradient(
    grad: Value, x: Value, mean: Value, mean_grad: Value, slope: Value, gain: Value
) -> Value:
    return fma(mean - x, slope, grad - mean_grad) * gain


@plans("native_batch_norm_backward", smallest=_SMALLEST)
def _plan_backward(
    plan: Plan, grad: Operand, x: Operand, weight: Operand | None, running_mean: object,
    running_variance: object, mean: Operand | None, inverse_std: Operand | None, training: bool,
    epsilon: float, wanted: list[bool],
) -> Results:  # fmt: skip
    if plan.on_gpu or not (training and weight and mean and inverse_std and all(wanted)):
        return None
    if not (
        share_a_float_type(x, grad)
        and weight.dtype in (x.dtype, torch.float32)
        and mean.dtype == inverse_std.dtype == torch.float32
        and len(x.sizes) >= 2
        and grad.sizes == x.sizes
        and weight.sizes == mean.sizes == inverse_std.sizes == x.sizes[1:2]
    ):
        return None

    def spread(channels: Operand) -> Operand:
        return channels.unsqueeze(1, len(x.sizes) - 2)

    total, moment, *coefficients = (plan.empty(weight.sizes, torch.float32) for _ in range(5))
    gradients = [plan.empty(weight.sizes, weight.dtype) for _ in range(2)]
    share = plan.scalar(x.sizes[1] / math.prod(x.sizes), torch.float32)
    result = plan.empty(x.sizes, x.dtype, x)
    plan.map(_moments, [grad, x, spread(mean)], [Sum(spread(total)), Sum(spread(moment))])
    plan.map(
        _coefficients, [total, moment, inverse_std, weight, share], [*coefficients, *gradients]
    )
    plan.map(_input_gradient, [grad, x, *map(spread, (mean, *coefficients))], [result])
    return result, *gradients
