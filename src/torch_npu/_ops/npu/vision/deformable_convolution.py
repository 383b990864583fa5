"""Deformable convolution: sample each window at shifted places, then convolve the samples.

`offset` holds all the horizontal shifts, then all the vertical ones, then the modulation.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.gradients import Call, Gradient, named
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.vision.convolution import Geometry, convolve, convolve_backward

_WINDOW = (
    "int[2] kernel_size, int[] stride, int[] padding, int[4] dilation=[1,1,1,1], int groups=1, "
    "int deformable_groups=1, bool modulated=True"
)


class _Window(NamedTuple):
    kernel_size: Sequence[int]
    stride: Sequence[int]  # NCHW, like dilation
    padding: Sequence[int]  # top, bottom, left, right
    dilation: Sequence[int]
    groups: int
    deformable_groups: int
    modulated: bool

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.kernel_size, [0, 0], [1, 1], False, [0, 0], self.groups)

    def check(self, x: Tensor, weight: Tensor, offset: Tensor) -> None:
        checks.require_rank("input", x, 4)
        for name, values in ("stride", self.stride), ("dilation", self.dilation):
            checks.require(
                len(values) == 4 and values[0] == values[1] == 1 and min(values) > 0,
                f"{name} is {values}, but it must be [1, 1, height, width], all positive.",
            )
        checks.require(len(self.padding) == 4, f"padding is {self.padding}, but needs 4 entries.")
        channels, taps = x.shape[1], self.kernel_size[0] * self.kernel_size[1]
        for name, count in ("groups", self.groups), ("deformable_groups", self.deformable_groups):
            checks.require(
                count > 0 and channels % count == 0,
                f"{name} is {count}, but it must divide the input's {channels} channels.",
            )
        checks.require_shape("weight", weight, (None, channels // self.groups, *self.kernel_size))
        sizes = []
        for axis, kernel in enumerate(self.kernel_size):
            padded = x.shape[2 + axis] + sum(self.padding[2 * axis : 2 * axis + 2])
            span = self.dilation[2 + axis] * (kernel - 1) + 1
            sizes.append((padded - span) // self.stride[2 + axis] + 1)
        planes = (3 if self.modulated else 2) * self.deformable_groups * taps
        checks.require_shape("offset", offset, (x.shape[0], planes, *sizes))
        checks.limit_range("the area of kernel_size", taps, 1, 2048)
        checks.limit_range("the size of one filter of weight", taps * weight.shape[1], 1, 65535)


class _Corner(NamedTuple):
    """One of the four pixels around each sample: its weights, and their derivatives."""

    place: Tensor
    weight: Tensor
    along_x: Tensor
    along_y: Tensor


class _Samples:
    """Where the windows read. Tensors here have shape (batch, group, channel or 1, sample)."""

    def __init__(self, x: Tensor, offset: Tensor, window: _Window) -> None:
        self.height, self.width = x.shape[2:]
        self.pixels = x.float().flatten(2).unflatten(1, (window.deformable_groups, -1))
        batch, _, rows, columns = offset.shape
        self.grid = (rows, window.kernel_size[0], columns, window.kernel_size[1])
        planes = offset.float().unflatten(1, (-1, window.deformable_groups, *window.kernel_size))
        planes = planes.permute(1, 0, 2, 5, 3, 6, 4)

        def places(axis: int) -> Tensor:
            starts, taps = (torch.arange(n, device=x.device) for n in self.grid[2 * axis :][:2])
            starts = starts * window.stride[2 + axis] - window.padding[2 * axis]
            return starts[:, None] + taps * window.dilation[2 + axis]

        shape = (batch, window.deformable_groups, 1, -1)
        self.x = (planes[0] + places(1)).reshape(shape)
        self.y = (planes[1] + places(0)[:, :, None, None]).reshape(shape)
        self.modulation = planes[2].reshape(shape) if window.modulated else 1.0

    def corners(self) -> Iterator[_Corner]:
        left, top = self.x.floor(), self.y.floor()
        for right, down in itertools.product((0, 1), repeat=2):
            column, row = left + right, top + down
            inside = (column >= 0) & (column < self.width) & (row >= 0) & (row < self.height)
            index = torch.where(inside, row.long() * self.width + column.long(), 0)
            across = (1 - (self.x - column).abs()) * inside
            along = (1 - (self.y - row).abs()) * inside
            yield _Corner(
                index.expand(-1, -1, self.pixels.shape[2], -1),
                across * along, along * (2 * right - 1), across * (2 * down - 1),
            )  # fmt: skip

    def read(self) -> Tensor:
        terms = (self.pixels.gather(3, corner.place) * corner.weight for corner in self.corners())
        values = (sum(terms, next(terms)) * self.modulation).flatten(1, 2)
        return values.unflatten(2, (self.grid[0] * self.grid[1], -1))

    def backward(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of the input and of all three planes of the offset."""
        grad = grad.flatten(2).unflatten(1, self.pixels.shape[1:3])
        pixels, slopes = torch.zeros_like(self.pixels), grad.new_zeros(3, *grad.shape)
        for corner in self.corners():
            pixels.scatter_add_(3, corner.place, grad * (corner.weight * self.modulation))
            values = self.pixels.gather(3, corner.place)
            slopes[0] += values * corner.along_x
            slopes[1] += values * corner.along_y
            slopes[2] += values * corner.weight
        # Neighbours nearly cancel, so they are subtracted before the channels are summed.
        slopes[:2] *= self.modulation
        planes = (slopes * grad).sum(3).unflatten(3, self.grid).permute(1, 0, 2, 4, 6, 3, 5)
        return pixels.flatten(1, 2).unflatten(2, (self.height, self.width)), planes.flatten(1, 4)


