"""The older convolution operators. Only the two that take either rank have gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.gradients import Call, Gradient, named
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator

Gradients = tuple[Tensor | None, ...]

_TENSORS = "Tensor input, Tensor weight, Tensor? bias"
_DIRECT = "int[] stride, int[] padding, int[] dilation, int groups"
_TRANSPOSED = "int[] padding, int[] output_padding, int[] stride, int[] dilation, int groups"


class Geometry(NamedTuple):
    """The arguments that follow the tensors in ATen's convolutions."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    return torch.convolution(wide(x), wide(weight), wide(bias), *geometry).to(x.dtype)


def convolve_backward(
    x: Tensor, grad: Tensor, weight: Tensor, geometry: Geometry, wanted: Sequence[bool]
) -> Gradients:
    found = torch.ops.aten.convolution_backward(
        wide(grad), wide(x), wide(weight), [grad.shape[1]], *geometry, wanted
    )
    return tuple(g.to(x.dtype) if want else None for g, want in zip(found, wanted, strict=True))


def _geometry(ranks: Sequence[int], x: Tensor, weight: Tensor, sizes: Sequence[Any]) -> Geometry:
    """Check a call. `sizes` are the arguments of `_DIRECT` or of `_TRANSPOSED`."""
    checks.require_rank("input", x, *ranks)
    checks.require_rank("weight", weight, x.dim())
    checks.limit_same_dtype(checks.FLOATS, input=x, weight=weight)
    count = x.dim() - 2
    *lists, groups = sizes
    transposed = len(lists) == 4
    if transposed:
        padding, output_padding, stride, dilation = lists
    else:
        (stride, padding, dilation), output_padding = lists, [0] * count

    def first(name: str, values: Sequence[int]) -> Sequence[int]:
        checks.require(len(values) >= count, f"{name} is {values}, but it needs {count} entries.")
        return values[:count]

    return Geometry(
        first("stride", stride), first("padding", padding), first("dilation", dilation),
        transposed, first("output_padding", output_padding), groups,
    )  # fmt: skip


def _forward(*ranks: int) -> Any:
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None, *sizes: Any) -> Tensor:
        return convolve(x, weight, bias, _geometry(ranks, x, weight, sizes))

    return forward


def _register_backward(name: str, grad: str, sizes: str, mask: str, *ranks: int) -> None:
    @operator(
        f"{name}_backward(Tensor input, Tensor {grad}, Tensor weight, {sizes}, bool[3] {mask})"
        " -> (Tensor, Tensor, Tensor)"
    )
    def backward(x: Tensor, grad: Tensor, weight: Tensor, *rest: Any) -> Gradients:
        return convolve_backward(x, grad, weight, _geometry(ranks, x, weight, rest[:-1]), rest[-1])


def _gradient(name: str) -> Gradient:
    def backward(call: Call, grad: Tensor) -> dict[str, Tensor]:
        x, weight, bias, *sizes = (v for key, v in vars(call).items() if key != "results")
        wanted = [tensor is not None and tensor.requires_grad for tensor in (x, weight, bias)]
        found = getattr(torch.ops.npu, f"{name}_backward")(x, grad, weight, *sizes, wanted)
        return named("input weight bias", found)

    return Gradient(backward)


operator(f"npu_conv2d({_TENSORS}, {_DIRECT}) -> Tensor", with_out=True)(_forward(4))
operator(f"npu_conv3d({_TENSORS}, {_DIRECT}) -> Tensor", with_out=True)(_forward(5))
operator(f"npu_conv_transpose2d({_TENSORS}, {_TRANSPOSED}) -> Tensor")(_forward(4))
for _name, _sizes in ("npu_convolution", _DIRECT), ("npu_convolution_transpose", _TRANSPOSED):
    operator(f"{_name}({_TENSORS}, {_sizes}) -> Tensor", gradient=_gradient(_name))(_forward(4, 5))

_register_backward("npu_conv2d", "grad_output", _DIRECT, "output_mask", 4)
_register_backward("npu_conv3d", "grad", _DIRECT, "output_mask", 5)
_register_backward("npu_convolution", "grad_output", _DIRECT, "output_mask", 4, 5)
_register_backward("npu_conv_transpose2d", "grad_output", _TRANSPOSED, "output_mask", 4)
_register_backward("npu_conv_transpose3d", "grad_output", _TRANSPOSED, "output_mask", 5)
_register_backward("npu_convolution_transpose", "grad", _TRANSPOSED, "grad_input_mask", 4, 5)
