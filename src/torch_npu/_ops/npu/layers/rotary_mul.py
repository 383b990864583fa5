"""The rotary position embedding for training: `x * cos + rotate(x) * sin`."""

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.gradients import Call, Gradient, named
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import ALL_CHIPS, operator
from torch_npu._ops.npu.layers import kernels
from torch_npu._ops.npu.layers.rope import quarter_turn, rotate


def _coefficients(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """Check the arguments. As on the chip, cos and sin are first rounded to x's dtype."""
    checks.require(
        mode in ("half", "interleave"),
        f"The rotary_mode of npu_rotary_mul should be half or interleave, but got {mode}.",
    )
    checks.require(
        x.dim() > 0 and x.shape[-1] % 2 == 0,
        f"self has shape {tuple(x.shape)}, but its last size must be even.",
    )
    checks.require_broadcast("r1", cos, x.shape)
    checks.require_shape("r1", cos, (*cos.shape[:-1], x.shape[-1]))
    checks.require_shape("r2", sin, cos.shape)
    checks.limit_dtype(checks.FLOATS, self=x, r1=cos, r2=sin)
    checks.limit_rank("self", x, 3, 4)
    checks.limit_rank("r1", cos, x.dim())
    checks.limit_range("the last size of self", x.shape[-1], 0, 895)
    return wide(cos.to(x.dtype)), wide(sin.to(x.dtype))


def _gradient(call: Call, dy: Tensor) -> dict[str, Tensor]:
    checks.require(call.rotate is None, "there is no backward pass when rotate is given.")
    backward = torch.ops.npu.npu_rotary_mul_backward
    return named("self r1 r2", backward(dy, call.self, call.r1, call.r2, call.rotary_mode))


@operator(
    "npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half', "
    "Tensor? rotate=None) -> Tensor",
    ALL_CHIPS,
    gradient=Gradient(_gradient),
    planner=kernels.rotary_mul,
)
def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, mode: str, matrix: Tensor | None) -> Tensor:
    """The rotary position embedding, with a gradient for all three tensors.

        y = self * r1 + turn(self) * r2    where turn makes each pair (a, b) into (-b, a)

    Args:
        self: float16, bfloat16 or float32, with 3 or 4 dimensions and an even last size below 896.
        r1, r2: the cosines and sines. They have its rank and last size, broadcast to it, and are
            first rounded to its dtype.
        rotary_mode: "half" pairs the two halves of the last dimension. "interleave" pairs
            neighbours, and its 4-dimensional tables may vary along only one other dimension.
        rotate: a square matrix, which makes turn `self @ rotate`. There is then no gradient.

    Returns:
        y, like `self`.

    Differences: the chip limits the batch and the heads to 999. That is not checked, since a call
    does not name its layout.

    Evidence: op-plugin's torch_npu-npu_rotary_mul.md and RotaryMulKernelNpuOpApi.cpp.
    """
    cos, sin = _coefficients(x, cos, sin, mode)
    checks.require_shape("rotate", matrix, [x.shape[-1]] * 2)
    checks.limit_dtype(checks.FLOATS, rotate=matrix)
    checks.limit(
        mode == "half" or x.dim() != 4 or sum(bool(size != 1) for size in cos.shape[:-1]) <= 1,
        f"r1 has shape {tuple(cos.shape)}, but in interleave mode it must be 11SD, 1S1D or S11D",
    )
    if matrix is None:
        return rotate(x, cos, sin, mode).to(x.dtype)
    return (x * cos).addcmul_(wide(x) @ matrix.to(cos.dtype), sin).to(x.dtype)


@operator(
    "npu_rotary_mul_backward(Tensor grad, Tensor self, Tensor r1, Tensor r2, "
    "str rotary_mode='half') -> (Tensor, Tensor, Tensor)",
    ALL_CHIPS,
    planner=kernels.rotary_mul_backward,
)
def rotary_mul_backward(
    dy: Tensor, x: Tensor, cos: Tensor, sin: Tensor, mode: str
) -> tuple[Tensor, ...]:
    """The gradients of `npu_rotary_mul`.

        dx = grad * r1 - turn(grad * r2)
        dr1, dr2 = grad * self, grad * turn(self)    summed to the shape of r1

    Args:
        grad: the gradient of y.
        self, r1, r2, rotary_mode: the forward call's.

    Returns:
        dx, dr1 and dr2, in the dtype of `self`.

    Evidence: op-plugin's RotaryMulBackwardKernelNpuOpApi.cpp.
    """
    cos, sin = _coefficients(x, cos, sin, mode)
    checks.require_shape("grad", dy, x.shape)
    dy = wide(dy)
    dx = dy * cos - quarter_turn(dy * sin, mode)
    dcos, dsin = ((dy * factor).sum_to_size(cos.shape) for factor in (x, quarter_turn(x, mode)))
    return dx.to(x.dtype), dcos.to(x.dtype), dsin.to(x.dtype)
