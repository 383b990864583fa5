"""The older convolution operators. Only the two that take either rank have gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, Record, checks, operator, wide
from torch_npu._ops.define.binding import Function
from torch_npu._ops.define.forms import RESIZED
from torch_npu._ops.define.gradients import Call, Gradient, named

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


class _Convolution(Record):
    """The arguments of any of these operators, forward or backward."""

    input: Tensor
    weight: Tensor
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int
    output_padding: Sequence[int] | None = None  # given if transposed
    bias: Tensor | None = None
    grad_output: Any = None
    output_mask: Sequence[bool] = ()

    def geometry(self, ranks: Sequence[int]) -> Geometry:
        checks.require_rank("input", self.input, *ranks)
        checks.require_rank("weight", self.weight, self.input.dim())
        checks.limit_same_dtype(checks.FLOATS, input=self.input, weight=self.weight)
        checks.require(self.groups > 0, f"groups is {self.groups}, but it must be positive.")
        count, extra = self.input.dim() - 2, self.output_padding

        def first(name: str, values: Sequence[int], least: int) -> Sequence[int]:
            checks.require(
                len(values) >= count, f"{name} is {values}, but it needs {count} entries."
            )
            checks.require(
                min(values[:count]) >= least, f"{name} is {values}, but none may be below {least}."
            )
            return values[:count]

        return Geometry(
            first("stride", self.stride, 1),
            first("padding", self.padding, 0),
            first("dilation", self.dilation, 1),
            extra is not None,
            [0] * count if extra is None else first("output_padding", extra, 0),
            self.groups,
        )


def _forward(*ranks: int) -> Function:
    def forward(call: _Convolution) -> Tensor:
        """A convolution, or a transposed one if the name says so.

            y = torch.convolution(input, weight, bias, stride, padding, dilation, ...)

        Only `npu_convolution` and `npu_convolution_transpose` have gradients, as on the chip.

        Args:
            input: (batch, channels, ...), in float16, bfloat16 or float32. It has the spatial
                dimensions that the name gives, or else 2 or 3.
            weight: (out, in / groups, ...), or (in, out / groups, ...) if transposed, in the same
                dtype.
            bias: a value for each output channel.
            stride, padding, dilation: an entry for each spatial dimension. Further ones are not
                read.
            output_padding: likewise, if transposed. It lengthens the result at the far end.
            groups: how many groups of channels are convolved apart.

        Returns:
            y.

        Differences: the vendor may return a private format. Here the result has the base format.

        Evidence: op-plugin's torch_npu-npu_conv2d.md, torch_npu-npu_conv3d.md,
        torch_npu-npu_conv_transpose2d.md, torch_npu-npu_convolution.md and
        torch_npu-npu_convolution_transpose.md (beta).
        """
        return convolve(call.input, call.weight, call.bias, call.geometry(ranks))

    return forward


def _register_backward(name: str, grad: str, sizes: str, mask: str, *ranks: int) -> None:
    @operator(
        f"{name}_backward(Tensor input, Tensor {grad}, Tensor weight, {sizes}, bool[3] {mask})"
        " -> (Tensor, Tensor, Tensor)",
        ALL_CHIPS,
        aliases={grad: "grad_output", mask: "output_mask"},
    )
    def backward(call: _Convolution) -> Gradients:
        """The gradients of the convolution that the name gives.

            torch.ops.aten.convolution_backward(grad_output, input, weight, ...)

        Args:
            input, weight, stride, padding, output_padding, dilation, groups: as in the forward
                call.
            grad_output, grad: the result's gradient.
            output_mask, grad_input_mask: which of the three gradients to compute.

        Returns:
            The gradients of input, weight and bias, with None for those that are not wanted.

        Evidence: op-plugin's Conv2dBackwardKernelNpu.cpp and ConvTranspose3dBackwardKernelNpu.cpp.
        """
        geometry = call.geometry(ranks)
        result = convolve(call.input.to("meta"), call.weight.to("meta"), None, geometry)
        checks.require_shape("grad_output", call.grad_output, result.shape)
        return convolve_backward(
            call.input, call.grad_output, call.weight, geometry, call.output_mask
        )


def _gradient(name: str) -> Gradient:
    def backward(call: Call, grad: Tensor) -> dict[str, Tensor]:
        x, weight, bias, *sizes = (v for key, v in vars(call).items() if key != "results")
        wanted = [tensor is not None and tensor.requires_grad for tensor in (x, weight, bias)]
        found = getattr(torch.ops.npu, f"{name}_backward")(x, grad, weight, *sizes, wanted)
        return named("input weight bias", found)

    return Gradient(backward)


operator(f"npu_conv2d({_TENSORS}, {_DIRECT}) -> Tensor", ALL_CHIPS, out=RESIZED)(_forward(4))
operator(f"npu_conv3d({_TENSORS}, {_DIRECT}) -> Tensor", ALL_CHIPS, out=RESIZED)(_forward(5))
operator(f"npu_conv_transpose2d({_TENSORS}, {_TRANSPOSED}) -> Tensor", ALL_CHIPS)(_forward(4))
for _name, _sizes in ("npu_convolution", _DIRECT), ("npu_convolution_transpose", _TRANSPOSED):
    operator(f"{_name}({_TENSORS}, {_sizes}) -> Tensor", ALL_CHIPS, gradient=_gradient(_name))(
        _forward(4, 5)
    )

_register_backward("npu_conv2d", "grad_output", _DIRECT, "output_mask", 4)
_register_backward("npu_conv3d", "grad", _DIRECT, "output_mask", 5)
_register_backward("npu_convolution", "grad_output", _DIRECT, "output_mask", 4, 5)
_register_backward("npu_conv_transpose2d", "grad_output", _TRANSPOSED, "output_mask", 4)
_register_backward("npu_conv_transpose3d", "grad_output", _TRANSPOSED, "output_mask", 5)
_register_backward("npu_convolution_transpose", "grad", _TRANSPOSED, "grad_input_mask", 4, 5)
