"""The rotary position embedding for training: `x * cos + rotate(x) * sin`."""

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.gradients import Call, Gradient, named
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.layers import kernels


def _quarter_turn(x: Tensor, mode: str) -> Tensor:
    """Each pair (a, b) becomes (-b, a). The inverse is its negative."""
    half = x.shape[-1] // 2
    pairs, dim = ((2, half), -2) if mode == "half" else ((half, 2), -1)
    a, b = x.unflatten(-1, pairs).unbind(dim)
    return torch.stack([-b, a], dim).flatten(-2)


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
    gradient=Gradient(_gradient),
    planner=kernels.rotary_mul,
)
def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, mode: str, rotate: Tensor | None) -> Tensor:
    cos, sin = _coefficients(x, cos, sin, mode)
    checks.require_shape("rotate", rotate, [x.shape[-1]] * 2)
    checks.limit_dtype(checks.FLOATS, rotate=rotate)
    checks.limit(
        mode == "half" or x.dim() != 4 or sum(bool(size != 1) for size in cos.shape[:-1]) <= 1,
        f"r1 has shape {tuple(cos.shape)}, but in interleave mode it must be 11SD, 1S1D or S11D",
    )
    widened = wide(x)
    turned = _quarter_turn(widened, mode) if rotate is None else widened @ rotate.to(widened.dtype)
    return (widened * cos).addcmul_(turned, sin).to(x.dtype)


@operator(
    "npu_rotary_mul_backward(Tensor grad, Tensor self, Tensor r1, Tensor r2, "
    "str rotary_mode='half') -> (Tensor, Tensor, Tensor)",
    planner=kernels.rotary_mul_backward,
)
def rotary_mul_backward(
    dy: Tensor, x: Tensor, cos: Tensor, sin: Tensor, mode: str
) -> tuple[Tensor, ...]:
    cos, sin = _coefficients(x, cos, sin, mode)
    checks.require_shape("grad", dy, x.shape)
    dy = wide(dy)
    dx = dy * cos - _quarter_turn(dy * sin, mode)
    dcos, dsin = ((dy * factor).sum_to_size(cos.shape) for factor in (x, _quarter_turn(x, mode)))
    return dx.to(x.dtype), dcos.to(x.dtype), dsin.to(x.dtype)
