"""Casts, copies and fills that predate the vendor's support for PyTorch's own."""

import torch
from torch import Tensor

from torch_npu._ops.define import checks, dtype_codes
from torch_npu._ops.define.gradients import Call, Gradient
from torch_npu._ops.define.registry import operator
from torch_npu._ops.formats import get_npu_format

_DTYPES = (
    *checks.FLOATS, torch.float64, torch.complex32, torch.complex64, torch.complex128, torch.bool,
    torch.int8, torch.int16, torch.int32, torch.int64,
    torch.uint8, torch.uint16, torch.uint32, torch.uint64,
)  # fmt: skip


def _gradient(call: Call, grad: Tensor) -> dict[str, Tensor]:
    return {"self": torch.ops.npu._npu_dtype_cast(grad, call.self.dtype)}


_GRADIENT = Gradient(_gradient, shape_only=["self"])


@operator("_npu_dtype_cast_backward(Tensor grad, ScalarType dtype) -> Tensor")
@operator("_npu_dtype_cast(Tensor self, ScalarType dtype) -> Tensor", gradient=_GRADIENT)
def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


@operator(
    "npu_dtype_cast(Tensor self, int dtype, int? input_dtype=None) -> Tensor", gradient=_GRADIENT
)
def cast_by_code(x: Tensor, code: int, input_code: int | None) -> Tensor:
    dtype_codes.decode("input_dtype", input_code, [x.dtype])
    return x.to(dtype_codes.decode("dtype", code, _DTYPES))


@operator(
    "npu_dtype_cast_backward(Tensor grad, ScalarType dtype, int? grad_dtype=None, "
    "int? input_dtype=None) -> Tensor"
)
def cast_backward(
    grad: Tensor, dtype: torch.dtype, grad_code: int | None, input_code: int | None
) -> Tensor:
    dtype_codes.decode("grad_dtype", grad_code, [grad.dtype])
    return grad.to(dtype_codes.decode("input_dtype", input_code, [dtype]))


@operator("npu_dtype_cast_(Tensor(a!) self, Tensor src) -> Tensor(a!)")
def cast_into(x: Tensor, source: Tensor) -> Tensor:
    checks.require_shape("src", source, x.shape)
    return x.copy_(source)


def _check_formats(x: Tensor, source: Tensor, _non_blocking: bool) -> None:
    if x.device == source.device and len({_private_format(x), _private_format(source)}) > 1:
        checks.absent("a raw copy between different storage formats")


def _private_format(tensor: Tensor) -> str | None:
    name = get_npu_format(tensor).name
    return None if name in ("ND", "NCHW", "NHWC", "NCDHW") else name


@operator(
    "copy_memory_(Tensor(a!) self, Tensor src, bool non_blocking=False) -> Tensor(a!)",
    check_on_npu=_check_formats,
    missing="copies between different storage formats",
)
def copy_memory_(x: Tensor, source: Tensor, _non_blocking: bool) -> Tensor:
    checks.require(x.dtype == source.dtype, f"src has dtype {source.dtype}, but self {x.dtype}.")
    checks.require(x.numel() == source.numel(), "self and src must have as many elements.")
    return x.copy_(source.reshape(x.shape))


@operator("one_(Tensor(a!) self) -> Tensor(a!)")
def one_(x: Tensor) -> Tensor:
    return x.fill_(1)
