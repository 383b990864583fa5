"""Plans that work on a private format's blocks where they lie.

The planner still sees logical shapes. Each map becomes one over the full blocks and one over the
last, partly filled ones, which also writes the zeros of their padding and never reads it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from torch_npu._core import native
from torch_npu._kernels import geometry
from torch_npu._kernels.geometry import Loop, Nest, Operand
from torch_npu._kernels.plan import Buffer, Plan
from torch_npu._kernels.spec import LONGEST_SHORT_ROW, Kind, Role

_DEPTH = 32


class Unsuited(Exception):
    """The call mixes blocked and plain tensors of full size, so unpacking is the faster way."""


class BlockedPlan(Plan):
    def __init__(self, device: torch.device, count: int, blocking: native.Blocking) -> None:
        super().__init__(device, count)
        self._layout, self._inherited = blocking.layout, blocking.inherited
        self._shape, self._blocked = tuple(blocking.layout.sizes), set(blocking.slots)

    def empty(self, shape: Sequence[int], dtype: torch.dtype, *models: Operand) -> Operand:
        if tuple(shape) != self._shape:
            return super().empty(shape, dtype, *models)
        if not self._inherited or dtype.itemsize != self._layout.itemsize:
            raise Unsuited
        result = self._add(Buffer(self._shape, geometry.dense_strides(shape), dtype, blocked=True))
        self._blocked.add(result.slot)
        return result

    def _partial_sums(self, target: Operand, shape: Sequence[int], order: Sequence[int]) -> Operand:
        if target.slot in self._blocked:
            raise Unsuited
        return super()._partial_sums(target, shape, order)

    def _nests(
        self, shape: Sequence[int], order: Sequence[int], operands: Sequence[Operand]
    ) -> list[Nest]:
        if tuple(shape) != self._shape or any(map(self._is_plain_and_full, operands)):
            raise Unsuited
        rank, dim, block = len(shape), self._layout.blocked_dim, self._layout.block
        order = sorted(range(rank), key=lambda d: -self._layout.strides[d])
        full, left = divmod(shape[dim], block)
        nests = []
        if full:
            sizes = (*shape[:dim], full, *shape[dim + 1 :], block)
            parts = [self._blocks(operand, sizes, 0) for operand in operands]
            nest = geometry.nest_over(sizes, [*order, rank], parts)
            short = nest.outer and nest.inner.size <= LONGEST_SHORT_ROW
            nests.append(nest._replace(kind=Kind.SHORT) if short else nest)
        if left:
            sizes = (*shape[:dim], 1, *shape[dim + 1 :], left)
            parts = [self._blocks(operand, sizes, full) for operand in operands]
            lanes = Loop(left, tuple(part.strides[-1] for part in parts))
            outer = geometry.merged_loops(sizes, order, parts)
            nests.append(Nest(tuple(parts), tuple(outer), lanes, kind=Kind.SHORT))
        return [
            part
            for nest in nests
            for part in geometry.deepened(
                nest, _DEPTH if nest.kind == Kind.SHORT else self._engine.DEPTH
            )
        ]

    def _is_plain_and_full(self, operand: Operand) -> bool:
        moves = zip(self._shape, operand.strides_over(self._shape), strict=True)
        distinct = math.prod(size for size, stride in moves if stride)
        return operand.slot not in self._blocked and 1 < distinct == math.prod(self._shape)

    def _blocks(self, operand: Operand, sizes: Sequence[int], first: int) -> Operand:
        """A view from block `first` on, with one more dimension for the lanes."""
        dim, block = self._layout.blocked_dim, self._layout.block
        if operand.slot in self._blocked:
            strides = [*self._layout.strides, 1]
            if operand.role == Role.OUTPUT and sizes[-1] < block:
                operand = replace(operand, padded_to=block)
        else:
            strides = operand.strides_over(self._shape)
            strides.append(strides[dim])
            strides[dim] *= block
        return operand.view(sizes, strides, first * strides[dim])
