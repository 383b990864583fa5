"""Fused operators beside their formulas in eager PyTorch and under Inductor."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_npu
from benchmarks.networks import rotate
from benchmarks.timing import Row, best_times, check, dtype_name, passes

Function = Callable[..., Any]


def _rms_norm(x: Tensor, gamma: Tensor) -> Tensor:
    wide = x.float()
    return gamma * (wide * wide.pow(2).mean(-1, True).add(1e-6).rsqrt()).to(x.dtype)


def _add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
    total = x1 + x2
    return _rms_norm(total, gamma), total


def _swiglu(x: Tensor) -> Tensor:
    gate, linear = x.chunk(2, -1)
    return F.silu(gate) * linear


def _operators(dtype: torch.dtype) -> dict[str, tuple[Function, Function, list[Tensor]]]:
    def normal(*shape: int) -> Tensor:
        return torch.randn(shape).to(dtype).requires_grad_()

    x, gamma = normal(2048, 4096), normal(4096)
    logits, target = normal(512, 16384), torch.randint(16384, (512,))
    angles = [normal(1, 2048, 1, 128) for _ in range(2)]
    return {
        "rms_norm": (lambda *a: torch_npu.npu_rms_norm(*a)[0], _rms_norm, [x, gamma]),
        # The vendor gives this one no gradient.
        "add_rms_norm": (
            lambda *a: torch_npu.npu_add_rms_norm(*a)[::2],
            _add_rms_norm,
            [x.detach(), normal(*x.shape).detach(), gamma.detach()],
        ),
        "cross_entropy": (
            lambda *a: torch_npu.npu_cross_entropy_loss(*a)[0].squeeze(),
            F.cross_entropy,
            [logits, target],
        ),
        "swiglu": (torch_npu.npu_swiglu, _swiglu, [x]),
        "rotary_mul": (torch_npu.npu_rotary_mul, rotate, [normal(1, 2048, 32, 128), *angles]),
    }


def run() -> Iterator[Row]:
    for dtype in (torch.float32, torch.bfloat16):
        for name, (ours, formula, inputs) in _operators(dtype).items():
            torch.compiler.reset()
            runs = {
                "npu": passes(ours, inputs, "npu"),
                "aten": passes(formula, inputs, "cpu"),
                "inductor": passes(torch.compile(formula), inputs, "cpu"),
            }
            wide = [t.float() if t.is_floating_point() else t for t in inputs]
            for direction, exact in passes(formula, wide, "cpu").items():
                case = f"{name} {direction} {dtype_name(dtype)}"
                check(case, runs["npu"][direction](), exact())
                yield Row(case, best_times({who: both[direction] for who, both in runs.items()}))
