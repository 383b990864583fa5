"""The older matrix products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, checks, operator, wide_dtype
from torch_npu._ops.define.gradients import RECOMPUTED, Call, Gradient


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Not yet rounded. CUDA multiplies no integers, and float64 holds these exactly."""
    dtype = wide_dtype(a) if a.is_floating_point() else torch.float64
    result = a.to(dtype) @ b.to(dtype)
    result = result if a.is_floating_point() else result.long()
    return result if bias is None else result + bias


def _linear_gradient(call: Call, grad: Tensor) -> dict[str, Tensor]:
    grad_input, grad_weight = torch.ops.npu.npu_linear_backward(grad, call.input, call.weight)
    return {"input": grad_input, "weight": grad_weight, "bias": grad}


def _check_linear(x: Tensor, weight: Tensor) -> None:
    checks.require_rank("input", x, 2)
    checks.require_shape("weight", weight, (None, x.shape[1]))
    checks.limit_dtype((*checks.FLOATS, torch.int32, torch.int8), input=x, weight=weight)


@operator(
    "npu_linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor",
    ALL_CHIPS,
    gradient=Gradient(_linear_gradient),
)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A fully connected layer.

        y = input @ weight.T + bias

    Args:
        input, weight: (m, k) and (n, k), in float16, bfloat16, float32, int8 or int32.
        bias: (n,), floating or int32.

    Returns:
        y, in the dtype of `input`.

    Evidence: op-plugin's torch_npu-npu_linear.md (beta).
    """
    _check_linear(x, weight)
    checks.require_shape("bias", bias, weight.shape[:1])
    checks.limit_dtype((*checks.FLOATS, torch.int32), bias=bias)
    return product(x, weight.T, bias).to(x.dtype)


@operator(
    "npu_linear_backward(Tensor grad, Tensor input, Tensor weight) -> (Tensor, Tensor)", ALL_CHIPS
)
def linear_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `npu_linear`.

        grad_input, grad_weight = grad @ weight, grad.T @ input

    Args:
        grad: (m, n).
        input, weight: as in the forward call.

    Returns:
        grad_input and grad_weight, in the dtype of `grad`.

    Evidence: op-plugin's torch_npu-npu_linear.md (beta).
    """
    _check_linear(x, weight)
    checks.require_shape("grad", grad, (x.shape[0], weight.shape[0]))
    return product(grad, weight).to(grad.dtype), product(grad.T, x).to(grad.dtype)


@operator(
    "npu_bmmV2(Tensor self, Tensor mat2, int[] output_sizes) -> Tensor",
    ALL_CHIPS,
    gradient=RECOMPUTED,
)
def bmm(a: Tensor, b: Tensor, sizes: Sequence[int]) -> Tensor:
    """A matrix product that broadcasts, like `torch.matmul`.

        y = self @ mat2

    Args:
        self, mat2: of one dtype, which is float16, bfloat16, float32 or int32.
        output_sizes: empty, or the result's shape. Batch dimensions that it lacks are summed, as a
            gradient needs.

    Returns:
        y.

    Evidence: op-plugin's torch_npu-npu_bmmV2.md (beta).
    """
    checks.limit_same_dtype((*checks.FLOATS, torch.int32), self=a, mat2=b)
    result = product(a, b)
    if sizes:
        same_count = torch.Size(sizes).numel() == result.numel()
        result = result.reshape(sizes) if same_count else result.sum_to_size(sizes)
    return result.to(a.dtype)
