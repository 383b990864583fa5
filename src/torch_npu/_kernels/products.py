"""Shares out a matrix product among the threads."""

import torch

from torch_npu._kernels.calls import Call, Strided
from torch_npu._kernels.processor import processor
from torch_npu._kernels.routines import LANES, Address, Factor, Product, Routine

_WORK_FOR_A_THREAD = 1 << 19  # multiplications


def _evenly(size: int, most: int, unit: int) -> int:
    """The length, in whole units, of the fewest equal parts that are at most that long."""
    return -(-size // (-(-size // most) * unit)) * unit


def needs_sums(depth: int, dtype: torch.dtype) -> bool:
    """Whether a result of this dtype needs float32 space of its own for partial sums."""
    return dtype != torch.float32 and depth > processor().tile.block_depth


def product(
    left: Strided, right: Strided, out: Strided, sums: Address = 0, bias: Address = 0,
    step: int = LANES,
) -> Call:  # fmt: skip
    """Each factor must be dense along its rows or its columns.

    `step` is the distance between the right one's runs of LANES elements along that dimension.
    """
    (rows, depth), columns, tile = left.sizes, right.sizes[1], processor().tile
    factors = Factor(left.dtype, left.strides[1] == 1), Factor(right.dtype, right.strides[1] != 1)
    words = Product(
        left.start, right.start, out.start, out.start if out.dtype == torch.float32 else sums, bias,
        rows, columns, depth,
        left.strides[not factors[0].dense_in_depth] * left.dtype.itemsize,
        right.strides[factors[1].dense_in_depth] * right.dtype.itemsize,
        step * right.dtype.itemsize,
        _evenly(columns, tile.block_columns, tile.columns),
        _evenly(depth, tile.block_depth, LANES),
    )  # fmt: skip
    tasks = -(-rows // tile.rows) * -(-columns // LANES)
    threads = max(min(rows * depth * columns // _WORK_FOR_A_THREAD, tasks), 1)
    return Call(Routine("product", (*factors, out.dtype, tile)), words, tasks, threads)
