"""Booleans packed eight to a byte, lowest bit first, and the signs of floats packed that way."""

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.registry import operator


def pack_bits(flags: Tensor, filler: int = 0) -> Tensor:
    flat = torch.constant_pad_nd(flags.flatten().to(torch.uint8), (0, -flags.numel() % 8), filler)
    return (flat.unflatten(0, (flat.shape[0] // 8, 8)) * _places(flat)).sum(1, dtype=torch.uint8)


def unpack_bits(packed: Tensor) -> Tensor:
    return (packed.flatten()[:, None] & _places(packed)).flatten() != 0


def _places(like: Tensor) -> Tensor:
    return (2 ** torch.arange(8, device=like.device)).to(torch.uint8)


def _in_rows(flat: Tensor, rows: int) -> Tensor:
    checks.require(
        rows > 0 and flat.shape[0] % rows == 0,
        f"size is {rows}, but it must divide the {flat.shape[0]} elements of the result.",
    )
    return flat.reshape(rows, flat.shape[0] // rows)


@operator("npu_sign_bits_pack(Tensor self, int size) -> Tensor")
def sign_bits_pack(x: Tensor, rows: int) -> Tensor:
    checks.require_rank("self", x, 1)
    checks.limit_dtype(checks.OLDER_FLOATS, self=x)
    return _in_rows(pack_bits(~(x < 0)), rows)


@operator("npu_sign_bits_unpack(Tensor input, int size, ScalarType dtype) -> Tensor")
def sign_bits_unpack(packed: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    checks.require_rank("input", packed, 1)
    checks.require(packed.dtype == torch.uint8, f"input has dtype {packed.dtype}, not uint8.")
    checks.limit_choice("dtype", dtype, checks.OLDER_FLOATS)
    return _in_rows(unpack_bits(packed).to(dtype) * 2 - 1, rows)
