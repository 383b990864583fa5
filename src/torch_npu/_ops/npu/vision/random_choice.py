"""Random subsets, and exponential noise."""

import math

import torch
from torch import Tensor

from torch_npu._ops.define import A2_A3, ALL_CHIPS, checks, operator
from torch_npu._ops.npu.legacy.masked_dropout import DRAWN

_CHOICE = "npu_random_choice_with_mask(Tensor x, int count=256, int seed=0, int seed2=0"
_SUB_SAMPLE = "npu_sub_sample(Tensor self, int per_images, float positive_fraction"


def _shuffled(chosen: Tensor, keys: Tensor) -> Tensor:
    """All flat indices: the chosen ones first, in the order of their keys from [0, 1)."""
    return keys.masked_fill(~chosen, 1).flatten().argsort()


def _draw_keys(x: Tensor) -> Tensor:
    return torch.rand(x.shape, dtype=torch.float32, device=x.device)


@operator(f"{DRAWN}::{_CHOICE}, *, Tensor? keys) -> (Tensor, Tensor)", ALL_CHIPS)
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


@operator(f"{_CHOICE}) -> (Tensor, Tensor)", ALL_CHIPS, composite=True)
def random_choice(x: Tensor, count: int, seed: int, seed2: int) -> tuple[Tensor, Tensor]:
    """The places of some true elements, in random order.

        places = shuffle(x.nonzero())[:count]

    Args:
        x: bool, with 1 to 5 dimensions.
        count: positive.
        seed, seed2: fix the choice. If both are 0, the device's generator makes it.

    Returns:
        places as (count, dimensions) in int32, padded with zeros, and a bool for each row that is
        real.

    Differences: the choice is not the chip's.

    Evidence: op-plugin's torch_npu-npu_random_choice_with_mask.md (beta) and
    RandomChoiceWithMaskKernelNpu.cpp.
    """
    keys = None if seed or seed2 else _draw_keys(x)
    return getattr(torch.ops, DRAWN).npu_random_choice_with_mask(x, count, seed, seed2, keys=keys)


@operator(f"{DRAWN}::{_SUB_SAMPLE}, Tensor keys) -> Tensor", ALL_CHIPS)
def _sub_sample(labels: Tensor, total: int, fraction: float, keys: Tensor) -> Tensor:
    checks.require_rank("self", labels, 1)
    checks.require(total >= 0, f"per_images is {total}, but it must not be negative.")
    checks.require(0 <= fraction <= 1, f"positive_fraction is {fraction}, not from 0 to 1.")
    checks.limit_dtype([torch.int32], self=labels)

    def some(chosen: Tensor, most: Tensor | int) -> Tensor:
        return chosen & (_shuffled(chosen, keys).argsort() < most)

    positive = some(labels > 0, int(total * fraction))
    return labels.where(positive | some(labels == 0, total - positive.sum()), -1)


@operator(f"{_SUB_SAMPLE}) -> Tensor", ALL_CHIPS, composite=True)
def sub_sample(labels: Tensor, total: int, fraction: float) -> Tensor:
    """Keeps a random sample of labels, and marks the others as ignored.

        keep up to int(per_images * positive_fraction) of the positive labels
        keep labels of 0 until there are per_images in all; the rest become -1

    Args:
        self: an int32 vector.
        per_images: how many labels to keep.
        positive_fraction: from 0 to 1.

    Returns:
        The new labels.

    Differences: the vendor gives no formula, so this one is a guess from the usual sampling of
    anchors.

    Evidence: op-plugin's SubSampleKernelNpu.cpp.
    """
    return getattr(torch.ops, DRAWN).npu_sub_sample(labels, total, fraction, _draw_keys(labels))


@operator(
    "npu_sim_exponential_(Tensor(a!) self, float lambd=1, *, Generator? generator=None)"
    " -> Tensor(a!)",
    A2_A3,
)
def exponential_(x: Tensor, rate: float, generator: torch.Generator | None) -> Tensor:
    """Fills a tensor with exponentially distributed numbers, in place.

        self = -log(1 - uniform()) / lambd

    Args:
        self: float16, bfloat16 or float32, with at most 8 dimensions.
        lambd: the rate, which is positive.
        generator: the source of randomness, or None for the device's.

    Returns:
        self.

    Differences: the numbers are not the chip's.

    Evidence: op-plugin's torch_npu-npu_sim_exponential_.md.
    """
    checks.require(rate > 0, f"lambd is {rate}, but it must be positive.")
    checks.limit_dtype(checks.FLOATS, self=x)
    checks.limit_rank("self", x, *range(9))
    return x.zero_() if math.isinf(rate) else x.exponential_(rate, generator=generator)