def _gradient(call: Call, grad: Tensor) -> dict[str, Tensor]:
    window = [getattr(call, name) for name in _Window._fields]
    found = torch.ops.npu.npu_deformable_conv2dbk(
        call.input, grad, call.results[1], call.weight, call.offset, *window
    )
    return named("input weight offset bias", found)


@operator(
    f"npu_deformable_conv2d(Tensor input, Tensor weight, Tensor offset, Tensor? bias, {_WINDOW})"
    " -> (Tensor, Tensor)",
    gradient=Gradient(_gradient, saved_results=[1]),
)
def deformable_conv2d(
    x: Tensor, weight: Tensor, offset: Tensor, bias: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    """The chip casts every input to float32, and the results stay so."""
    window = _Window(*options)
    window.check(x, weight, offset)
    checks.require_shape("bias", bias, weight.shape[:1])
    samples = _Samples(x, offset, window).read()
    bias = None if bias is None else bias.float()
    return convolve(samples, weight.float(), bias, window.geometry), samples


@operator(
    "npu_deformable_conv2dbk(Tensor input, Tensor grad_output, Tensor offset_out, Tensor weight, "
    f"Tensor offset, {_WINDOW}) -> (Tensor, Tensor, Tensor, Tensor)"
)
def deformable_conv2d_backward(
    x: Tensor, grad: Tensor, samples: Tensor, weight: Tensor, offset: Tensor, *options: Any
) -> tuple[Tensor | None, ...]:
    window = _Window(*options)
    window.check(x, weight, offset)
    checks.require_shape("grad_output", grad, (x.shape[0], weight.shape[0], *offset.shape[2:]))
    grad_samples, grad_weight, grad_bias = convolve_backward(
        samples.float(), grad.float(), weight.float(), window.geometry, [True] * 3
    )
    assert grad_samples is not None
    grad_x, grad_offset = _Samples(x, offset, window).backward(grad_samples)
    return grad_x, grad_weight, grad_offset[:, : offset.shape[1]], grad_bias
