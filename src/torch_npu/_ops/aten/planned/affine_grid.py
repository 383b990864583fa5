"""The sampling grid of an affine map, without ATen's base grid and batched product.

A row of the grid holds W points of 2 or 3 coordinates. It is treated as one flat run, in which
each entry is a constant plus a slope times the row's height (and another times its depth).
"""

from collections.abc import Sequence

import torch

from torch_npu._chips import rules
from torch_npu._kernels.geometry import Operand
from torch_npu._kernels.plan import Plan, Results, Sum
from torch_npu._kernels.tracing import Value, fma
from torch_npu._ops.library import AUTOGRAD_KEY, aten
from torch_npu._ops.planning import plans, share_a_float_type


def _affine(constant: Value, *slopes_and_positions: Value) -> Value:
    for slope, position in zip(slopes_and_positions[::2], slopes_and_positions[1::2], strict=True):
        constant = fma(slope, position, constant)
    return constant


def _first_row(constant: Value, x_slope: Value, x: Value, *slopes: Value) -> tuple[Value, ...]:
    return (fma(x_slope, x, constant), *slopes)


def _moments(grad: Value, *positions: Value) -> tuple[Value, ...]:
    return (grad, *(grad * position for position in positions))


def _moments_along_row(total: Value, x: Value, *others: Value) -> tuple[Value, ...]:
    return (total * x, *others, total)


def _positions(plan: Plan, size: Sequence[int], align_corners: bool) -> list[Operand]:
    """x, y and perhaps z, each shaped to broadcast against the grid."""
    result = []
    for axis, n in enumerate(reversed(size[2:])):
        span = max(n - 1, 1) if align_corners else n
        table = plan.constant([(2 * i + 1 - n) / span for i in range(n)])
        result.append(table.unsqueeze(1, axis + 1))
    return result


def _grid_shape(size: Sequence[int]) -> tuple[int, ...] | None:
    valid = len(size) in (4, 5) and min(size) > 0
    return (size[0], *size[2:], len(size) - 2) if valid else None


def _rows(plan: Plan, grid: Sequence[int], dtypes: Sequence[torch.dtype]) -> list[Operand]:
    """Scratch space for one row of each grid in the batch."""
    return [plan.empty((grid[0], *[1] * (len(grid) - 3), *grid[-2:]), dtype) for dtype in dtypes]


def _columns(theta: Operand) -> list[Operand]:
    """The slopes along x, y and perhaps z, then the constant, shaped like `_rows`."""
    axes = theta.sizes[1]
    return [theta.select(2, column).unsqueeze(1, axes) for column in range(axes + 1)]


@plans("affine_grid_generator")
def _plan(plan: Plan, theta: Operand, size: list[int], align_corners: bool) -> Results:
    shape, axes = _grid_shape(size), len(size) - 2
    if not shape or not share_a_float_type(theta) or theta.sizes != (size[0], axes, axes + 1):
        return None
    x, *others = _positions(plan, size, align_corners)
    x_slope, *slopes, constant = _columns(theta)
    first, *steps = rows = _rows(plan, shape, [torch.float32] + [theta.dtype] * len(slopes))
    plan.map(_first_row, [constant, x_slope, x, *slopes], rows)
    grid = plan.empty(shape, theta.dtype)
    pairs = [operand for pair in zip(steps, others, strict=True) for operand in pair]
    plan.map(_affine, [first, *pairs], [grid])
    return grid


@plans("affine_grid_generator_backward")
def _plan_backward(plan: Plan, grad: Operand, size: list[int], align_corners: bool) -> Results:
    shape, axes = _grid_shape(size), len(size) - 2
    if not shape or not share_a_float_type(grad) or grad.sizes != shape:
        return None
    x, *others = _positions(plan, size, align_corners)
    total, *moments = rows = _rows(plan, shape, [torch.float32] * axes)
    plan.map(_moments, [grad, *others], [Sum(row) for row in rows])
    result = plan.empty((size[0], axes, axes + 1), grad.dtype)
    plan.map(_moments_along_row, [total, x, *moments], [Sum(c) for c in _columns(result)])
    return result


def _backward_with_autograd(
    keys: torch.DispatchKeySet, grad: torch.Tensor, size: list[int], align_corners: bool
) -> torch.Tensor:
    """PyTorch has no derivative for this operator: it differentiates its composite instead."""
    op = torch.ops.aten.affine_grid_generator_backward.default
    rules.limit(
        len(size) == 4,
        "AffineGridGeneratorBackward needs 4d (spatial) input. The chip has no gradient for "
        f"size {list(size)}; NPU_EMULATOR_CHIP=generic computes it.",
    )
    if (
        (grad.requires_grad and torch.is_grad_enabled())
        or torch.autograd.forward_ad._current_level >= 0
        or keys.has(torch.DispatchKey.Python)
    ):
        composite = torch.DispatchKey.CompositeImplicitAutograd
        return op._op_dk(composite, grad, size, align_corners)
    return op.redispatch(keys & torch._C._after_autograd_keyset, grad, size, align_corners)


def register() -> None:
    aten.impl(
        "affine_grid_generator_backward", _backward_with_autograd, AUTOGRAD_KEY, with_keyset=True
    )
