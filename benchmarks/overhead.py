"""Operators on a 4x4 tensor, where only the cost of a call shows."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.timing import ENGINE, Row, best_times, check

_OPERATORS = {
    "add": lambda x: x + x,
    "mul_": lambda x: x.mul_(1),
    "matmul": lambda x: x @ x,
    "sum": torch.sum,
    "softmax": lambda x: x.softmax(-1),
    "silu": F.silu,
    "half": torch.Tensor.half,
    "view": lambda x: x.view(16),
}


def run() -> Iterator[Row]:
    x = torch.randn(4, 4, device=ENGINE)
    for name, operator in _OPERATORS.items():
        contenders = {"npu": partial(operator, x.npu()), "aten": partial(operator, x)}
        check(name, *(call() for call in contenders.values()))
        yield Row(f"{name} 4x4", best_times(contenders, 15, 2000))
