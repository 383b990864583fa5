"""threshold. Its backward is also ReLU's."""

import torch

from torch_npu._chips.quirks import Quirk
from torch_npu._kernels.geometry import Operand, broadcast_shape
from torch_npu._kernels.plan import FLOATS, Plan, Results
from torch_npu._kernels.tracing import Number, Value, where
from torch_npu._ops.planning import output, plans

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def _threshold(x: Value, threshold: Value, value: Value) -> Value:
    return where(x <= threshold, value, x)


def _threshold_backward(grad: Value, x: Value, threshold: Value) -> Value:
    return where(x <= threshold, 0, grad)


def _holds(dtype: torch.dtype, *numbers: Number) -> bool:
    """ATen has its own rules, and errors, for a number outside the type's range."""
    if dtype in FLOATS:
        return not any(torch.finfo(dtype).max < abs(n) < float("inf") for n in numbers)
    return dtype in _INTEGERS and all(
        torch.iinfo(dtype).min <= n <= torch.iinfo(dtype).max for n in numbers
    )


@plans("threshold", "threshold.out", on_blocks=True)
def _plan(
    plan: Plan, x: Operand, threshold: Number, value: Number, out: Operand | None = None
) -> Results:
    if not _holds(x.dtype, threshold, value) or not (out := output(plan, out, x.sizes, x)):
        return None
    plan.map(_threshold, [x, plan.scalar(threshold, x.dtype), plan.scalar(value, x.dtype)], [out])
    return out


@plans("threshold_", on_blocks=True)
def _plan_in_place(plan: Plan, x: Operand, threshold: Number, value: Number) -> Results:
    return _plan(plan, x, threshold, value, x)


@plans("threshold_backward", "threshold_backward.grad_input", on_blocks=True)
def _plan_backward(
    plan: Plan, grad: Operand, x: Operand, threshold: Number, out: Operand | None = None
) -> Results:
    # For two float types the chip gives the type of x, where ATen would promote.
    mixes = Quirk.THRESHOLD_GRADIENT_KEEPS_DTYPE.holds and {grad.dtype, x.dtype} <= set(FLOATS)
    if not (grad.dtype == x.dtype or mixes) or not _holds(x.dtype, threshold):
        return None
    if not (out := output(plan, out, broadcast_shape(grad.sizes, x.sizes), x, grad)):
        return None
    plan.map(_threshold_backward, [grad, x, plan.scalar(threshold, x.dtype)], [out])
    return out
