"""Shares out matrix products among the threads."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_npu._kernels.calls import Call, Strided, threads_for
from torch_npu._kernels.processor import processor
from torch_npu._kernels.routines import LANES, Address, Factor, Product, Routine, ThinProduct, Tile

SMALLEST_WEIGHT = 1 << 14  # elements
_WORK_FOR_A_THREAD, _THIN_WORK_FOR_A_THREAD = 1 << 19, 1 << 17  # multiplications
_MOST_RUNS = 8  # in a block, which must divide those of a `Tile`
_COLUMNS_OF_DOTS, _COLUMNS_OF_ROWS = 48, 768  # in a thin product's task


class Matrix(NamedTuple):
    """A factor as kernels read it. `across` is a left one's rows, or a right one's columns."""

    start: Address
    kind: Factor
    across: int
    depth: int
    line: Address  # bytes, or the list of offsets
    step: int = 0

    @classmethod
    def of(cls, x: Strided, depth_dim: int, layout: Any = None) -> "Matrix | None":
        """None unless it is dense along one dimension. `layout` is that of a blocked matrix."""
        if 1 not in x.strides:
            return None
        dense = int(x.strides[1] == 1)
        sizes, packing = list(x.sizes), 8 if x.dtype == torch.int32 else 1
        sizes[dense] *= packing
        kind, line, step = Factor(x.dtype, dense == depth_dim), x.strides[1 - dense], 0
        if layout:
            rank, (runs, rest) = len(layout.strides), divmod(layout.block * packing, LANES)
            is_nz = (layout.blocked_dim, layout.strides[-2]) == (rank - 1, layout.block)
            if not is_nz or rest or runs > _MOST_RUNS or 1 in x.sizes:
                return None
            kind, line, step = kind._replace(runs=runs), layout.block, layout.strides[-1]
        if packing > 1 and sizes[dense] % LANES:
            return None
        itemsize = x.dtype.itemsize
        return cls(
            x.start, kind, sizes[1 - depth_dim], sizes[depth_dim], line * itemsize, step * itemsize
        )

    @property
    def suits_thin(self) -> bool:
        dense = self.depth if self.kind.dense_in_depth else self.across
        return (
            processor().runs_tiles
            and self.depth * self.across >= SMALLEST_WEIGHT
            and not dense % LANES
        )


def _evenly(size: int, most: int, unit: int) -> int:
    """The length, in whole units, of the fewest equal parts that are at most that long."""
    return -(-size // (-(-size // most) * unit)) * unit


def _tile(left: Matrix) -> Tile:
    """A tile reads no more of a left factor's rows than it uses, so those can be twice as deep."""
    tile = processor().tile
    if not left.kind.dense_in_depth:
        return tile
    return tile._replace(block_columns=tile.block_columns // 2, block_depth=2 * tile.block_depth)


def needs_sums(left: Matrix, dtype: torch.dtype) -> bool:
    """Whether a result of this dtype needs float32 space of its own for partial sums."""
    return dtype != torch.float32 and left.depth > _tile(left).block_depth


def product(
    left: Matrix,
    right: Matrix,
    out: Address,
    dtype: torch.dtype,
    sums: Address = 0,
    bias: Address = 0,
) -> Call:
    (rows, columns, depth), tile = (left.across, right.across, left.depth), _tile(left)
    block = LANES * (right.kind.runs or 1)
    words = Product(
        left.start, right.start, out, out if dtype == torch.float32 else sums, bias, rows, columns,
        depth, left.line, right.line, right.step,
        _evenly(columns, tile.block_columns, math.lcm(tile.columns, block)),
        _evenly(depth, tile.block_depth, block),
    )  # fmt: skip
    tasks = -(-rows // tile.rows) * -(-columns // LANES)
    threads = threads_for(rows * depth * columns, _WORK_FOR_A_THREAD, tasks)
    return Call(Routine("product", (left.kind, right.kind, dtype, tile)), words, tasks, threads)


def thin_product(
    left: Address, weight: Matrix, out: Address, rows: int, groups: torch.Tensor | None = None,
    scales: Sequence[Any] = (0, 0), is_exact: bool = False,
) -> Call:  # fmt: skip
    """For so few rows that reading the weight is most of the cost.

    `scales` is `ThinProduct`'s, with its `scaled_depth`.
    """
    tile, columns = processor().thin_tile, weight.across
    unit, most = tile[1], _COLUMNS_OF_DOTS
    if not weight.kind.dense_in_depth:
        unit, most = LANES * math.lcm(tile[1], weight.kind.runs or 1), _COLUMNS_OF_ROWS
    parts = -(-columns // most)
    parts += parts % 2 * (groups is None)  # for two threads
    share = -(-columns // (parts * unit)) * unit
    tasks = -(-columns // share) * (1 if groups is None else len(groups))
    words = ThinProduct(
        left, weight.start, out, 0 if groups is None else groups, scales[0], scales[1], rows,
        columns, weight.depth, weight.line, weight.step, share,
    )  # fmt: skip
    routine = Routine("thin_product", (weight.kind, bool(scales[1]), is_exact, tile))
    work = max(rows, 4) * weight.depth * columns
    return Call(routine, words, tasks, threads_for(work, _THIN_WORK_FOR_A_THREAD, tasks))
