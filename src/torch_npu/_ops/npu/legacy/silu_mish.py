"""The older SiLU and Mish operators."""

import torch
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, checks, operator, wide
from torch_npu._ops.define.gradients import through


def _widened(x: Tensor) -> Tensor:
    checks.limit_dtype(checks.OLDER_FLOATS, self=x)
    return wide(x)


@operator(
    "npu_silu(Tensor self) -> Tensor",
    ALL_CHIPS,
    gradient=through("npu_silu_backward", "self", renamed={"x0": "self"}, x1=0),
)
def silu(x: Tensor) -> Tensor:
    """The SiLU activation, also called Swish.

        y = self * sigmoid(self)

    Args:
        self: float16 or float32.

    Returns:
        y.

    Evidence: op-plugin's torch_npu-npu_silu.md (beta).
    """
    return torch.nn.functional.silu(_widened(x)).to(x.dtype)


@operator("npu_silu_(Tensor(a!) self) -> Tensor(a!)", ALL_CHIPS)
def silu_(x: Tensor) -> Tensor:
    """`npu_silu` in place.

        self *= sigmoid(self)

    Args:
        self: float16 or float32.

    Returns:
        self.

    Evidence: op-plugin's torch_npu-npu_silu.md (beta).
    """
    return x.copy_(silu(x))


@operator("npu_silu_backward(Tensor grad_output, Tensor x0, Tensor x1) -> Tensor", ALL_CHIPS)
def silu_backward(grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The gradient of `npu_silu`.

        dx = grad_output * sigmoid(x0) * (1 + x0 * (1 - sigmoid(x0)))

    Args:
        grad_output, x0: the result's gradient, and the forward input.
        x1: the forward result. Only its shape counts, since its rounding would lose precision.

    Returns:
        dx.

    Evidence: op-plugin's torch_npu-npu_silu.md (beta).
    """
    checks.require_shapes(x.shape, grad_output=grad, x1=y)
    return torch.ops.aten.silu_backward(wide(grad), _widened(x)).to(grad.dtype)


@operator(
    "npu_mish(Tensor self) -> Tensor",
    ALL_CHIPS,
    gradient=through("npu_mish_backward", "self", renamed={"input": "self"}),
)
def mish(x: Tensor) -> Tensor:
    """The Mish activation.

        y = self * tanh(softplus(self))

    Args:
        self: float16 or float32.

    Returns:
        y.

    Evidence: op-plugin's torch_npu-npu_mish.md (beta).
    """
    return torch.nn.functional.mish(_widened(x)).to(x.dtype)


@operator("npu_mish_backward(Tensor grad, Tensor input) -> Tensor", ALL_CHIPS)
def mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    """The gradient of `npu_mish`.

        t = tanh(softplus(input))
        dx = grad * (t + input * sigmoid(input) * (1 - t ** 2))

    Args:
        grad, input: the result's gradient, and the forward input.

    Returns:
        dx.

    Evidence: op-plugin's torch_npu-npu_mish.md (beta).
    """
    checks.require_shape("grad", grad, x.shape)
    return torch.ops.aten.mish_backward(wide(grad), _widened(x)).to(x.dtype)
