"""Products with weights as they are stored: narrow, packed as int4, or in FRACTAL_NZ's blocks.

These are for an operator's function, on engine tensors. Each gives None if the caller is to do it.
An operator's `blocked_arguments` come with no values, until `unpack` is asked for those it needs.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._core import native
from torch_npu._kernels import products
from torch_npu._kernels.calls import Strided, can_address
from torch_npu._kernels.plan import FLOATS
from torch_npu._kernels.processor import processor
from torch_npu._kernels.products import SMALLEST_WEIGHT, Matrix
from torch_npu._kernels.routines import LANES, THIN_LEVELS

MOST_THIN_ROWS = 64
_ROWS_BESIDE_VNNI = 8
_INTEGERS = (torch.int8, torch.int32)
_EXACT_DEPTH = 1024 * LANES  # the sums of a lane stay within float32's 24 bits


def unpack(weight: Tensor) -> Tensor:
    """Give this view of a blocked argument its values. Any other tensor has them."""
    if type(weight) is Tensor:
        native.unpack_blocks(weight)
    return weight


def _stored(x: Tensor, weight: Tensor) -> tuple[Matrix, int] | None:
    """The first matrix of a weight or a stack, and the bytes from each to the next."""
    if not (processor().runs_tiles and can_address(x) and can_address(weight) and x.dim() == 2):
        return None
    if not (x.numel() and weight.numel() and weight.dtype in (*FLOATS, *_INTEGERS)):
        return None
    first = Strided(weight, weight.dtype, tuple(weight.shape[-2:]), weight.stride()[-2:])
    pitch, layout = weight.stride(0) if weight.dim() > 2 else 0, None
    if blocks := native.blocks_of(weight):
        (address, layout), offset = blocks, weight.storage_offset()
        sizes, count = tuple(layout.sizes[-2:]), math.prod(layout.sizes[-2:])
        is_whole = first[2:] in ((sizes, (sizes[-1], 1)), (sizes[::-1], (1, sizes[-1])))
        if not is_whole or offset % count or pitch % count or layout.itemsize != weight.itemsize:
            return None
        padded = layout.strides[-1] * -(-sizes[-1] // layout.block)
        first = first._replace(start=address + offset // count * padded * weight.itemsize)
        pitch = pitch // count * padded
    matrix = Matrix.of(first, 0, layout)
    if not matrix or matrix.depth != x.shape[1] or matrix.depth * matrix.across < SMALLEST_WEIGHT:
        return None
    return matrix, pitch * weight.itemsize


def _wide(x: Tensor) -> Tensor:
    return x.float().contiguous()


def _matrix(x: Tensor, weight: Tensor) -> Matrix | None:
    found = _stored(x, weight) if weight.dim() == 2 else None
    return found[0] if found else None


def multiply(x: Tensor, weight: Tensor) -> Tensor | None:
    """`x @ weight` in float32."""
    if x.dtype not in FLOATS or not (matrix := _matrix(x, weight)):
        return None
    out, left = x.new_empty(len(x), matrix.across, dtype=torch.float32), _wide(x)
    if len(x) <= processor().thin_rows and matrix.suits_thin:
        call = products.thin_product(left, matrix, out, len(x))
    elif weight.dtype == torch.float32 and not processor().is_tuned:
        return None
    else:
        rows = Matrix.of(Strided(left, left.dtype, tuple(left.shape), (matrix.depth, 1)), 1)
        assert rows
        call = products.product(rows, matrix, out, out.dtype)
    return out if call.run() else None


def multiply_scaled(x: Tensor, weight: Tensor, scales: Tensor, group: int) -> Tensor | None:
    """The same, where each row of the float32 `scales` serves `group` rows of the weight."""
    matrix = _matrix(x, weight) if x.dtype in FLOATS and can_address(scales) else None
    if not (matrix and matrix.suits_thin) or len(x) > MOST_THIN_ROWS or group % THIN_LEVELS:
        return None
    if (scales.dtype, scales.shape) != (torch.float32, (-(-matrix.depth // group), matrix.across)):
        return None
    out = x.new_empty(len(x), matrix.across, dtype=torch.float32)
    call = products.thin_product(_wide(x), matrix, out, len(x), scales=(scales.contiguous(), group))
    return out if call.run() else None


def multiply_exactly(x: Tensor, weight: Tensor) -> Tensor | None:
    """`x @ weight` in int32, for a few rows of values of int8's size."""
    most = _ROWS_BESIDE_VNNI if processor().has_int8 else processor().thin_rows
    matrix = _matrix(x, weight) if x.shape[0] <= most and weight.dtype == torch.int8 else None
    if not (matrix and matrix.suits_thin) or matrix.depth > _EXACT_DEPTH:
        return None
    out = x.new_empty(len(x), matrix.across, dtype=torch.int32)
    return (
        out if products.thin_product(_wide(x), matrix, out, len(x), is_exact=True).run() else None
    )


def multiply_groups(x: Tensor, stack: Tensor, groups: Sequence[tuple[int, slice]]) -> Tensor | None:
    """`multiply` for groups of rows, each with its own matrix. Other rows come out as zeros."""
    if x.dtype not in FLOATS or not groups or not (found := _stored(x, stack)):
        return None
    matrix, pitch = found
    table = [(rows.start, rows.stop - rows.start, index * pitch) for index, rows in groups]
    if not matrix.suits_thin or sum(rows for _, rows, _ in table) > MOST_THIN_ROWS * len(table):
        return None
    out = x.new_zeros(len(x), matrix.across, dtype=torch.float32)
    call = products.thin_product(_wide(x), matrix, out, len(x), torch.tensor(table, device="cpu"))
    return out if call.run() else None
