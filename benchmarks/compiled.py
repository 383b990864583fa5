"""A chain of pointwise operators on npu, compiled and eager."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.timing import Row, best_times, check


def chain(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return ((x * y + 1).relu() * x - y).square() * 0.5 + x


def run() -> Iterator[Row]:
    compiled = torch.compile(chain, dynamic=False)
    for side in 1024, 2048:
        inputs = [torch.randn(side, side) for _ in range(2)]
        on_npu = [tensor.npu() for tensor in inputs]
        contenders = {"npu": partial(compiled, *on_npu), "eager npu": partial(chain, *on_npu)}
        case = f"8 pointwise operators {side}x{side}"
        check(case, contenders["npu"](), chain(*inputs))
        yield Row(case, best_times(contenders, 10, 5))
