"""Small operators and modes that PyTorch has only for accelerators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.aten.kernels import HALF_TYPES, widen, with_out
from torch_npu._ops.bridge import retry, supply


def _product_in_dtype(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(*args: Any, **scales: float) -> Tensor:
        *addend, left, right, dtype = args
        if left.dtype != right.dtype or any(x.dtype not in (left.dtype, dtype) for x in addend):
            found = " and ".join(str(x.dtype) for x in args[:-1])
            raise RuntimeError(f"The input dtypes must be the same, but they are {found}.")
        if dtype != left.dtype and (dtype != torch.float32 or left.dtype not in HALF_TYPES):
            raise RuntimeError(
                "out_dtype must be the inputs' dtype, or float32 for half-precision inputs, but "
                f"got {dtype} for {left.dtype}."
            )
        return product(*map(widen, args[:-1]), **scales).to(dtype)

    return run


def _depthwise_convolution(
    x: Tensor,
    weight: Tensor,
    kernel_size: list[int],
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> Tensor:
    if list(weight.shape[1:]) != [1, *kernel_size]:
        raise RuntimeError(
            f"A depthwise weight must have the shape (channels, 1, *{kernel_size}), but has "
            f"{tuple(weight.shape)}."
        )
    wide_bias, groups = None if bias is None else widen(bias), x.shape[1]
    return torch.convolution(
        widen(x), widen(weight), wide_bias, stride, padding, dilation, False, [0], groups
    ).to(x.dtype)


def _masked_scale(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    return (widen(x) * mask * scale).to(x.dtype)


def _fused_dropout(
    x: Tensor, keep: float, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor]:
    mask = torch.empty_like(x, dtype=torch.uint8).bernoulli_(keep, generator=generator)
    return _masked_scale(x, mask, 1 / keep if keep else 0), mask


def _softmax_to_float(operator: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
        return operator(widen(x) if half_to_float else x, dim, False)

    return run


def _softmax_backward_to_half(operator: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
        narrows = grad.dtype == torch.float32 and input_dtype in HALF_TYPES
        return operator(grad, output, dim, grad.dtype if narrows else input_dtype).to(input_dtype)

    return run


def _rms_norm_backward(
    grad: Tensor,
    x: Tensor,
    normalized_shape: list[int],
    inverse_rms: Tensor,
    weight: Tensor | None,
    wanted: list[bool],
) -> tuple[Tensor | None, Tensor | None]:
    dims = list(range(-len(normalized_shape), 0))
    inverse_rms = inverse_rms.reshape(*x.shape[: dims[0]], *[1] * len(dims))
    normalised = widen(x) * inverse_rms
    scaled = widen(grad) if weight is None else widen(grad) * weight
    grad_x = grad_weight = None
    if wanted[0]:
        slope = (scaled * normalised).mean(dims, keepdim=True)
        grad_x = ((scaled - normalised * slope) * inverse_rms).to(x.dtype)
    if wanted[1] and weight is not None:
        grad_weight = (widen(grad) * normalised).sum_to_size(weight.shape).to(weight.dtype)
    return grad_x, grad_weight


def register() -> None:
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        kernel = _product_in_dtype(getattr(torch, name))
        supply(f"{name}.dtype", kernel)
        supply(f"{name}.dtype_out", with_out(kernel))
    supply("_conv_depthwise2d", _depthwise_convolution)
    supply("_conv_depthwise2d.out", with_out(_depthwise_convolution))
    supply("conv_depthwise3d", _depthwise_convolution)
    supply("_masked_scale", _masked_scale)
    supply("_fused_dropout", _fused_dropout)
    supply("_fused_rms_norm_backward", _rms_norm_backward)
    for name in ("_softmax", "_log_softmax"):
        forward = _softmax_to_float(getattr(torch, name))
        retry(name, forward)
        retry(f"{name}.out", with_out(forward))
        backward = f"{name}_backward_data"
        retry(backward, _softmax_backward_to_half(getattr(torch, backward)))
