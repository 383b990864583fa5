"""Counts the elements on which two tensors disagree, and words the result."""

import math
from collections.abc import Callable

import numpy as np
import torch

# Elements compared at a time: temporaries stay in cache however large the operands are.
BLOCK = 1 << 16


def describe_mismatch(
    first: torch.Tensor,
    second: torch.Tensor,
    misses: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
) -> str | None:
    """Say how many elements ``misses`` marks and where the worst is; None if it marks none.

    The tensors have one shape. ``misses`` gets matching 1-D CPU blocks and returns a mask. The
    worst element has the largest absolute difference, and a NaN difference counts as infinite.
    """
    left, right = _flat(first), _flat(second)
    count, worst, worst_gap = 0, 0, -1.0
    for start in range(0, left.numel(), BLOCK):
        a, b = left[start : start + BLOCK], right[start : start + BLOCK]
        marked = misses(a, b)
        if not marked.any():
            continue
        count += int(marked.sum())
        gaps = (widen(a) - widen(b)).abs().nan_to_num(nan=math.inf, posinf=math.inf)
        gap, position = gaps.masked_fill(~marked, -1.0).max(dim=0)
        if gap > worst_gap:
            worst, worst_gap = start + int(position), float(gap)
    if count == 0:
        return None
    index = tuple(int(i) for i in np.unravel_index(worst, tuple(first.shape)))
    return (
        f"{count} of {left.numel()} elements differ; the worst is at index {index}: "
        f"{left[worst].item()} against {right[worst].item()}"
    )


def widen(tensor: torch.Tensor) -> torch.Tensor:
    """Convert to float64, or to complex128."""
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
