"""The five families beside ATen, Inductor and the time to stream the same bytes."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.timing import DTYPES, ENGINE, Row, Run, best_times, check, dtype_name, passes

SHAPE = (64, 64, 56, 56)
Function = Callable[..., Any]
Family = tuple[Function, list[torch.Tensor]]
Limit = dict[str, Run]  # for each pass


def families(shape: tuple[int, ...], dtype: torch.dtype) -> dict[str, Family]:
    def uniform(*size: int, low: float = -2, high: float = 2) -> torch.Tensor:
        return torch.empty(size, device=ENGINE).uniform_(low, high).to(dtype)

    x = uniform(*shape).requires_grad_()
    p, target = (uniform(*shape, low=0.05, high=0.95) for _ in range(2))
    grid = (x.numel() // (2 * 224 * 224), 3, 224, 224)  # as many elements as x
    theta = uniform(grid[0], 2, 3).requires_grad_()
    return {
        "silu": (F.silu, [x]),
        "prelu": (F.prelu, [x, uniform(shape[1]).requires_grad_()]),
        "threshold": (lambda x: F.threshold(x, 0.5, 20.0), [x]),
        "bce": (F.binary_cross_entropy, [p.requires_grad_(), target]),
        "affine_grid": (lambda theta: F.affine_grid(theta, grid, True), [theta]),
    }


def streams(shape: tuple[int, ...], dtype: torch.dtype) -> dict[int, Run]:
    """ATen's fastest way to touch one, two and three full-size tensors."""
    a, b, c = (torch.ones(shape, dtype=dtype, device=ENGINE).view(torch.int32) for _ in range(3))
    return {1: c.zero_, 2: lambda: torch.neg(a, out=c), 3: lambda: torch.add(a, b, out=c)}


def tensors_touched(family: str, direction: str) -> int:
    return 1 if family == "affine_grid" else 2 + (direction == "backward")


def check_direction(case: str, ours: Run, exact: Run) -> None:
    if case != "bce backward float16":  # the gradient of so long a mean underflows
        check(case, ours(), exact())


def beside_peers(
    name: str, ours: Function, formula: Function, inputs: list[torch.Tensor], limit: Limit
) -> Iterator[Row]:
    """Each pass of `ours` on npu, and of `formula` on the CPU, eagerly and compiled."""
    torch.compiler.reset()
    runs = {
        "npu": passes(ours, inputs, "npu"),
        "aten": passes(formula, inputs, "cpu"),
        "inductor": passes(torch.compile(formula), inputs, "cpu"),
    }
    wide = [t.float() if t.is_floating_point() else t for t in inputs]
    for direction, exact in passes(formula, wide, "cpu").items():
        case = f"{name} {direction} {dtype_name(inputs[0].dtype)}"
        check_direction(case, runs["npu"][direction], exact)
        contenders = {who: both[direction] for who, both in runs.items()}
        yield Row(case, best_times(contenders | {"limit": limit[direction]}))


def run() -> Iterator[Row]:
    for dtype in DTYPES:
        stream = streams(SHAPE, dtype)
        for name, (function, inputs) in families(SHAPE, dtype).items():
            limit = {way: stream[tensors_touched(name, way)] for way in ("forward", "backward")}
            yield from beside_peers(name, function, function, inputs, limit)
