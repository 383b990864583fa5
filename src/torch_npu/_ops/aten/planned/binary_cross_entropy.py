"""Binary cross-entropy, with its weight and its reduction in the same pass."""

import math

from torch_npu._kernels.elementary import log, log_one_minus
from torch_npu._kernels.geometry import Operand, broadcast_shape
from torch_npu._kernels.plan import FLOATS, Plan, Results, Sum
from torch_npu._kernels.tracing import Value, fma, require
from torch_npu._ops.planning import output, plans, share_a_float_type

_NONE, _MEAN, _SUM = range(3)
_LEAST_LOG, _LEAST_VARIANCE = -100.0, 1e-12  # ATen's bounds


def _loss(p: Value, target: Value, weight: Value | None = None) -> Value:
    require((p >= 0.0) & (p <= 1.0), "all elements of input should be between 0 and 1")
    require((target >= 0.0) & (target <= 1.0), "all elements of target should be between 0 and 1")
    missed = target * log(p).at_least(_LEAST_LOG)
    loss = fma(target - 1.0, log_one_minus(p).at_least(_LEAST_LOG), -missed)
    return loss if weight is None else loss * weight


def _gradient(
    grad: Value, scale: Value, p: Value, target: Value, weight: Value | None = None
) -> Value:
    slope = grad * scale * (p - target) / ((1.0 - p) * p).at_least(_LEAST_VARIANCE)
    return slope if weight is None else slope * weight


def _inputs(
    p: Operand, target: Operand, weight: Operand | None, reduction: int
) -> list[Operand] | None:
    if not share_a_float_type(p, target) or p.sizes != target.sizes or reduction not in range(3):
        return None
    if weight is None:
        return [p, target]
    fits = weight.dtype in FLOATS and broadcast_shape(p.sizes, weight.sizes) == p.sizes
    return [p, target, weight] if fits else None


def _scale(p: Operand, reduction: int) -> float:
    return 1 / math.prod(p.sizes) if reduction == _MEAN else 1.0


@plans("binary_cross_entropy", "binary_cross_entropy.out", on_blocks=True)
def _plan(
    plan: Plan,
    p: Operand,
    target: Operand,
    weight: Operand | None,
    reduction: int,
    out: Operand | None = None,
) -> Results:
    inputs = _inputs(p, target, weight, reduction)
    if not inputs or not (out := output(plan, out, p.sizes if reduction == _NONE else (), p)):
        return None
    plan.map(_loss, inputs, [out if reduction == _NONE else Sum(out, _scale(p, reduction))])
    return out


@plans("binary_cross_entropy_backward", "binary_cross_entropy_backward.grad_input", on_blocks=True)
def _plan_backward(
    plan: Plan,
    grad: Operand,
    p: Operand,
    target: Operand,
    weight: Operand | None,
    reduction: int,
    out: Operand | None = None,
) -> Results:
    inputs = _inputs(p, target, weight, reduction)
    if not inputs or grad.dtype != p.dtype or broadcast_shape(grad.sizes, p.sizes) != p.sizes:
        return None
    if not (out := output(plan, out, p.sizes, p)):
        return None
    plan.map(_gradient, [grad, plan.scalar(_scale(p, reduction), p.dtype), *inputs], [out])
    return out
