"""Orders and merges the loops over a set of strided operands."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from torch_npu._kernels.spec import Role, Step


@dataclass(frozen=True)
class Operand:
    """A strided view of one of a plan's slots. Strides and the offset count elements."""

    slot: int
    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    role: Role = Role.INPUT
    aligned: bool = True  # whether the slot starts on a multiple of 16 bytes
    fresh: bool = False  # whether the plan allocates the slot
    copy_stride: int = 0  # for partial sums: the distance between their copies

    def view(self, sizes: Sequence[int], strides: Sequence[int], offset: int = 0) -> "Operand":
        return replace(
            self, sizes=tuple(sizes), strides=tuple(strides), offset=self.offset + offset
        )

    def select(self, dim: int, index: int) -> "Operand":
        sizes, strides = list(self.sizes), list(self.strides)
        sizes.pop(dim)
        return self.view(sizes, strides[:dim] + strides[dim + 1 :], index * strides[dim])

    def unsqueeze(self, dim: int, count: int = 1) -> "Operand":
        sizes = (*self.sizes[:dim], *[1] * count, *self.sizes[dim:])
        return self.view(sizes, (*self.strides[:dim], *[0] * count, *self.strides[dim:]))

    def strides_over(self, shape: Sequence[int]) -> list[int]:
        """Its strides when it is broadcast to `shape`."""
        own = [stride * (size != 1) for size, stride in zip(self.sizes, self.strides, strict=True)]
        return [0] * (len(shape) - len(own)) + own


class Loop(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each operand

    def step(self, index: int) -> Step:
        return {0: Step.NONE, 1: Step.UNIT}.get(self.strides[index], Step.ANY)


class Nest(NamedTuple):
    """The loops of one launch."""

    operands: tuple[Operand, ...]
    outer: tuple[Loop, ...]
    inner: Loop
    depth: Loop | None = None

    @property
    def elements(self) -> int:
        return math.prod(loop.size for loop in (*self.outer, self.inner))

    def advanced(self, loop: Loop, steps: int) -> "Nest":
        moves = zip(self.operands, loop.strides, strict=True)
        return self._replace(
            operands=tuple(replace(o, offset=o.offset + steps * s) for o, s in moves)
        )


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...] | None:
    """None if they do not broadcast."""
    rank = max(map(len, shapes))
    columns = zip(*([1] * (rank - len(shape)) + list(shape) for shape in shapes), strict=True)
    sizes = [set(column) - {1} or {1} for column in columns]
    return tuple(size.pop() for size in sizes) if all(len(size) == 1 for size in sizes) else None


def memory_order(shape: Sequence[int], operands: Sequence[Operand]) -> list[int]:
    """The dimensions from the outermost in, as the first operand that spans them all has them."""
    order = list(range(len(shape)))
    long = [dim for dim in order if shape[dim] != 1]
    for operand in operands:
        strides = operand.strides_over(shape)
        if all(strides[dim] for dim in long):
            for place, dim in zip(long, sorted(long, key=lambda d: -strides[d]), strict=True):
                order[place] = dim
            break
    return order


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def nest_over(shape: Sequence[int], order: Sequence[int], operands: Sequence[Operand]) -> Nest:
    """Merge neighbouring dimensions wherever every operand allows it."""
    strides = [operand.strides_over(shape) for operand in operands]
    loops: list[Loop] = []
    for dim in order:
        loop = Loop(shape[dim], tuple(own[dim] for own in strides))
        if loops and loops[-1].strides == tuple(stride * loop.size for stride in loop.strides):
            loops[-1] = Loop(loops[-1].size * loop.size, loop.strides)
        elif loop.size != 1:
            loops.append(loop)
    inner = loops.pop() if loops else Loop(1, (0,) * len(operands))
    return Nest(tuple(operands), tuple(loops), inner)


def deepened(nest: Nest, levels: int) -> list[Nest]:
    """Where sums run down columns, take up to `levels` rows at a time, to add in registers."""
    sums = [index for index, operand in enumerate(nest.operands) if operand.role == Role.SUM]
    if not nest.outer or not any(nest.inner.strides[index] for index in sums):
        return [nest]
    *rest, rows = nest.outer
    if any(rows.strides[index] for index in sums):
        return [nest]
    levels = -(-rows.size // -(-rows.size // levels))  # even groups often leave no remainder
    groups, left = divmod(rows.size, levels)
    between = Loop(groups, tuple(stride * levels for stride in rows.strides))
    nests = [nest._replace(outer=(*rest, between), depth=rows._replace(size=levels))]
    if left:
        tail = nest.advanced(between, groups)
        nests.append(tail._replace(outer=tuple(rest), depth=rows._replace(size=left)))
    return nests
