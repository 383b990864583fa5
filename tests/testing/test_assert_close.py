"""The strict comparison of two tensors."""

import pytest
import torch

from torch_npu.emulator.testing import assert_close

NAN, INF = float("nan"), float("inf")
HALF, DOUBLE = torch.float16, torch.float64


def t(value, dtype=DOUBLE):
    return torch.tensor(value, dtype=dtype)


@pytest.mark.parametrize("dtype", [DOUBLE, torch.float32, HALF, torch.bfloat16, torch.complex64])
def test_rounding_passes_and_one_outlier_fails(dtype):
    wide = torch.complex128 if dtype.is_complex else DOUBLE
    expected = torch.randn(300, 400, dtype=wide)
    actual = expected.to(dtype, copy=True)
    assert_close(actual, expected)
    actual[299, 7] += 0.25
    with pytest.raises(AssertionError, match=r"1 of 120000 elements .* index \(299, 7\)"):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (t([NAN, INF, -INF], HALF), t([NAN, INF, -INF])),
        (t([INF, -INF], HALF), t([7e4, -7e4])),
        (t(complex(INF, 1), torch.complex64), t(complex(INF, 1), torch.complex128)),
        (t(3, torch.int32), t(3, torch.int64)),
        (t([], HALF), t([])),
    ],
)
def test_special_values_that_pass(actual, expected):
    assert assert_close(actual, expected) is None


@pytest.mark.parametrize(
    ("actual", "expected", "fragment"),
    [
        (t(NAN, HALF), t(1), "nan against 1"),
        (t(1, HALF), t(NAN), "1.0 against nan"),
        (t(65504, HALF), t(INF), "result error"),
        (t(INF, HALF), t(65504), "result error"),
        (t(-INF, HALF), t(7e4), "result error"),
        (t(2**60, torch.int64), t(2**60 + 1, torch.int64), "result error"),
        (t(True, torch.bool), t(False, torch.bool), "True against False"),
        (t([1]), t(1), "shape error"),
        (t(1, torch.int64), t(1), "dtype error"),
        (t(1), t(1, HALF), "less precise"),
    ],
)
def test_failures(actual, expected, fragment):
    with pytest.raises(AssertionError, match=fragment):
        assert_close(actual, expected)


def test_terms_widen_the_absolute_tolerance_by_their_root():
    assert_close(t(9e-5, torch.float32), t(0), terms=100)
    with pytest.raises(AssertionError):
        assert_close(t(9e-5, torch.float32), t(0), terms=64)


def test_bad_arguments():
    with pytest.raises(TypeError, match="two tensors"):
        assert_close(1.0, t(1))
    with pytest.raises(TypeError, match="no tolerance"):
        assert_close(t(1).to(torch.float8_e5m2), t(1))
    with pytest.raises(ValueError, match="terms"):
        assert_close(t(1), t(1), terms=-1)
