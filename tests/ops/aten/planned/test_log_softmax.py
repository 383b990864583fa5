import math

import pytest
import torch

from launches import cpu_engine_only, on_our_kernels
from torch_npu.emulator.testing import assert_matches_cpu

pytestmark = cpu_engine_only


@pytest.mark.parametrize("shape", [(70_001,), (3, 301, 75), (17, 4099)])
def test_values_and_gradients(shape):
    x = (5 * torch.randn(shape)).requires_grad_()
    with on_our_kernels("_log_softmax", "_log_softmax_backward_data"):
        assert_matches_cpu(lambda x: x.log_softmax(-1), x, dtypes=[torch.float32], terms=shape[-1])
    assert_matches_cpu(lambda x: x.log_softmax(-1), x.detach())


def test_rows_with_special_values():
    x = torch.randn(600, 131)
    x[0], x[1, 1:], x[2, 130], x[3, 7], x[4] = -math.inf, -math.inf, math.inf, math.nan, -6e4
    with on_our_kernels("_log_softmax"):
        assert_matches_cpu(lambda x: x.log_softmax(1), x)


def test_other_dimensions_are_left_to_aten():
    with on_our_kernels(but_not=["_log_softmax"]):
        assert_matches_cpu(lambda x: x.log_softmax(0), torch.randn(300, 300))
