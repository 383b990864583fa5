"""PReLU. `aten::prelu` has reshaped the weight to broadcast by the time it gets here."""

from torch_npu._kernels.geometry import Operand, broadcast_shape
from torch_npu._kernels.plan import Plan, Results, Sum
from torch_npu._kernels.tracing import Value, where
from torch_npu._ops.planning import output, plans, share_a_float_type


def _prelu(x: Value, weight: Value) -> Value:
    return where(x > 0.0, x, weight * x)


def _prelu_backward(grad: Value, x: Value, weight: Value) -> tuple[Value, Value]:
    positive = x > 0.0
    return where(positive, grad, weight * grad), where(positive, 0.0, x * grad)


@plans("_prelu_kernel", on_blocks=True)
def _plan(plan: Plan, x: Operand, weight: Operand) -> Results:
    shape = broadcast_shape(x.sizes, weight.sizes)
    if not share_a_float_type(x, weight) or not (out := output(plan, None, shape, x)):
        return None
    plan.map(_prelu, [x, weight], [out])
    return out


@plans("_prelu_kernel_backward", on_blocks=True)
def _plan_backward(plan: Plan, grad: Operand, x: Operand, weight: Operand) -> Results:
    """As on the chip, the weight's gradient comes out summed. ATen leaves that to autograd."""
    shape = broadcast_shape(grad.sizes, x.sizes, weight.sizes)
    if not share_a_float_type(grad, x, weight) or not (out := output(plan, None, shape, x, grad)):
        return None
    grad_weight = plan.empty(weight.sizes, weight.dtype)
    plan.map(_prelu_backward, [grad, x, weight], [out, Sum(grad_weight)])
    return out, grad_weight
