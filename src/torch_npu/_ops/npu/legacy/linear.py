"""The older matrix products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.gradients import RECOMPUTED, Call, Gradient
from torch_npu._ops.define.precision import wide_dtype
from torch_npu._ops.define.registry import operator


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, not yet rounded. CUDA multiplies no integers, and float64 holds these exactly."""
    dtype = wide_dtype(a) if a.is_floating_point() else torch.float64
    result = a.to(dtype) @ b.to(dtype)
    return result if a.is_floating_point() else result.long()


def _linear_gradient(call: Call, grad: Tensor) -> dict[str, Tensor]:
    grad_input, grad_weight = torch.ops.npu.npu_linear_backward(grad, call.input, call.weight)
    return {"input": grad_input, "weight": grad_weight, "bias": grad}


def _check_linear(x: Tensor, weight: Tensor) -> None:
    checks.require_rank("input", x, 2)
    checks.require_shape("weight", weight, (None, x.shape[1]))
    checks.limit_dtype((*checks.FLOATS, torch.int32, torch.int8), input=x, weight=weight)


@operator(
    "npu_linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor",
    gradient=Gradient(_linear_gradient),
)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    _check_linear(x, weight)
    checks.require_shape("bias", bias, weight.shape[:1])
    checks.limit_dtype((*checks.FLOATS, torch.int32), bias=bias)
    result = product(x, weight.T)
    return (result if bias is None else result + bias).to(x.dtype)


@operator("npu_linear_backward(Tensor grad, Tensor input, Tensor weight) -> (Tensor, Tensor)")
def linear_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    _check_linear(x, weight)
    checks.require_shape("grad", grad, (x.shape[0], weight.shape[0]))
    return product(grad, weight).to(grad.dtype), product(grad.T, x).to(grad.dtype)


@operator("npu_bmmV2(Tensor self, Tensor mat2, int[] output_sizes) -> Tensor", gradient=RECOMPUTED)
def bmm(a: Tensor, b: Tensor, sizes: Sequence[int]) -> Tensor:
    """`matmul`. Batch dimensions that `output_sizes` lacks are summed, as a gradient needs."""
    checks.limit_same_dtype((*checks.FLOATS, torch.int32), self=a, mat2=b)
    result = product(a, b)
    if sizes:
        same_count = torch.Size(sizes).numel() == result.numel()
        result = result.reshape(sizes) if same_count else result.sum_to_size(sizes)
    return result.to(a.dtype)
