"""Orders and merges the loops over a set of strided operands."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from torch_npu._kernels.spec import Kind, Role, Step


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
    padded_to: int = 0  # as in Port

    def view(self, sizes: Sequence[int], strides: Sequence[int], offset: int = 0) -> "Operand":
        return replace(
            self, sizes=tuple(sizes), strides=tuple(strides), offset=self.offset + offset
        )

    def select(self, dim: int, index: int) -> "Operand":
        sizes, strides = list(self.sizes), list(self.strides)
        sizes.pop(dim)
        return self.view(sizes, strides[:dim] + strides[dim + 1 :], index * strides[dim])

    def permute(self, *dims: int) -> "Operand":
        return self.view([self.sizes[dim] for dim in dims], [self.strides[dim] for dim in dims])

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

    def runs(self, longest: int) -> list["Runs"]:
        """Cut it into equal runs, and perhaps a shorter one at the end."""
        length = -(-self.size // -(-self.size // longest))  # even runs often leave no remainder
        count, left = divmod(self.size, length)
        between = Loop(count, tuple(stride * length for stride in self.strides))
        whole = Runs(0, between, self._replace(size=length))
        rest = Runs(count * length, between._replace(size=1), self._replace(size=left))
        return [whole, rest] if left else [whole]


class Runs(NamedTuple):
    start: int
    between: Loop
    within: Loop


class Nest(NamedTuple):
    """The loops of one launch."""

    operands: tuple[Operand, ...]
    outer: tuple[Loop, ...]
    inner: Loop
    depth: Loop | None = None
    kind: Kind = Kind.MAP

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


def merged_loops(
    shape: Sequence[int], order: Sequence[int], operands: Sequence[Operand]
) -> list[Loop]:
    """Merge neighbouring dimensions wherever every operand allows it."""
    strides = [operand.strides_over(shape) for operand in operands]
    loops: list[Loop] = []
    for dim in order:
        loop = Loop(shape[dim], tuple(own[dim] for own in strides))
        if loops and loops[-1].strides == tuple(stride * loop.size for stride in loop.strides):
            loops[-1] = Loop(loops[-1].size * loop.size, loop.strides)
        elif loop.size != 1:
            loops.append(loop)
    return loops


def nest_over(shape: Sequence[int], order: Sequence[int], operands: Sequence[Operand]) -> Nest:
    loops = merged_loops(shape, order, operands)
    inner = loops.pop() if loops else Loop(1, (0,) * len(operands))
    return Nest(tuple(operands), tuple(loops), inner)


def deepened(nest: Nest, levels: int) -> list[Nest]:
    """Take up to `levels` rows at a time, if they are short or sums run down their columns."""
    sums = [index for index, operand in enumerate(nest.operands) if operand.role == Role.SUM]
    gains = nest.kind == Kind.SHORT or any(nest.inner.strides[index] for index in sums)
    if not nest.outer or not gains:
        return [nest]
    *rest, rows = nest.outer
    if any(rows.strides[index] for index in sums):
        return [nest]
    return [
        nest.advanced(rows, start)._replace(outer=(*rest, between), depth=within)
        for start, between, within in rows.runs(levels)
    ]
