import copy
import math
import pickle

import pytest
import torch

import chips
from torch_npu import HiFloat8Tensor
from torch_npu.emulator.testing import assert_close


@pytest.fixture(autouse=True)
def generic():
    with chips.chip("generic"):
        yield


def rounded(x):
    """From the format's precision in each binade, with no look at its bits."""
    size = x.double().abs()
    power = size.log2().floor().clamp(min=-22)
    bits = sum((power.abs() <= reach).double() for reach in (3, 7, 15))
    unit = 2 ** (power - bits)
    size = (size / unit + 0.5).floor() * unit
    return torch.where(size > 2**15, math.inf, size) * x.sign()


def test_every_bfloat16_rounds_to_the_nearest_with_ties_away():
    x = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    x = x[x.isfinite()]
    assert torch.equal(HiFloat8Tensor.to_hifloat8(x).float().cpu().double(), rounded(x))


def test_bytes():
    values = torch.tensor([0, math.nan, math.inf, -math.inf, 1, -1.5, 2**15, 2**-22, 0.5])
    codes = [0x00, 0x80, 0x6F, 0xEF, 0x08, 0x8C, 0x6E, 0x01, 0x18]
    assert HiFloat8Tensor.to_hifloat8(values)._data.tolist() == codes
    every = HiFloat8Tensor(data=torch.arange(256).byte())
    assert HiFloat8Tensor.to_hifloat8(every.float())._data.tolist() == list(range(256))
    with pytest.raises(ValueError, match="8-bit"):
        HiFloat8Tensor(data=values)


def test_views_share_bytes_and_gradients_pass_straight_through():
    x = torch.randn(4, 6, device="npu", requires_grad=True)
    packed = HiFloat8Tensor.to_hifloat8(x)
    assert packed.view(-1)[6:]._data.data_ptr() == packed._data.data_ptr() + 6
    moved = packed.transpose(0, 1).reshape(3, 8).clone().contiguous()
    assert isinstance(moved, HiFloat8Tensor) and moved.half().dtype == torch.float16
    (moved.float().square().sum() + (packed * 3).sum()).backward()
    expected = rounded(x.detach().cpu())
    assert_close(moved.cpu(), expected.T.reshape(3, 8))
    assert_close(x.grad, 2 * expected + 3)


def test_writes_are_rounded_again():
    x = torch.randn(2, 8)
    packed = HiFloat8Tensor.to_hifloat8(x)
    assert packed.mul_(3) is packed
    packed[0] = x[1].npu()
    expected = torch.stack([rounded(x[1]), rounded(rounded(x[1]) * 3)])
    assert_close(torch.empty_like(x).copy_(packed), expected)
    packed.data = x.npu()
    for same in packed, pickle.loads(pickle.dumps(packed)), copy.deepcopy(packed):
        assert_close(same.to_dtype(torch.bfloat16).from_hifloat8(), rounded(x))


def test_an_a2_has_no_such_cast():
    with chips.chip("Ascend910B1"), pytest.raises(RuntimeError, match="Ascend 950"):
        HiFloat8Tensor.to_hifloat8(torch.ones(2))
