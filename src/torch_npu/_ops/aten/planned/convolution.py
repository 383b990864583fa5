"""2-D convolutions as matrix products.

oneDNN reorders the weight and the images in every call, and needs float32 copies of both in half
precision. Where the weight is large and the images are small, their windows are copied here, with
the batch innermost so that the copies move long runs. `shifted_images` takes larger images.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_npu._kernels.copy import same
from torch_npu._kernels.geometry import Operand, dense_strides
from torch_npu._kernels.plan import Plan, Results, Sum
from torch_npu._kernels.processor import processor
from torch_npu._ops.aten.planned import matmul
from torch_npu._ops.aten.planned.shifted_images import ShiftedImages
from torch_npu._ops.planning import plans, share_a_float_type

_SMALLEST, _SMALLEST_WEIGHT = 1 << 15, 1 << 17  # elements
_FEWEST_POSITIONS = 32
_LARGEST_WINDOW = 25
_FEWEST_CHANNELS = 48
_LEAST_WORK = 1 << 25  # multiplications
_MOST_WASTE = 1.2


@dataclass
class _Windows:
    """Images are laid out as (channel, y, x, image), and results as (filter, y, x, image)."""

    plan: Plan
    x: Operand
    weight: Operand
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    @property
    def padded_size(self) -> list[int]:
        return [n + 2 * pad for n, pad in zip(self.x.sizes[2:], self.padding, strict=True)]

    @property
    def result_shape(self) -> tuple[int, ...]:
        axes = zip(self.padded_size, self.weight.sizes[2:], self.dilation, self.stride, strict=True)
        size = ((n - gap * (taps - 1) - 1) // step + 1 for n, taps, gap, step in axes)
        return (self.x.sizes[0], self.weight.sizes[0], *size)

    def padded_images(self) -> tuple[Operand, Operand]:
        """Zeros, and their interior in the shape of x."""
        images, channels, *size = self.x.sizes
        whole = self.plan.zeros((channels, *self.padded_size, images), torch.float32)
        corner = self.padding[0] * whole.strides[1] + self.padding[1] * whole.strides[2]
        return whole, _batch_first(whole.view((channels, *size, images), whole.strides, corner))

    def over(self, padded: Operand) -> Operand:
        """(channel, tap y, tap x, y, x, image)."""
        channel, row, column, image = padded.strides
        taps = row * self.dilation[0], column * self.dilation[1]
        steps = row * self.stride[0], column * self.stride[1]
        sizes = (*self.weight.sizes[1:], *self.result_shape[2:], self.x.sizes[0])
        return padded.view(sizes, (channel, *taps, *steps, image))

    def columns(self) -> Operand:
        padded, interior = self.padded_images()
        self.plan.map(same, [self.x], [interior])
        windows = self.over(padded)
        columns = self.plan.empty(windows.sizes, torch.float32)
        self.plan.map(same, [windows], [columns])
        return _matrix(columns, 3)

    def forward(self, bias: Operand | None) -> Operand:
        plan, shape = self.plan, self.result_shape
        total = matmul.multiply(plan, _matrix(self.weight, 1), self.columns())
        total = _batch_first(_reshaped(total, (*shape[1:], shape[0])))
        return matmul.finish(
            plan, total, bias and bias.unsqueeze(1, 2), plan.empty(shape, self.x.dtype)
        )

    def seeds(self, grad: Operand) -> Operand:
        """A row for each filter."""
        seeds = self.plan.empty((*grad.sizes[1:], grad.sizes[0]), torch.float32)
        self.plan.map(same, [grad], [_batch_first(seeds)])
        return _matrix(seeds, 1)

    def input_gradient(self, seeds: Operand) -> Operand:
        plan, (padded, interior) = self.plan, self.padded_images()
        targets = self.over(padded)
        terms = matmul.multiply(plan, _matrix(self.weight, 1).permute(1, 0), seeds)
        terms = _reshaped(terms, targets.sizes)
        for y, x in itertools.product(*map(range, targets.sizes[1:3])):  # windows overlap
            target, term = (operand.select(1, y).select(1, x) for operand in (targets, terms))
            plan.map(matmul.add, [target, term], [target])
        return matmul.finish(plan, interior, None, plan.empty(self.x.sizes, self.x.dtype))

    def weight_gradient(self, seeds: Operand) -> Operand:
        result = self.plan.empty(self.weight.sizes, self.weight.dtype)
        matmul.multiply(self.plan, seeds, self.columns().permute(1, 0), _matrix(result, 1))
        return result


def _batch_first(operand: Operand) -> Operand:
    return operand.permute(3, 0, 1, 2)


def _reshaped(dense: Operand, shape: Sequence[int]) -> Operand:
    return dense.view(shape, dense_strides(shape))


def _matrix(dense: Operand, split: int) -> Operand:
    return _reshaped(dense, (math.prod(dense.sizes[:split]), math.prod(dense.sizes[split:])))


def _method(
    plan: Plan, x: Operand, weight: Operand, stride: list[int], padding: list[int],
    dilation: list[int], transposed: bool, output_padding: list[int], groups: int,
) -> tuple[_Windows | ShiftedImages, tuple[int, ...]] | None:  # fmt: skip
    """With the shape of the result."""
    usual = (
        not (plan.on_gpu or transposed or any(output_padding))
        and matmul.suits_tiles(x.dtype)
        and share_a_float_type(x, weight)
        and len(x.sizes) == len(weight.sizes) == 4
        and len(stride) == len(padding) == len(dilation) == 2
        and min(*stride, *dilation) > 0 <= min(padding)
        and (groups, x.sizes[1]) == (1, weight.sizes[1])
        and all(operand.strides == dense_strides(operand.sizes) for operand in (x, weight))
        and math.prod(weight.sizes[2:]) <= _LARGEST_WINDOW
    )
    if not usual:
        return None
    windows = _Windows(plan, x, weight, stride, padding, dilation)
    images, filters, *size = shape = windows.result_shape
    positions, taps = images * math.prod(size), math.prod(weight.sizes[2:])
    if min(size) <= 0 or positions < _FEWEST_POSITIONS:
        return None
    if math.prod(weight.sizes) >= _SMALLEST_WEIGHT and positions <= 2 * filters:
        return windows, shape
    if max(stride) > 1 or taps == 1 or min(weight.sizes[:2]) < _FEWEST_CHANNELS:
        return None
    if x.dtype == torch.float32 and not processor().shifts_float32:
        return None
    shifted = ShiftedImages(plan, x, weight, shape, padding, dilation)
    pays = math.prod(weight.sizes) * positions >= _LEAST_WORK
    return (shifted, shape) if pays and shifted.positions <= _MOST_WASTE * positions else None


@plans("convolution", smallest=_SMALLEST)
def _plan(plan: Plan, x: Operand, weight: Operand, bias: Operand | None, *options: Any) -> Results:
    found = _method(plan, x, weight, *options)
    if not found or (bias and (bias.sizes, bias.dtype) != (weight.sizes[:1], x.dtype)):
        return None
    return found[0].forward(bias)


@plans("convolution_backward", smallest=_SMALLEST)
def _plan_backward(
    plan: Plan, grad: Operand, x: Operand, weight: Operand, bias_shape: object, *options: Any
) -> Results:
    found = _method(plan, x, weight, *options[:-1])
    if not found or (grad.sizes, grad.dtype) != (found[1], x.dtype):
        return None
    method, seeds = found[0], found[0].seeds(grad)

    def bias_gradient(seeds: Operand) -> Operand:
        result = plan.empty(seeds.sizes[:1], weight.dtype)
        plan.map(same, [seeds], [Sum(result.unsqueeze(1))])
        return result

    parts = method.input_gradient, method.weight_gradient, bias_gradient
    return tuple(
        part(seeds) if wanted else None for part, wanted in zip(parts, options[-1], strict=True)
    )
