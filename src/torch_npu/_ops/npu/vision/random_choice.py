"""Random subsets, and exponential noise."""

import math

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.legacy.masked_dropout import DRAWN

_CHOICE = "npu_random_choice_with_mask(Tensor x, int count=256, int seed=0, int seed2=0"
_SUB_SAMPLE = "npu_sub_sample(Tensor self, int per_images, float positive_fraction"


def _shuffled(chosen: Tensor, keys: Tensor) -> Tensor:
    """All flat indices: the chosen ones first, in the order of their keys from [0, 1)."""
    return keys.masked_fill(~chosen, 1).flatten().argsort()


def _draw_keys(x: Tensor) -> Tensor:
    return torch.rand(x.shape, dtype=torch.float32, device=x.device)


@operator(f"{DRAWN}::{_CHOICE}, *, Tensor? keys) -> (Tensor, Tensor)")
def _choose(
    x: Tensor, count: int, seed: int, seed2: int, keys: Tensor | None
) -> tuple[Tensor, Tensor]:
    checks.require(x.dtype == torch.bool, f"x has dtype {x.dtype}, but it must be bool.")
    checks.require(count > 0, f"count is {count}, but it must be positive.")
    checks.require(x.dim() > 0, "x must have at least one dimension.")
    checks.limit_rank("x", x, *range(1, 6))
    places = x.new_zeros(count, x.dim(), dtype=torch.int32)
    valid = torch.arange(count, device=x.device) < x.sum()
    if checks.has_values(x):
        if keys is None:
            generator = torch.Generator().manual_seed(hash((seed, seed2)))
            keys = torch.rand(x.shape, generator=generator, device="cpu").to(x.device)
        chosen = _shuffled(x, keys)[: int(valid.sum())]
        places[: len(chosen)] = torch.stack(torch.unravel_index(chosen, x.shape), dim=1)
    return places, valid


@operator(f"{_CHOICE}) -> (Tensor, Tensor)", composite=True)
def random_choice(x: Tensor, count: int, seed: int, seed2: int) -> tuple[Tensor, Tensor]:
    """The places of some true elements. Without a seed, the device's generator picks them."""
    keys = None if seed or seed2 else _draw_keys(x)
    return getattr(torch.ops, DRAWN).npu_random_choice_with_mask(x, count, seed, seed2, keys=keys)


@operator(f"{DRAWN}::{_SUB_SAMPLE}, Tensor keys) -> Tensor")
def _sub_sample(labels: Tensor, total: int, fraction: float, keys: Tensor) -> Tensor:
    checks.require_rank("self", labels, 1)
    checks.require(total >= 0, f"per_images is {total}, but it must not be negative.")
    checks.require(0 <= fraction <= 1, f"positive_fraction is {fraction}, not from 0 to 1.")
    checks.limit_dtype([torch.int32], self=labels)

    def some(chosen: Tensor, most: Tensor | int) -> Tensor:
        return chosen & (_shuffled(chosen, keys).argsort() < most)

    positive = some(labels > 0, int(total * fraction))
    return labels.where(positive | some(labels == 0, total - positive.sum()), -1)


@operator(f"{_SUB_SAMPLE}) -> Tensor", composite=True)
def sub_sample(labels: Tensor, total: int, fraction: float) -> Tensor:
    """Keep some positive labels, fill up with zero ones, and mark the rest as ignored (-1)."""
    return getattr(torch.ops, DRAWN).npu_sub_sample(labels, total, fraction, _draw_keys(labels))


@operator(
    "npu_sim_exponential_(Tensor(a!) self, float lambd=1, *, Generator? generator=None)"
    " -> Tensor(a!)"
)
def exponential_(x: Tensor, rate: float, generator: torch.Generator | None) -> Tensor:
    checks.require(rate > 0, f"lambd is {rate}, but it must be positive.")
    checks.limit_dtype(checks.FLOATS, self=x)
    checks.limit_rank("self", x, *range(9))
    return x.zero_() if math.isinf(rate) else x.exponential_(rate, generator=generator)
