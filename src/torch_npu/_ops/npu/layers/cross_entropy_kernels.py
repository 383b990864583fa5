"""Our own kernels for `npu_cross_entropy_loss`. As in `kernels`, they take only good calls."""

from typing import Any

import torch

from torch_npu._kernels.copy import same
from torch_npu._kernels.elementary import exp
from torch_npu._kernels.geometry import Operand
from torch_npu._kernels.plan import Plan, Results, Sum
from torch_npu._kernels.tracing import Value, except_at, fma, require, row_at, where
from torch_npu._ops.aten.planned.log_softmax import shift_and_log_total
from torch_npu._ops.planning import share_a_float_type

MOST_ROWS = 200_000
_BAD_TARGET = "target must be from 0 to {last}, or equal ignore_index ({ignored})."


def _choose(target: Value, ignored: Value, classes: Value, weight: Value) -> tuple[Value, Value]:
    skipped = target.equals(ignored)
    require(where(skipped, skipped, (target >= 0) & (target < classes)), _BAD_TARGET)
    return where(skipped, -1, target), where(skipped, 0.0, row_at(weight, target))


def _losses(x: Value, index: Value, weight: Value) -> tuple[Value, Value]:
    shift, log_total = shift_and_log_total(x)
    chosen = row_at(x, index) - shift - log_total
    return x - shift - log_total, where(index < 0, 0.0, -(weight * chosen))


def _ratio(total: Value, divisor: Value) -> Value:
    return total / divisor


def _gradient(log_prob: Value, index: Value, weight: Value, dloss: Value, divisor: Value) -> Value:
    share = where(index < 0, 0.0, dloss / divisor * weight)
    chosen = fma(exp(row_at(log_prob, index)), share, -share)
    return except_at(exp(log_prob) * share, index, chosen)


def _labels(
    plan: Plan, name: str, scores: Operand, target: Operand, weight: Operand | None,
    reduction: str, ignore_index: int, *unsupported: object,
) -> tuple[Operand, Operand] | None:  # fmt: skip
    """Columns with each row's class and weight: -1 and 0 for a row that is ignored."""
    if plan.on_gpu or any(unsupported) or not share_a_float_type(scores) or len(scores.sizes) != 2:
        return None
    rows, classes = scores.sizes
    if not (
        (target.sizes, target.dtype) == ((rows,), torch.int64)
        and (not weight or (weight.sizes, weight.dtype) == ((classes,), torch.float32))
        and reduction in ("mean", "sum", "none")
        and rows <= MOST_ROWS
        and ignore_index < classes
    ):
        return None
    index, chosen = (plan.empty((rows, 1), dtype) for dtype in (torch.int64, torch.float32))
    bounds = [plan.scalar(number, torch.int64) for number in (ignore_index, classes)]
    weight = weight or plan.scalar(1, chosen.dtype)
    plan.map_rows(_choose, [target.unsqueeze(1), *bounds, weight], [index, chosen])
    plan.complaints[-1] = f"{name}: {_BAD_TARGET.format(last=classes - 1, ignored=ignore_index)}"
    return index, chosen


def _divisor(plan: Plan, chosen: Operand, reduction: str) -> Operand:
    if reduction != "mean":
        return plan.scalar(1, torch.float32)
    total = plan.empty((), torch.float32)
    plan.map(same, [chosen], [Sum(total)])
    return total


def forward(
    plan: Plan, x: Operand, target: Operand, weight: Operand | None, reduction: str, *options: Any
) -> Results:
    if not (
        labels := _labels(plan, "npu_cross_entropy_loss", x, target, weight, reduction, *options)
    ):
        return None
    log_prob, loss = plan.empty(x.sizes, x.dtype), plan.empty(target.sizes, torch.float32)
    plan.map_rows(_losses, [x, *labels], [log_prob, loss.unsqueeze(1)])
    if reduction != "none":
        losses, loss = loss, plan.empty((1,), torch.float32)
        plan.map(same, [losses], [Sum(loss)])
    result = plan.empty(loss.sizes, x.dtype)
    plan.map(_ratio, [loss, _divisor(plan, labels[1], reduction)], [result])
    return result, log_prob, plan.empty((0,), x.dtype), plan.empty((0,), x.dtype)


def backward(
    plan: Plan, dloss: Operand, log_prob: Operand, target: Operand, weight: Operand | None,
    grad_zloss: Operand | None, lse: Operand | None, reduction: str, *options: Any,
) -> Results:  # fmt: skip
    shapes = [target.sizes] if reduction == "none" else [(), (1,)]
    if grad_zloss or lse or dloss.sizes not in shapes or dloss.dtype != log_prob.dtype:
        return None
    name = "npu_cross_entropy_loss_backward"
    if not (labels := _labels(plan, name, log_prob, target, weight, reduction, *options)):
        return None
    dx, seeds = plan.empty(log_prob.sizes, log_prob.dtype), dloss.unsqueeze(len(dloss.sizes))
    plan.map_rows(_gradient, [log_prob, *labels, seeds, _divisor(plan, labels[1], reduction)], [dx])
    return dx
