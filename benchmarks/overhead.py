"""Operators on 4x4 tensors, where only the cost of a call shows."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.timing import ENGINE, Row, best_times, check

_OPERATORS = {
    "add": lambda x, y: x + y,
    "mul_": lambda x, y: x.mul_(1),
    "matmul": lambda x, y: x @ y,
    "sum": lambda x, y: x.sum(),
    "softmax": lambda x, y: x.softmax(-1),
    "silu": lambda x, y: F.silu(x),
    "half": lambda x, y: x.half(),
    "view": lambda x, y: x.view(16),
}


def run() -> Iterator[Row]:
    inputs = [torch.randn(4, 4, device=ENGINE) for _ in range(2)]
    moved = [tensor.npu() for tensor in inputs]
    for name, operator in _OPERATORS.items():
        contenders = {"npu": partial(operator, *moved), "aten": partial(operator, *inputs)}
        check(name, *(call() for call in contenders.values()))
        yield Row(f"{name} 4x4", best_times(contenders, 200, 500))
