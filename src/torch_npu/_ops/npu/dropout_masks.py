"""Dropout masks: one bit for each element, lowest bit first, set where the element is kept.

A mask depends only on its seed and offset, and any part of it can be made alone. So attention
never stores one, and its backward pass makes the same bits again.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_npu._core import native
from torch_npu._ops.define import ALL_CHIPS, checks, operator

_DRAWS_PER_COUNTER = 8  # Philox gives 256 bits at a time, and an element takes 32
_PIECE = 1 << 20  # elements made at a time; a multiple of 8
_OFFSET_STEP = 12  # what the vendor's operators add to the generator's offset


class MaskStream(NamedTuple):
    keep_prob: float
    seed: int
    offset: int

    def flags(self, start: int, count: int) -> np.ndarray:
        """Whether each of `count` elements, from `start` on, is kept."""
        counter, skipped = divmod(start, _DRAWS_PER_COUNTER)
        key = np.array([self.seed % 2**64, self.offset % 2**64], dtype=np.uint64)
        words = np.random.Philox(counter=counter, key=key).random_raw((skipped + count + 1) // 2)
        draws = words.view(np.uint32)[skipped : skipped + count]
        return draws >> 8 < round(self.keep_prob * 2**24)


def draw_seed_and_offset(device: int = -1) -> tuple[int, int]:
    """Take the next place in a device's random stream, as two signed 64-bit numbers."""
    generator = native.default_generator(device)
    seed, offset = generator.initial_seed(), generator.get_offset()
    generator.set_offset(offset + _OFFSET_STEP)
    return (seed + 2**63) % 2**64 - 2**63, offset


def _blank_mask(size: list[int], p: float, device: torch.device) -> Tensor:
    checks.require(0 <= p <= 1, f"dropout probability has to be between 0 and 1, but got {p}.")
    checks.require(all(n >= 0 for n in size), f"size is {size}, but none may be negative.")
    return torch.zeros((math.prod(size) + 127) // 128 * 16, dtype=torch.uint8, device=device)


def _fill(mask: Tensor, count: int, stream: MaskStream) -> Tensor:
    for start in range(0, count, _PIECE):
        packed = np.packbits(stream.flags(start, min(_PIECE, count - start)), bitorder="little")
        mask[start // 8 : start // 8 + len(packed)] = torch.from_numpy(packed)
    return mask


@operator(
    "_npu_dropout_gen_mask.Tensor(Tensor self, int[] size, float p, int seed, int offset, *, "
    "bool? parallel=True, bool? sync=None) -> Tensor",
    ALL_CHIPS,
    no_effect="parallel sync",
)
def seeded_mask(like: Tensor, size: list[int], p: float, seed: int, offset: int) -> Tensor:
    """The dropout mask of a seed and an offset, such as those that `npu_fusion_attention` returns.

        bit[i] = uniform(seed, offset, i) < 1 - p    set where element i is kept

    Args:
        self: gives the device.
        size: the shape of the tensor to be dropped.
        p: the probability of dropping an element, from 0 to 1.
        seed, offset: the place in the random stream.

    Returns:
        Flat uint8, lowest bit first, padded to a multiple of 16 bytes.

    Differences: the packing is the chip's, but the bits are not.

    Evidence: op-plugin's DropoutGenMaskKernelNpuOpApi.cpp.
    """
    mask = _blank_mask(size, p, like.device)
    if not checks.has_values(mask):
        return mask
    return _fill(mask, math.prod(size), MaskStream(1 - p, seed, offset))


@operator(
    "npu_dropout_gen_mask(int[] size, float p, *, ScalarType? dtype=None, Layout? layout=None, "
    "Device? device=None, bool? pin_memory=None) -> Tensor",
    ALL_CHIPS,
    on_npu=True,
    random=True,
    no_effect="dtype",
)
def drawn_mask(
    size: list[int],
    p: float,
    layout: torch.layout | None,
    device: torch.device | None,
    pin_memory: bool | None,
) -> Tensor:
    """A fresh dropout mask from the device's generator.

        bit[i] = uniform() < 1 - p    set where element i is kept

    Args:
        size: the shape of the tensor to be dropped.
        p: the probability of dropping an element, from 0 to 1.
        device: an npu. None means the current one.
        layout, pin_memory: a mask is always strided and unpinned.

    Returns:
        Flat uint8 whatever the `dtype`, lowest bit first, padded to a multiple of 16 bytes.

    Differences: the packing and the generator's step are the chip's, but the bits are not.

    Evidence: op-plugin's DropoutGenMaskKernelNpuOpApi.cpp.
    """
    device = device or torch.device("npu")
    checks.require(device.type in ("npu", "meta"), f"device is {device}, but it must be an npu.")
    checks.require(
        not pin_memory and layout in (None, torch.strided), "a mask is strided and unpinned."
    )
    mask = _blank_mask(size, p, device)
    if not checks.has_values(mask):
        return mask
    stream = MaskStream(1 - p, *draw_seed_and_offset(mask.device.index))
    return _fill(mask, math.prod(size), stream)
