"""Registers the ATen operators that run on our own kernels."""

from collections.abc import Callable
from typing import Any

from torch_npu._core import native
from torch_npu._kernels.geometry import Operand
from torch_npu._kernels.launcher import launcher
from torch_npu._kernels.plan import FLOATS, Plan, Planner
from torch_npu._ops.bridge import route

launchers: dict[str, native.Launcher] = {}  # each counts the calls that it served


def counted_launcher(name: str, planner: Planner, **options: Any) -> native.Launcher:
    launchers[name] = launcher(planner, **options)
    return launchers[name]


def plans(*names: str, smallest: int = 0, **options: Any) -> Callable[[Planner], Planner]:
    """Make the function the planner of these ATen operators. See `_kernels.launcher`.

    It is asked only about calls in which some tensor has `smallest` elements or more.
    """

    def register(planner: Planner) -> Planner:
        for name in names:
            chosen = counted_launcher(name, planner, **options)
            route(name, launcher=chosen, smallest_planned=smallest)
        return planner

    return register


def share_a_float_type(first: Operand, *others: Operand) -> bool:
    return first.dtype in FLOATS and all(other.dtype == first.dtype for other in others)


def output(
    plan: Plan, out: Operand | None, shape: tuple[int, ...] | None, *models: Operand
) -> Operand | None:
    """`out`, or a new tensor like the first of `models`.

    None if the inputs do not broadcast or `out` does not fit. ATen then raises, resizes or casts.
    """
    if shape is None:
        return None
    if out is None:
        return plan.empty(shape, models[0].dtype, *models)
    return out if (out.sizes, out.dtype) == (shape, models[0].dtype) else None
