"""Casts, copies and fills that predate the vendor's support for PyTorch's own."""

import torch
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, checks, dtype_codes, operator
from torch_npu._ops.define.gradients import Call, Gradient
from torch_npu._ops.formats import get_npu_format

_DTYPES = (
    *checks.FLOATS, torch.float64, torch.complex32, torch.complex64, torch.complex128, torch.bool,
    torch.int8, torch.int16, torch.int32, torch.int64,
    torch.uint8, torch.uint16, torch.uint32, torch.uint64,
)  # fmt: skip


def _gradient(call: Call, grad: Tensor) -> dict[str, Tensor]:
    return {"self": torch.ops.npu._npu_dtype_cast(grad, call.self.dtype)}


_GRADIENT = Gradient(_gradient, shape_only=["self"])


@operator("_npu_dtype_cast_backward(Tensor grad, ScalarType dtype) -> Tensor", ALL_CHIPS)
@operator("_npu_dtype_cast(Tensor self, ScalarType dtype) -> Tensor", ALL_CHIPS, gradient=_GRADIENT)
def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy in another dtype. The backward operator casts a gradient back.

        y = self.to(dtype)

    Args:
        self, grad: any tensor.
        dtype: the result's.

    Returns:
        y, which is a copy even if the dtype is the same.

    Evidence: op-plugin's CastKernelNpu.cpp.
    """
    return x.to(dtype)


@operator(
    "npu_dtype_cast(Tensor self, int dtype, int? input_dtype=None) -> Tensor",
    ALL_CHIPS,
    gradient=_GRADIENT,
)
def cast_by_code(x: Tensor, code: int, input_code: int | None) -> Tensor:
    """A copy in another dtype.

        y = self.to(dtype)

    Args:
        self: any tensor.
        dtype: the result's, as PyTorch or `torch_npu` names it.
        input_dtype: None, or the dtype of `self`.

    Returns:
        y, which is a copy even if the dtype is the same.

    Evidence: op-plugin's torch_npu-npu_dtype_cast.md (beta) and CastKernelNpu.cpp.
    """
    dtype_codes.decode("input_dtype", input_code, [x.dtype])
    return x.to(dtype_codes.decode("dtype", code, _DTYPES))


@operator(
    "npu_dtype_cast_backward(Tensor grad, ScalarType dtype, int? grad_dtype=None, "
    "int? input_dtype=None) -> Tensor",
    ALL_CHIPS,
)
def cast_backward(
    grad: Tensor, dtype: torch.dtype, grad_code: int | None, input_code: int | None
) -> Tensor:
    """The gradient of `npu_dtype_cast`.

        y = grad.to(dtype)

    Args:
        grad, grad_dtype: the result's gradient, and None or its dtype.
        dtype, input_dtype: the forward input's dtype, and None or the same again.

    Returns:
        y.

    Evidence: op-plugin's CastKernelNpu.cpp.
    """
    dtype_codes.decode("grad_dtype", grad_code, [grad.dtype])
    return grad.to(dtype_codes.decode("input_dtype", input_code, [dtype]))


@operator("npu_dtype_cast_(Tensor(a!) self, Tensor src) -> Tensor(a!)", ALL_CHIPS)
def cast_into(x: Tensor, source: Tensor) -> Tensor:
    """Converts one tensor into another, in place.

        self.copy_(src)

    Args:
        self, src: of one shape.

    Returns:
        self.

    Differences: between equal dtypes the vendor copies nothing. Here it copies.

    Evidence: op-plugin's CastKernelNpu.cpp.
    """
    checks.require_shape("src", source, x.shape)
    return x.copy_(source)


def _check_formats(x: Tensor, source: Tensor) -> None:
    if x.device == source.device and len({_private_format(x), _private_format(source)}) > 1:
        checks.absent("a raw copy between different storage formats")


def _private_format(tensor: Tensor) -> str | None:
    name = get_npu_format(tensor).name
    return None if name in ("ND", "NCHW", "NHWC", "NCDHW") else name


@operator(
    "copy_memory_(Tensor(a!) self, Tensor src, bool non_blocking=False) -> Tensor(a!)",
    ALL_CHIPS,
    check_on_npu=_check_formats,
    no_effect="non_blocking",
    missing="copies between different storage formats",
)
def copy_memory_(x: Tensor, source: Tensor) -> Tensor:
    """Copies elements in order, whatever the shapes.

        self.copy_(src.reshape(self.shape))

    Args:
        self, src: of one dtype and storage format, with as many elements.

    Returns:
        self.

    Evidence: op-plugin's torch_npu-copy_memory_.md (beta).
    """
    checks.require(x.dtype == source.dtype, f"src has dtype {source.dtype}, but self {x.dtype}.")
    checks.require(x.numel() == source.numel(), "self and src must have as many elements.")
    return x.copy_(source.reshape(x.shape))


@operator("one_(Tensor(a!) self) -> Tensor(a!)", ALL_CHIPS)
def one_(x: Tensor) -> Tensor:
    """Fills a tensor with ones, in place.

        self.fill_(1)

    Args:
        self: any tensor.

    Returns:
        self.

    Evidence: op-plugin's torch_npu-one_.md (beta).
    """
    return x.fill_(1)
