import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_npu
from ops.harness import check_registration
from torch_npu._ops.npu.dropout_masks import MaskStream


def bits(mask):
    return np.unpackbits(mask.cpu().numpy(), bitorder="little")


def seeded(size, p, seed=1, offset=0):
    return torch_npu._npu_dropout_gen_mask(torch.empty(0).npu(), size, p, seed, offset)


@pytest.mark.parametrize("p", [0.0, 0.3, 1.0])
def test_the_share_that_is_kept(p):
    kept = bits(seeded([1100, 1001], p))
    assert len(kept) == 1_101_184
    assert not kept[1_101_100:].any()
    assert kept[:1_101_100].mean() == pytest.approx(1 - p, abs=5 * (p * (1 - p) / 1_101_100) ** 0.5)


def test_seed_and_offset_choose_the_mask():
    masks = [
        bits(seeded([256], 0.5, *state)).tobytes() for state in [(1, 0), (1, 0), (1, 4), (-2, 0)]
    ]
    assert masks[0] == masks[1]
    assert len(set(masks)) == 3
    check_registration(torch_npu._npu_dropout_gen_mask, torch.empty(2), [256], 0.5, 1, 0)


@given(st.integers(0, 100), st.integers(0, 100))
def test_any_part_can_be_made_alone(start, count):
    stream = MaskStream(0.5, 7, 8)
    assert np.array_equal(stream.flags(start, count), stream.flags(0, 200)[start : start + count])


def test_the_factory_follows_its_devices_generator():
    torch.npu.manual_seed_all(5)
    first, second = (torch_npu.npu_dropout_gen_mask([256], 0.5, device="npu:1") for _ in range(2))
    assert first.device == torch.device("npu:1")
    assert np.array_equal(bits(first), bits(seeded([256], 0.5, 5, 0)))
    assert not np.array_equal(bits(first), bits(second))
    assert np.array_equal(
        bits(first), bits(torch_npu.npu_dropout_gen_mask([256], 0.5, device="npu:0"))
    )
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        torch_npu.npu_dropout_gen_mask([256], 1.5, device="npu")
