"""The five families beside ATen, Inductor and the time to stream the same bytes."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

from benchmarks.timing import DTYPES, ENGINE, Row, Run, best_times, check, dtype_name, passes

Family = tuple[Callable[..., torch.Tensor], list[torch.Tensor]]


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


def run(batch: int = 64, inductor: bool = True, calls: int = 1) -> Iterator[Row]:
    shape = (batch, 64, 56, 56)
    for dtype in DTYPES:
        stream = streams(shape, dtype)
        for name, (function, inputs) in families(shape, dtype).items():
            runs = {
                "npu": passes(function, inputs, "npu"),
                "aten": passes(function, inputs, ENGINE),
            }
            exact = passes(function, [t.float() for t in inputs], ENGINE)
            if inductor:
                torch.compiler.reset()
                runs["inductor"] = passes(torch.compile(function), inputs, ENGINE)
            for direction in exact:
                case = f"{name} {direction} {dtype_name(dtype)}"
                if case != "bce backward float16":  # its mean's gradient underflows
                    check(case, runs["npu"][direction](), exact[direction]())
                touched = 1 if name == "affine_grid" else 2 + (direction == "backward")
                contenders = {who: both[direction] for who, both in runs.items()}
                if ENGINE == "cpu":
                    yield Row(case, best_times(contenders | {"limit": stream[touched]}, 5, calls))
                else:  # the limit is a device copy's bandwidth
                    source, target = (torch.empty(shape, dtype=dtype, device=ENGINE) for _ in "ab")
                    contenders["limit"] = lambda a=target, b=source: a.copy_(b)
                    seconds = best_times(contenders, 5, calls)
                    yield Row(case, seconds | {"limit": seconds["limit"] * touched / 2})
