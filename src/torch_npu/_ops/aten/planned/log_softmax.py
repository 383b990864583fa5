"""log_softmax along the last dimension, with which a classifier's loss begins."""

import torch

from torch_npu._kernels.elementary import exp, log
from torch_npu._kernels.geometry import Operand
from torch_npu._kernels.plan import Plan, Results
from torch_npu._kernels.tracing import Value, fma, row_max, row_sum, where
from torch_npu._ops.planning import plans, share_a_float_type

_SMALLEST = 1 << 16  # elements
_SHORTEST_ROW = 64
# As the dispatcher has them.
_DTYPE_CODES = {torch.float16: 5, torch.float32: 6, torch.bfloat16: 15}


def shift_and_log_total(x: Value) -> tuple[Value, Value]:
    """Subtracting both, in this order, gives log-probabilities."""
    shift = row_max(x)
    total = row_sum(exp(x - shift))
    return shift, where(total.equals(total), log(total), total)


def _log_softmax(x: Value) -> Value:
    shift, log_total = shift_and_log_total(x)
    return x - shift - log_total


def _log_softmax_backward(grad: Value, y: Value) -> Value:
    return fma(exp(y), -row_sum(grad), grad)


def _has_long_rows(x: Operand, dim: int) -> bool:
    return dim in (-1, len(x.sizes) - 1) and x.sizes[-1] >= _SHORTEST_ROW and x.strides[-1] == 1


@plans("_log_softmax", smallest=_SMALLEST)
def _plan(plan: Plan, x: Operand, dim: int, half_to_float: bool) -> Results:
    if half_to_float or not share_a_float_type(x) or not _has_long_rows(x, dim):
        return None
    y = plan.empty(x.sizes, x.dtype)
    return y if plan.map_rows(_log_softmax, [x], [y]) else None


@plans("_log_softmax_backward_data", smallest=_SMALLEST)
def _plan_backward(plan: Plan, grad: Operand, y: Operand, dim: int, dtype: int) -> Results:
    if not share_a_float_type(grad, y) or grad.sizes != y.sizes or not _has_long_rows(y, dim):
        return None
    if dtype != _DTYPE_CODES[y.dtype]:
        return None
    dx = plan.empty(y.sizes, y.dtype)
    return dx if plan.map_rows(_log_softmax_backward, [grad, y], [dx]) else None
