"""Matrix products, on factors that are read where they lie.

A few rows times a weight, as in decoding, should run at the speed of memory. Larger products widen
their factors a block at a time, where ATen would need float32 copies of both.
"""

import torch

from torch_npu._kernels import products
from torch_npu._kernels.calls import Strided
from torch_npu._kernels.copy import same
from torch_npu._kernels.geometry import Operand, broadcast_shape, dense_strides
from torch_npu._kernels.plan import Plan, Results
from torch_npu._kernels.processor import processor
from torch_npu._kernels.products import SMALLEST_WEIGHT, Matrix
from torch_npu._kernels.tracing import Number, Value, row_sum
from torch_npu._kernels.weights import MOST_THIN_ROWS
from torch_npu._ops.planning import plans, share_a_float_type

_FEW_ROWS = 4
_NARROWEST = 32
_LEAST_WORK = 1 << 22  # multiplications


def suits_tiles(dtype: torch.dtype) -> bool:
    """Not where the processor multiplies the dtype itself, which only ATen makes use of."""
    if dtype == torch.float32:
        return processor().runs_tiles and processor().is_tuned
    return processor().runs_tiles and not (dtype == torch.bfloat16 and processor().has_bfloat16)


def multiply(
    plan: Plan, left: Operand | Matrix, right: Operand | Matrix, out: Operand | None = None,
    bias: Operand | None = None,
) -> Operand:  # fmt: skip
    """`out` is contiguous, and by default new and float32. `bias` is a contiguous float32 row.

    Each factor must be dense along its rows or its columns.
    """
    a = left if isinstance(left, Matrix) else Matrix.of(Strided.of(left), 1)
    b = right if isinstance(right, Matrix) else Matrix.of(Strided.of(right), 0)
    assert a and b
    shape = a.across, b.across
    out = out or plan.empty(shape, torch.float32)
    sums = plan.empty(shape, torch.float32) if products.needs_sums(a, out.dtype) else 0
    plan.call(products.product(a, b, out, out.dtype, sums, bias or 0))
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


def _wide(plan: Plan, x: Operand) -> Operand:
    if x.dtype == torch.float32 and x.strides == dense_strides(x.sizes):
        return x
    return finish(plan, x, None, plan.empty(x.sizes, torch.float32))


def _dots(weight: Value, *rows: Value) -> tuple[Value, ...]:
    return tuple(row_sum(weight * row) for row in rows)


def _multiply_few_rows(plan: Plan, left: Operand, right: Operand) -> Operand:
    """Read each of the weight's columns once, for all the rows. It runs on any processor."""
    wide = _wide(plan, left)
    result, rows = plan.empty((left.sizes[0], right.sizes[1]), torch.float32), range(left.sizes[0])
    inputs = [right.permute(1, 0), *(wide.select(0, row) for row in rows)]
    plan.map_rows(_dots, inputs, [result.select(0, row).unsqueeze(1) for row in rows])
    return result


def _multiply_thin(plan: Plan, left: Operand, weight: Matrix) -> Operand:
    result = plan.empty((left.sizes[0], weight.across), torch.float32)
    plan.call(products.thin_product(_wide(plan, left), weight, result, left.sizes[0]))
    return result


def _multiply_in_tiles(plan: Plan, left: Operand, weight: Matrix, bias: Operand | None) -> Operand:
    result = plan.empty((left.sizes[0], weight.across), left.dtype)
    if left.sizes[0] <= MOST_THIN_ROWS and weight.kind.dense_in_depth and not weight.kind.runs:
        # Transposing a few rows and their result costs less than transposing the weight.
        return finish(plan, multiply(plan, weight, left.permute(1, 0)).permute(1, 0), bias, result)
    if bias and any(size > 1 for size in bias.sizes[:-1]):
        total = result if result.dtype == torch.float32 else None
        return finish(plan, multiply(plan, left, weight, total), bias, result)
    row = bias and finish(plan, bias, None, plan.empty((1, weight.across), torch.float32))
    return multiply(plan, left, weight, result, row)


def _weight(plan: Plan, right: Operand) -> Matrix | None:
    if plan.blocking and list(plan.blocking.slots) != [right.slot]:
        return None
    return Matrix.of(Strided.of(right), 0, plan.blocking and plan.blocking.layout)


@plans("mm", smallest=SMALLEST_WEIGHT, reads_blocks=True)
def _plan(plan: Plan, left: Operand, right: Operand, bias: Operand | None = None) -> Results:
    if plan.on_gpu or not share_a_float_type(left, right, bias or left):
        return None
    if len(left.sizes) != 2 or len(right.sizes) != 2 or left.sizes[1] != right.sizes[0]:
        return None
    (rows, depth), columns = left.sizes, right.sizes[1]
    if bias and broadcast_shape(bias.sizes, (rows, columns)) != (rows, columns):
        return None
    if not (weight := _weight(plan, right)):
        return None
    half, is_blocked = left.dtype != torch.float32, bool(plan.blocking)
    # For a blocked weight, ATen's product starts with a copy.
    is_ours = suits_tiles(left.dtype) or (
        is_blocked and rows <= MOST_THIN_ROWS and processor().runs_tiles
    )
    is_few = half and rows <= _FEW_ROWS
    if weight.suits_thin and (is_few or (is_ours and rows <= processor().thin_rows)):
        total = _multiply_thin(plan, left, weight)
    elif is_few and depth >= _NARROWEST and right.strides[0] == 1 and not is_blocked:
        total = _multiply_few_rows(plan, left, right)
    elif (
        is_ours
        and min(depth, columns) >= _NARROWEST
        and (half or is_blocked or (rows >= _NARROWEST and rows * depth * columns >= _LEAST_WORK))
        and 1 in left.strides
    ):
        return _multiply_in_tiles(plan, left, weight, bias)
    else:
        return None
    return finish(plan, total, bias, plan.empty(total.sizes, left.dtype) if half else total)


@plans("addmm", smallest=SMALLEST_WEIGHT, reads_blocks=True)
def _plan_with_bias(
    plan: Plan, bias: Operand, left: Operand, right: Operand, beta: Number, alpha: Number
) -> Results:
    plain = beta == alpha == 1 and not isinstance(beta, bool) and not isinstance(alpha, bool)
    return _plan(plan, left, right, bias) if plain else None
