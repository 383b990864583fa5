"""Tests of Ascend code, with the emulator where a mock of `torch_npu` used to be.

A mock accepts any arguments and returns what the test tells it to:

    @mock.patch("torch_npu.npu_rms_norm", return_value=(torch.zeros(2, 8), None))
    def test_rms_norm(fake): ...

Without it, a test can check the numbers, and sees the calls that the chip would refuse.
Run this file with Python or with pytest.
"""

import unittest

import torch

import torch_npu
from torch_npu.emulator.testing import assert_close


def rms_norm(x: torch.Tensor, weight: torch.Tensor | None = None) -> torch.Tensor:
    """The code under test. It has a bug that the mock hid: the operator needs a weight."""
    return torch_npu.npu_rms_norm(x, weight, epsilon=1e-6)[0]


class RmsNormTest(unittest.TestCase):
    def test_matches_the_formula(self) -> None:
        x, weight = torch.randn(2, 8).half(), torch.randn(8).half()
        expected = torch.rms_norm(x.double(), [8], weight.double(), eps=1e-6)
        assert_close(rms_norm(x.npu(), weight.npu()), expected)

    def test_a_missing_weight_is_refused(self) -> None:
        with self.assertRaisesRegex(RuntimeError, "must be a tensor"):
            rms_norm(torch.ones(2, 8).npu())

    def test_cpu_tensors_are_refused(self) -> None:
        with self.assertRaisesRegex(NotImplementedError, "npu tensors only"):
            rms_norm(torch.ones(2, 8), torch.ones(8))


if __name__ == "__main__":
    unittest.main()
