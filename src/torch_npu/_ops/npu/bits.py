"""Booleans packed eight to a byte, lowest bit first, and the signs of floats packed that way."""

import torch
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, checks, operator


def pack_bits(flags: Tensor, filler: int = 0) -> Tensor:
    flat = torch.constant_pad_nd(flags.flatten().to(torch.uint8), (0, -flags.numel() % 8), filler)
    return (flat.unflatten(0, (flat.shape[0] // 8, 8)) * _places(flat)).sum(1, dtype=torch.uint8)


def unpack_bits(packed: Tensor) -> Tensor:
    return (packed.flatten()[:, None] & _places(packed)).flatten() != 0


def _places(like: Tensor) -> Tensor:
    return (2 ** torch.arange(8, device=like.device)).to(torch.uint8)


def _in_rows(flat: Tensor, rows: int) -> Tensor:
    checks.require_divides("size", rows, flat.shape[0], "the {} elements of the result")
    return flat.reshape(rows, flat.shape[0] // rows)


@operator("npu_sign_bits_pack(Tensor self, int size) -> Tensor", ALL_CHIPS)
def sign_bits_pack(x: Tensor, rows: int) -> Tensor:
    """Packs the signs of floats into bytes, the first in the lowest bit.

        bit[i] = 0 if self[i] < 0 else 1

    Args:
        self: a float16 or float32 vector. Bits past its end are 0.
        size: the number of rows of the result, which must divide its number of bytes.

    Returns:
        uint8, of shape (size, ceil(len(self) / 8) / size).

    Evidence: op-plugin's torch_npu-npu_sign_bits_pack.md (beta).
    """
    checks.require_rank("self", x, 1)
    checks.limit_dtype(checks.OLDER_FLOATS, self=x)
    return _in_rows(pack_bits(~(x < 0)), rows)


@operator("npu_sign_bits_unpack(Tensor input, int size, ScalarType dtype) -> Tensor", ALL_CHIPS)
def sign_bits_unpack(packed: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    """Turns each bit, from the lowest, into -1 or 1.

        y[i] = 2 * bit[i] - 1

    Args:
        input: a uint8 vector.
        size: the number of rows of the result, which must divide its number of elements.
        dtype: float16 or float32.

    Returns:
        y, of shape (size, 8 * len(input) / size).

    Evidence: op-plugin's torch_npu-npu_sign_bits_unpack.md (beta).
    """
    checks.require_rank("input", packed, 1)
    checks.require(packed.dtype == torch.uint8, f"input has dtype {packed.dtype}, not uint8.")
    checks.limit_choice("dtype", dtype, checks.OLDER_FLOATS)
    return _in_rows(unpack_bits(packed).to(dtype) * 2 - 1, rows)
