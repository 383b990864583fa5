"""Inputs and references that the tests of quantised operators share."""

import re
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

from ops.harness import check, to_npu
from torch_npu._chips.rules import Refusal


@dataclass
class Rounded:
    """A reference's result before it is rounded to `bits`-bit integers and, if 4, packed."""

    values: torch.Tensor
    bits: int = 8


def check_quantised(operator, reference, *args, **kwargs):
    """`check`, for a reference with `Rounded` results. Only a near tie may go either way."""
    expected = []

    def without_rounded(*args, **kwargs):
        expected.extend(pytree.tree_leaves(reference(*args, **kwargs)))
        return [... if isinstance(leaf, Rounded) else leaf for leaf in expected]

    results = check(operator, without_rounded, *args, **kwargs)
    for got, wanted in zip(pytree.tree_leaves(results), expected, strict=True):
        if isinstance(wanted, Rounded):
            assert wanted.bits == 4 or got.dtype == torch.int8
            got = unpack(got.cpu()) if wanted.bits == 4 else got.cpu()
            top = 2 ** (wanted.bits - 1)
            assert got.shape == wanted.values.shape
            assert (got - wanted.values.clamp(-top, top - 1)).abs().max() <= 0.5 + 1e-3
    return results


def by_row(values, bits=8):
    """Symmetric quantisation of each row, and the scales."""
    scale = values.abs().max(-1).values / (2 ** (bits - 1) - 1)
    return Rounded((values / scale[..., None]).nan_to_num(), bits), scale


def integers(*shape, bits=8):
    return torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, dtype=torch.int8)


def scales(*shape, dtype=torch.float32, size=1.0):
    """Positive values that fit the 19 bits of a packed scale."""
    return ((torch.rand(shape) + 0.5) * size).bfloat16().to(dtype)


def pack(values):
    """int4 values, eight to an int32."""
    nibbles = values.contiguous().numpy().astype(np.uint8) % 16
    return torch.from_numpy((nibbles[..., ::2] + 16 * nibbles[..., 1::2]).view(np.int32))


def unpack(packed):
    data = packed.contiguous().numpy().view(np.uint8).astype(np.int64)
    nibbles = np.stack([data % 16, data // 16], -1).reshape(*data.shape[:-1], -1)
    return torch.from_numpy(np.where(nibbles > 7, nibbles - 16, nibbles))


def packed_scales(scale):
    """float32 values in the low halves of int64 ones."""
    return torch.from_numpy(scale.float().numpy().view(np.uint32).astype(np.int64))


def constant(*results):
    """A reference that was worked out before the arguments were packed."""
    return lambda *_, **__: results


def refused(message, operator, *args, error=RuntimeError, **kwargs):
    args, kwargs = to_npu((args, kwargs))
    with pytest.raises(error, match=re.escape(message)) as caught:
        operator(*args, **kwargs)
    assert caught.type is (Refusal if error is RuntimeError else error)
