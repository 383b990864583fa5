"""GELU and its sigmoid approximation."""

import torch
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, checks, operator, wide
from torch_npu._ops.define.gradients import through

APPROXIMATIONS = ("none", "tanh")
_FAST_SLOPE = 1.702
_FAST_GRADIENT = through("npu_fast_gelu_backward", "self")


def _widened(**tensors: Tensor) -> list[Tensor]:
    checks.limit_dtype(checks.FLOATS, **tensors)
    for name, tensor in tensors.items():
        checks.limit_rank(name, tensor, *range(9))
    return [wide(tensor) for tensor in tensors.values()]


@operator(
    "npu_gelu(Tensor self, *, str approximate='none') -> Tensor",
    ALL_CHIPS,
    gradient=through("npu_gelu_backward", "self"),
)
def gelu(x: Tensor, approximate: str) -> Tensor:
    """The Gaussian error linear unit.

        y = self * (1 + erf(self / sqrt(2))) / 2

    Args:
        self: float16, bfloat16 or float32, with at most 8 dimensions.
        approximate: "none", or "tanh" for PyTorch's approximation of that name.

    Returns:
        y, like `self`.

    Evidence: op-plugin's torch_npu-npu_gelu.md.
    """
    checks.require_choice("approximate", approximate, APPROXIMATIONS)
    return torch.nn.functional.gelu(_widened(self=x)[0], approximate=approximate).to(x.dtype)


@operator(
    "npu_gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none') -> Tensor",
    ALL_CHIPS,
)
def gelu_backward(dy: Tensor, x: Tensor, approximate: str) -> Tensor:
    """The gradient of `npu_gelu`.

        dx = grad_output * gelu'(self)

    Args:
        grad_output: the gradient of y. It broadcasts with `self`.
        self, approximate: the forward call's.

    Returns:
        dx, in the dtype that the two tensors promote to.

    Evidence: op-plugin's test_npu_gelu_backward.py.
    """
    checks.require_choice("approximate", approximate, APPROXIMATIONS)
    operands = torch.broadcast_tensors(*_widened(grad_output=dy, self=x))
    dx = torch.ops.aten.gelu_backward(*operands, approximate=approximate)
    return dx.to(torch.result_type(dy, x))


@operator("fast_gelu(Tensor self) -> Tensor", ALL_CHIPS, gradient=_FAST_GRADIENT)
@operator("npu_fast_gelu(Tensor self) -> Tensor", ALL_CHIPS, gradient=_FAST_GRADIENT)
def fast_gelu(x: Tensor) -> Tensor:
    """GELU approximated with a sigmoid.

        y = self * sigmoid(1.702 * self)

    Args:
        self: float16, bfloat16 or float32, with at most 8 dimensions.

    Returns:
        y, like `self`.

    Differences: this is the formula of A2 and A3, and it serves every chip. The page prints another
    for the 310P.

    Evidence: op-plugin's torch_npu-npu_fast_gelu.md.
    """
    (widened,) = _widened(self=x)
    return (widened * (_FAST_SLOPE * widened).sigmoid()).to(x.dtype)


@operator("npu_fast_gelu_backward(Tensor grad, Tensor self) -> Tensor", ALL_CHIPS)
def fast_gelu_backward(dy: Tensor, x: Tensor) -> Tensor:
    """The gradient of `npu_fast_gelu`.

        dx = grad * silu'(1.702 * self)

    Args:
        grad: the gradient of y, with the shape of `self`.
        self: the forward call's.

    Returns:
        dx, like `self`.

    Evidence: op-plugin's FastGeluNpuOpApi.cpp and torch_npu-npu_fast_gelu.md.
    """
    checks.require_shape("grad", dy, x.shape)
    dy, widened = _widened(grad=dy, self=x)
    return torch.ops.aten.silu_backward(dy, _FAST_SLOPE * widened).to(x.dtype)
