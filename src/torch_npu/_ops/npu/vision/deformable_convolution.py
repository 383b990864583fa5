"""Deformable convolution: sample each window at shifted places, then convolve the samples."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, Record, checks, operator
from torch_npu._ops.define.gradients import through
from torch_npu._ops.npu.vision.convolution import Geometry, convolve, convolve_backward

_WINDOW = (
    "int[2] kernel_size, int[] stride, int[] padding, int[4] dilation=[1,1,1,1], int groups=1, "
    "int deformable_groups=1, bool modulated=True"
)


class _Window(Record):
    input: Tensor
    weight: Tensor
    offset: Tensor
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

    def __post_init__(self) -> None:
        x, weight, offset = self.input, self.weight, self.offset
        checks.require_rank("input", x, 4)
        for name, values in ("stride", self.stride), ("dilation", self.dilation):
            checks.require(
                len(values) == 4 and values[0] == values[1] == 1 and min(values) > 0,
                f"{name} is {values}, but it must be [1, 1, height, width], all positive.",
            )
        checks.require(len(self.padding) == 4, f"padding is {self.padding}, but needs 4 entries.")
        checks.require(
            len(self.kernel_size) == 2 and min(self.kernel_size) > 0,
            f"kernel_size is {self.kernel_size}, but it needs 2 positive entries.",
        )
        channels, taps = x.shape[1], self.kernel_size[0] * self.kernel_size[1]
        for name, count in ("groups", self.groups), ("deformable_groups", self.deformable_groups):
            checks.require_divides(name, count, channels, "the input's {} channels")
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


class _Forward(_Window):
    bias: Tensor | None


class _Backward(_Window):
    grad_output: Tensor
    offset_out: Tensor


class _Corner(NamedTuple):
    """One of the four pixels around each sample: its weights, and their derivatives."""

    place: Tensor
    weight: Tensor
    along_x: Tensor
    along_y: Tensor


class _Samples:
    """Where the windows read. Tensors here have shape (batch, group, channel or 1, sample)."""

    def __init__(self, window: _Window) -> None:
        x, offset = window.input, window.offset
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


@operator(
    f"npu_deformable_conv2d(Tensor input, Tensor weight, Tensor offset, Tensor? bias, {_WINDOW})"
    " -> (Tensor, Tensor)",
    ALL_CHIPS,
    gradient=through("npu_deformable_conv2dbk", "input weight offset bias", offset_out=1),
)
def deformable_conv2d(call: _Forward) -> tuple[Tensor, Tensor]:
    """A convolution whose every tap reads from a shifted place.

        sample = bilinear(input, the tap's place + (shift x, shift y)) * modulation
        y = sum(weight * sample) + bias

    Args:
        input: (batch, channels, height, width). Places outside it read 0.
        weight: (out, channels / groups, *kernel_size). One filter has at most 65535 elements.
        offset: (batch, planes, out height, out width). It holds all the x shifts, then all the y
            shifts, then the modulation, each with a plane for every deformable group and tap.
        bias: a value for each output channel.
        kernel_size: [height, width], with at most 2048 taps.
        stride, dilation: [1, 1, height, width].
        padding: [top, bottom, left, right].
        groups, deformable_groups: how many groups of channels have their own filters, and their own
            shifts.
        modulated: whether `offset` has its third part.

    Returns:
        y, and the samples for the backward operator. Both are float32, whatever the input, as on
        the chip.

    Evidence: op-plugin's torch_npu-npu_deformable_conv2d.md (beta).
    """
    checks.require_shape("bias", call.bias, call.weight.shape[:1])
    samples = _Samples(call).read()
    bias = None if call.bias is None else call.bias.float()
    return convolve(samples, call.weight.float(), bias, call.geometry), samples


@operator(
    "npu_deformable_conv2dbk(Tensor input, Tensor grad_output, Tensor offset_out, Tensor weight, "
    f"Tensor offset, {_WINDOW}) -> (Tensor, Tensor, Tensor, Tensor)",
    ALL_CHIPS,
)
def deformable_conv2d_backward(call: _Backward) -> tuple[Tensor | None, ...]:
    """The gradients of `npu_deformable_conv2d`.

        back through the convolution of offset_out, then through the bilinear sampling

    Args:
        grad_output, offset_out: the gradient of y, and the samples that came with y.
        input, weight, offset, kernel_size, stride, padding, dilation, groups, deformable_groups,
            modulated: as in the forward call.

    Returns:
        The gradients of input, weight, offset and bias, in float32.

    Evidence: op-plugin's torch_npu-npu_deformable_conv2d.md (beta).
    """
    x, weight, offset, grad = call.input, call.weight, call.offset, call.grad_output
    checks.require_shape("grad_output", grad, (x.shape[0], weight.shape[0], *offset.shape[2:]))
    grad_samples, grad_weight, grad_bias = convolve_backward(
        call.offset_out.float(), grad.float(), weight.float(), call.geometry, [True] * 3
    )
    assert grad_samples is not None
    grad_x, grad_offset = _Samples(call).backward(grad_samples)
    return grad_x, grad_weight, grad_offset[:, : offset.shape[1]], grad_bias
