"""SiLU: x * sigmoid(x)."""

from torch_npu._kernels.elementary import exp
from torch_npu._kernels.geometry import Operand, broadcast_shape
from torch_npu._kernels.plan import Plan, Results
from torch_npu._kernels.tracing import Value, fma
from torch_npu._ops.planning import output, plans, share_a_float_type


def silu(x: Value) -> Value:
    return x / (1.0 + exp(-x))


def silu_backward(grad: Value, x: Value) -> Value:
    sigmoid = x.like(1.0) / (1.0 + exp(-x))
    return grad * sigmoid * fma(x, 1.0 - sigmoid, 1.0)


@plans("silu", "silu.out", on_blocks=True)
def _plan(plan: Plan, x: Operand, out: Operand | None = None) -> Operand | None:
    if not share_a_float_type(x) or not (out := output(plan, out, x.sizes, x)):
        return None
    plan.map(silu, [x], [out])
    return out


@plans("silu_", on_blocks=True)
def _plan_in_place(plan: Plan, x: Operand) -> Results:
    return _plan(plan, x, x)


@plans("silu_backward", "silu_backward.grad_input", on_blocks=True)
def _plan_backward(
    plan: Plan, grad: Operand, x: Operand, out: Operand | None = None
) -> Operand | None:
    shape = broadcast_shape(grad.sizes, x.sizes)
    if not share_a_float_type(grad, x) or not (out := output(plan, out, shape, grad, x)):
        return None
    plan.map(silu_backward, [grad, x], [out])
    return out
