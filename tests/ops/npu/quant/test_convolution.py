import pytest
import torch
import torch.nn.functional as F

import chips
import torch_npu
from ops.harness import check_registration
from torch_npu.emulator.testing import assert_close


def operands(channels=3, groups=1):
    x = torch.randint(-128, 128, (2, channels * groups, 7, 6), dtype=torch.int8)
    weight = torch.randint(-128, 128, (4, channels, 3, 2), dtype=torch.int8)
    scale = torch.tensor([1, 2, 3, 4]) / 4096
    return x, weight, scale, torch.randint(-999, 999, (4,), dtype=torch.int32)


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (200, 1), (2, 2)])
def test_equals_a_float64_convolution(channels, groups):
    x, weight, scale, bias = operands(channels, groups)
    padded = F.pad(x.double(), (2, 2, 1, 1), value=-7)
    sums = F.conv2d(padded, weight.double(), bias.double(), (2, 1), 0, (1, 2), groups)
    packed = torch_npu.npu_trans_quant_param(scale.npu())
    arguments = x.npu(), weight.npu(), packed, (2, 1), (1, 2), (1, 2), groups, -7
    with chips.chip("generic"):
        result = torch_npu.npu_quant_conv2d(*arguments, output_dtype=torch.half, bias=bias.npu())
    assert result.dtype == torch.half
    assert_close(result, sums * scale.view(4, 1, 1))


def test_registration():
    x, weight, scale, bias = operands()
    check_registration(
        torch_npu.npu_quant_conv2d, x, weight, scale, output_dtype=5, bias=bias, static=True
    )


def test_the_chip_takes_one_group_and_an_integer_bias():
    x, weight, scale, bias = (tensor.npu() for tensor in operands(groups=2))
    with pytest.raises(RuntimeError, match="groups is 2, but it must be 1"):
        torch_npu.npu_quant_conv2d(x, weight, scale, groups=2)
    with pytest.raises(RuntimeError, match="bias"):
        torch_npu.npu_quant_conv2d(x[:, :3], weight, scale, bias=bias.float())
