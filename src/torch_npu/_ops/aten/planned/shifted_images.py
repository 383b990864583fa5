"""2-D convolutions of stride 1, as products whose factor is the images, shifted once for each tap.

Each channel of the whole batch is one line, with zeros between its rows and between its images. A
tap is then an offset into that line, so no window is ever copied. The positions of the zeros are
computed too, and dropped.
"""

import itertools
from collections.abc import Sequence

import torch

from torch_npu._kernels.copy import same
from torch_npu._kernels.geometry import Operand, dense_strides
from torch_npu._kernels.plan import Plan
from torch_npu._kernels.products import Matrix
from torch_npu._kernels.routines import Factor
from torch_npu._ops.aten.planned import matmul


class ShiftedImages:
    def __init__(
        self, plan: Plan, x: Operand, weight: Operand, shape: Sequence[int], padding: Sequence[int],
        dilation: Sequence[int],
    ) -> None:  # fmt: skip
        """`shape` is the result's."""
        self.plan, self.x, self.weight, self.shape = plan, x, weight, tuple(shape)
        axes = zip(x.sizes[2:], padding, shape[2:], strict=True)
        self.height, self.width = (max(size + pad, result) for size, pad, result in axes)
        self.positions = x.sizes[0] * self.height * self.width
        self.origin = padding[0] * self.width + padding[1]
        self.shifts = [
            down * dilation[0] * self.width + across * dilation[1]
            for down, across in itertools.product(*map(range, weight.sizes[2:]))
        ]
        self.margin = max(self.shifts[-1], self.origin)

    def forward(self, bias: Operand | None) -> Operand:
        images = self._shifted(self._lines(self.x, self.origin), self.shifts, is_left=False)
        total = matmul.multiply(self.plan, self._rows(self.weight), images)
        result = self.plan.empty(self.shape, self.x.dtype)
        return matmul.finish(
            self.plan, self._images(total, self.shape), bias and bias.unsqueeze(1, 2), result
        )

    def seeds(self, grad: Operand) -> Operand:
        return self._lines(grad, self.margin)

    def input_gradient(self, seeds: Operand) -> Operand:
        plan, turned = self.plan, self.weight.permute(1, 0, 2, 3)
        weight = plan.empty(turned.sizes, turned.dtype)
        plan.map(same, [turned], [weight])
        shifts = [self.margin + self.origin - shift for shift in self.shifts]
        total = matmul.multiply(
            plan, self._rows(weight), self._shifted(seeds, shifts, is_left=False)
        )
        result = plan.empty(self.x.sizes, self.x.dtype)
        return matmul.finish(plan, self._images(total, self.x.sizes), None, result)

    def weight_gradient(self, seeds: Operand) -> Operand:
        """Transposed, since the kernel has less to do for each line of its left factor."""
        images = self._shifted(self._lines(self.x, self.origin), self.shifts, is_left=True)
        columns = seeds.view((self.positions, seeds.sizes[0]), seeds.strides[::-1], self.margin)
        total = matmul.multiply(self.plan, images, columns)
        result = self.plan.empty(self.weight.sizes, self.weight.dtype)
        self.plan.map(same, [total.permute(1, 0)], [self._rows(result)])
        return result

    def _lines(self, images: Operand, start: int) -> Operand:
        lines = self.plan.zeros((images.sizes[1], self.positions + 2 * self.margin), images.dtype)
        self.plan.map(same, [images], [self._images(lines, images.sizes, start)])
        return lines

    def _images(self, lines: Operand, shape: Sequence[int], start: int = 0) -> Operand:
        return lines.view(shape, (self.height * self.width, lines.strides[0], self.width, 1), start)

    def _shifted(self, lines: Operand, shifts: Sequence[int], is_left: bool) -> Matrix:
        """A line for each channel and tap."""
        starts = range(0, lines.sizes[0] * lines.strides[0], lines.strides[0])
        offsets = [(start + shift) * lines.dtype.itemsize for start in starts for shift in shifts]
        sizes = (len(offsets), self.positions) if is_left else (self.positions, len(offsets))
        kind = Factor(lines.dtype, dense_in_depth=is_left, is_listed=True)
        return Matrix(lines, kind, *sizes, self.plan.constant(offsets, torch.int64))

    @staticmethod
    def _rows(weight: Operand) -> Operand:
        shape = weight.sizes[0], weight.strides[0]
        return weight.view(shape, dense_strides(shape))
