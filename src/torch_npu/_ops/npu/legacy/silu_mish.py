"""The older SiLU and Mish operators."""

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.gradients import Call, Gradient
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator


def _widened(x: Tensor) -> Tensor:
    checks.limit_dtype(checks.OLDER_FLOATS, self=x)
    return wide(x)


def _silu_gradient(call: Call, grad: Tensor) -> dict[str, Tensor]:
    return {"self": torch.ops.npu.npu_silu_backward(grad, call.self, call.results[0])}


@operator("npu_silu(Tensor self) -> Tensor", gradient=Gradient(_silu_gradient, saved_results=[0]))
def silu(x: Tensor) -> Tensor:
    return torch.nn.functional.silu(_widened(x)).to(x.dtype)


@operator("npu_silu_(Tensor(a!) self) -> Tensor(a!)")
def silu_(x: Tensor) -> Tensor:
    return x.copy_(silu(x))


@operator("npu_silu_backward(Tensor grad_output, Tensor x0, Tensor x1) -> Tensor")
def silu_backward(grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """`y`, the rounded forward result, would only lose precision."""
    checks.require_shape("grad_output", grad, x.shape)
    checks.require_shape("x1", y, x.shape)
    return torch.ops.aten.silu_backward(wide(grad), _widened(x)).to(grad.dtype)


def _mish_gradient(call: Call, grad: Tensor) -> dict[str, Tensor]:
    return {"self": torch.ops.npu.npu_mish_backward(grad, call.self)}


@operator("npu_mish(Tensor self) -> Tensor", gradient=Gradient(_mish_gradient))
def mish(x: Tensor) -> Tensor:
    return torch.nn.functional.mish(_widened(x)).to(x.dtype)


@operator("npu_mish_backward(Tensor grad, Tensor input) -> Tensor")
def mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    checks.require_shape("grad", grad, x.shape)
    return torch.ops.aten.mish_backward(wide(grad), _widened(x)).to(x.dtype)
