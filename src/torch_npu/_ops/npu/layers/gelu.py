"""GELU and its sigmoid approximation."""

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.gradients import Call, Gradient
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator

APPROXIMATIONS = ("none", "tanh")
_FAST_SLOPE = 1.702


def _widened(**tensors: Tensor) -> list[Tensor]:
    checks.limit_dtype(checks.FLOATS, **tensors)
    for name, tensor in tensors.items():
        checks.limit_rank(name, tensor, *range(9))
    return [wide(tensor) for tensor in tensors.values()]


def _gradient(call: Call, dy: Tensor) -> dict[str, Tensor]:
    return {"self": torch.ops.npu.npu_gelu_backward(dy, call.self, approximate=call.approximate)}


@operator(
    "npu_gelu(Tensor self, *, str approximate='none') -> Tensor", gradient=Gradient(_gradient)
)
def gelu(x: Tensor, approximate: str) -> Tensor:
    checks.require_choice("approximate", approximate, APPROXIMATIONS)
    return torch.nn.functional.gelu(_widened(self=x)[0], approximate=approximate).to(x.dtype)


@operator("npu_gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none') -> Tensor")
def gelu_backward(dy: Tensor, x: Tensor, approximate: str) -> Tensor:
    checks.require_choice("approximate", approximate, APPROXIMATIONS)
    operands = torch.broadcast_tensors(*_widened(grad_output=dy, self=x))
    dx = torch.ops.aten.gelu_backward(*operands, approximate=approximate)
    return dx.to(torch.result_type(dy, x))


_FAST_GRADIENT = Gradient(
    lambda call, dy: {"self": torch.ops.npu.npu_fast_gelu_backward(dy, call.self)}
)


@operator("fast_gelu(Tensor self) -> Tensor", gradient=_FAST_GRADIENT)
@operator("npu_fast_gelu(Tensor self) -> Tensor", gradient=_FAST_GRADIENT)
def fast_gelu(x: Tensor) -> Tensor:
    (widened,) = _widened(self=x)
    return (widened * (_FAST_SLOPE * widened).sigmoid()).to(x.dtype)


@operator("npu_fast_gelu_backward(Tensor grad, Tensor self) -> Tensor")
def fast_gelu_backward(dy: Tensor, x: Tensor) -> Tensor:
    checks.require_shape("grad", dy, x.shape)
    dy, widened = _widened(grad=dy, self=x)
    return torch.ops.aten.silu_backward(dy, _FAST_SLOPE * widened).to(x.dtype)
