"""Fused operators beside their formulas, eager and compiled, and the time to stream the bytes."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_npu
from benchmarks.families import Function, beside_peers, streams
from benchmarks.networks import rotate
from benchmarks.timing import Row

# What each pass must read and write, in multiples of the first input.
_TRAFFIC = {
    "rms_norm": (2, 3),
    "add_rms_norm": (4,),
    "cross_entropy": (2, 2),
    "swiglu": (1.5, 2.5),
    "rotary_mul": (2, 3),
}


def _rms_norm(x: Tensor, gamma: Tensor) -> Tensor:
    wide = x.float()
    return gamma * (wide * wide.pow(2).mean(-1, True).add(1e-6).rsqrt()).to(x.dtype)


def _add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
    total = x1 + x2
    return _rms_norm(total, gamma), total


def _swiglu(x: Tensor) -> Tensor:
    gate, linear = x.chunk(2, -1)
    return F.silu(gate) * linear


def operators(
    dtype: torch.dtype, scale: int = 1
) -> dict[str, tuple[Function, Function, list[Tensor]]]:
    def normal(*shape: int) -> Tensor:
        return torch.randn(shape).to(dtype).requires_grad_()

    tokens = 2048 * scale
    x, gamma = normal(tokens, 4096), normal(4096)
    logits, target = normal(tokens // 4, 16384), torch.randint(16384, (tokens // 4,))
    angles = [normal(1, tokens, 1, 128) for _ in range(2)]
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
        "rotary_mul": (torch_npu.npu_rotary_mul, rotate, [normal(1, tokens, 32, 128), *angles]),
    }


def run() -> Iterator[Row]:
    for dtype in (torch.float32, torch.bfloat16):
        for name, (ours, formula, inputs) in operators(dtype).items():
            limit = {
                direction: streams((int(inputs[0].numel() * traffic / 2),), dtype)[2]
                for direction, traffic in zip(("forward", "backward"), _TRAFFIC[name], strict=False)
            }
            yield from beside_peers(name, ours, formula, inputs, limit)
