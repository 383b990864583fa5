"""Matrix products, on factors that are read where they lie.

A few rows times a half-precision weight, as in decoding, should run at the speed of memory. Larger
products widen their factors a block at a time, where ATen would need float32 copies of both.
"""

import torch

from torch_npu._kernels import products, thin
from torch_npu._kernels.calls import Strided
from torch_npu._kernels.copy import same
from torch_npu._kernels.geometry import Operand, broadcast_shape, dense_strides
from torch_npu._kernels.plan import Plan, Results
from torch_npu._kernels.processor import processor
from torch_npu._kernels.routines import LANES
from torch_npu._kernels.tracing import Number, Value, row_sum
from torch_npu._ops.planning import plans, share_a_float_type

_SMALLEST_MATRIX = 1 << 14  # elements
_FEW_ROWS = 4
_NARROWEST = 32
_LEAST_WORK = 1 << 22  # multiplications


def suits_tiles(dtype: torch.dtype) -> bool:
    """Not where the processor multiplies the dtype itself, which only ATen makes use of."""
    return processor().runs_tiles and not (dtype == torch.bfloat16 and processor().has_bfloat16)


def multiply(
    plan: Plan, left: Operand, right: Operand, out: Operand | None = None,
    bias: Operand | None = None, step: int = LANES,
) -> Operand:  # fmt: skip
    """`out` is contiguous, and by default new and float32. `bias` is a contiguous float32 row."""
    shape = left.sizes[0], right.sizes[1]
    out = out or plan.empty(shape, torch.float32)
    sums = plan.empty(shape, torch.float32) if products.needs_sums(left.sizes[1], out.dtype) else 0
    factors = Strided.of(left), Strided.of(right)
    plan.call(products.product(*factors, Strided.of(out), sums, bias or 0, step))
    return out


def add(total: Value, bias: Value) -> Value:
    return total + bias


def finish(plan: Plan, total: Operand, bias: Operand | None, result: Operand) -> Operand:
    """Add any bias to a float32 product, and round it once into `result`, which may be itself."""
    if bias:
        plan.map(add, [total, bias], [result])
    elif result != total:
        plan.map(same, [total], [result])
    return result


def _dots(weight: Value, *rows: Value) -> tuple[Value, ...]:
    return tuple(row_sum(weight * row) for row in rows)


def _multiply_few_rows(plan: Plan, left: Operand, right: Operand) -> Operand:
    """Read each of the weight's columns once, for all the rows."""
    wide = plan.empty(left.sizes, torch.float32)
    plan.map(same, [left], [wide])
    result, rows = plan.empty((left.sizes[0], right.sizes[1]), torch.float32), range(left.sizes[0])
    weight = right.permute(1, 0)
    inputs = [weight, *(wide.select(0, row) for row in rows)]
    plan.map_rows(_dots, inputs, [result.select(0, row).unsqueeze(1) for row in rows])
    return result


def _as_it_lies(plan: Plan, right: Operand) -> tuple[Operand, int] | None:
    """With its strides within a block, and the distance between its runs of LANES elements."""
    if not (blocking := plan.blocking):
        return right, LANES
    layout = blocking.layout
    is_nz = (layout.blocked_dim, layout.block, layout.strides[0]) == (1, LANES, LANES)
    if not is_nz or list(blocking.slots) != [right.slot]:
        return None
    strides = (LANES, 1) if right.strides[1] == 1 else (1, LANES)
    return right.view(right.sizes, strides), layout.strides[1]


def _thin_weight(plan: Plan, rows: int, right: Operand, step: int) -> thin.Weight | None:
    suits = rows <= _FEW_ROWS or (rows <= processor().thin_rows and suits_tiles(right.dtype))
    return thin.Weight.of(right.dtype, right.sizes, right.strides, step) if suits else None


def _multiply_in_tiles(
    plan: Plan, left: Operand, right: Operand, bias: Operand | None, step: int
) -> Operand:
    result = plan.empty((left.sizes[0], right.sizes[1]), left.dtype)
    if bias and any(size > 1 for size in bias.sizes[:-1]):
        total = result if result.dtype == torch.float32 else None
        return finish(plan, multiply(plan, left, right, total, step=step), bias, result)
    row = bias and finish(plan, bias, None, plan.empty((1, right.sizes[1]), torch.float32))
    return multiply(plan, left, right, result, row, step)


def _multiply_thin(plan: Plan, left: Operand, right: Operand, weight: thin.Weight) -> Operand:
    wide = left
    if left.dtype != torch.float32 or left.strides != dense_strides(left.sizes):
        wide = plan.empty(left.sizes, torch.float32)
        plan.map(same, [left], [wide])
    result = plan.empty((left.sizes[0], weight.columns), torch.float32)
    plan.call(weight.product(wide, right, result, left.sizes[0]))
    return result


@plans("mm", smallest=_SMALLEST_MATRIX, reads_blocks=True)
def _plan(plan: Plan, left: Operand, right: Operand, bias: Operand | None = None) -> Results:
    if plan.on_gpu or not share_a_float_type(left, right, bias or left):
        return None
    if len(left.sizes) != 2 or len(right.sizes) != 2 or left.sizes[1] != right.sizes[0]:
        return None
    (rows, depth), columns = left.sizes, right.sizes[1]
    if bias and broadcast_shape(bias.sizes, (rows, columns)) != (rows, columns):
        return None
    if not (found := _as_it_lies(plan, right)):
        return None
    (right, step), half = found, left.dtype != torch.float32
    if weight := _thin_weight(plan, rows, right, step):
        total = _multiply_thin(plan, left, right, weight)
    elif (
        half
        and rows <= _FEW_ROWS
        and depth >= _NARROWEST
        and right.strides[0] == 1
        and not plan.blocking
    ):
        total = _multiply_few_rows(plan, left, right)
    elif (
        (
            suits_tiles(left.dtype)
            or (processor().runs_tiles and plan.blocking and rows <= thin.MOST_ROWS)
        )
        and min(depth, columns) >= _NARROWEST
        and (
            half or plan.blocking or (rows >= _NARROWEST and rows * depth * columns >= _LEAST_WORK)
        )
        and all(1 in matrix.strides for matrix in (left, right))
    ):
        return _multiply_in_tiles(plan, left, right, bias, step)
    else:
        return None
    return finish(plan, total, bias, plan.empty(total.sizes, left.dtype) if half else total)


@plans("addmm", smallest=_SMALLEST_MATRIX, reads_blocks=True)
def _plan_with_bias(
    plan: Plan, bias: Operand, left: Operand, right: Operand, beta: Number, alpha: Number
) -> Results:
    plain = beta == alpha == 1 and not isinstance(beta, bool) and not isinstance(alpha, bool)
    return _plan(plan, left, right, bias) if plain else None
