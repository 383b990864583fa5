"""assertRtolEqual gives the verdicts that a suite gets on Ascend, blind spots included."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_npu.testing import testcase

check = testcase.TestCase().assertRtolEqual
NAN, INF = float("nan"), float("inf")


def with_outliers(size, count, dtype):
    wrong = np.ones(size, dtype)
    wrong[:count] = INF
    return np.ones(size, dtype), wrong


def bf16(*values):
    return torch.tensor(values, dtype=torch.bfloat16)


PASSING = {
    "one outlier in 10,000": with_outliers(10_000, 1, np.float32),
    "one half outlier in 1,000": with_outliers(1000, 1, np.float16),
    "absolute bound": (np.float32([4e-5]), np.float32([-4e-5])),
    "relative bound": (np.float32([1e6]), np.float32([1e6 + 50])),
    "large integers": (np.int32([20_000]), np.int32([20_001])),
    "int8 wraps": (np.int8([0]), np.int8([-128])),
    "shorter sequence": ([1.0, 2.0], [1.0]),
    "sequence and tensor": ([1, 2], torch.tensor([1.0, 2.0])),
    "tensor and sequence": (torch.tensor([1.0, 2.0], requires_grad=True), (1, 2)),
    "equal NaNs and infinities": (np.float32([NAN, INF, -INF]), np.float32([NAN, INF, -INF])),
    "0-dim NaNs": (torch.tensor(NAN), torch.tensor(NAN)),
    "empty": (torch.empty(0, 3), torch.empty(0, 3)),
    "bfloat16": (bf16(1, INF), bf16(1, INF)),
    "NumPy scalar and array": (np.float32(1), np.array(1, np.float32)),
    "different strides": (np.arange(6.0).reshape(2, 3).T, np.arange(6.0).reshape(2, 3).T.copy()),
}
FAILING = {
    "two outliers in 10,000": (*with_outliers(10_000, 2, np.float32), "result error: 2 of 10000"),
    "two half outliers": (*with_outliers(1000, 2, np.float16), "result error: 2 of 1000"),
    "bounds counted apart": (np.float32([1e-6, 1e6]), np.float32([2e-6, 1e6 + 1]), "result error"),
    "NaNs miss the relative bound": (np.float32([NAN, 1e6]), np.float32([NAN, 1e6 + 1]), "result"),
    "lone NaN": (np.ones(10**5), np.r_[np.ones(10**5 - 1), NAN], r"NaN .* \(99999,\)"),
    "opposite infinities": (INF, -INF, "result error"),
    "bool": (np.zeros(10**5, bool), np.arange(10**5) == 7, r"result error: 1 of .* \(7,\)"),
    "uint16": (np.uint16([1]), np.uint16([3]), "1 against 3"),
    "bfloat16 outlier": (bf16(*[1] * 5000), bf16(2, *[1] * 4999), "result error: 1 of 5000"),
    "bfloat16 NaN": (bf16(NAN), bf16(NAN), "result error"),
    "shape": (np.ones(2), np.ones((2, 1)), r"shape error: \(2,\) against \(2, 1\)"),
    "dtype": (torch.ones(2), torch.ones(2).half(), "dtype error"),
    "int and float": (1, 1.0, "dtype error"),
    "tensor and array": (torch.ones(2), np.ones(2, np.float32), "dtype error"),
    "complex": (np.complex64([1]), np.complex64([1]), "required dtype"),
    "strings": ("a", "a", "cannot compare str"),
    "second item": ([1.0, 2.0], [1.0, 3.0], "in item 1"),
}


@pytest.mark.parametrize("name", PASSING)
def test_passes(name):
    assert check(*PASSING[name]) is None


@pytest.mark.parametrize("name", FAILING)
def test_fails(name):
    x, y, fragment = FAILING[name]
    with pytest.raises(AssertionError, match=fragment):
        check(x, y)


def test_failure_locates_the_worst_element_across_blocks():
    x = np.zeros((300, 1000), np.float32)
    y = x.copy()
    y[0, :50], y[250, 3] = 1, 7
    with pytest.raises(AssertionError) as caught:
        check(x, y, message="my note")
    expected = "51 of 300000 elements differ; the worst is at index (250, 3): 0.0 against 7.0"
    assert expected in str(caught.value)
    assert str(caught.value).endswith("my note")


@pytest.mark.parametrize(
    ("x", "y", "option"),
    [
        (1.0, 1.005, {"prec": 0.01}),
        (np.float16(1), np.float16(1.005), {"prec16": 0.01}),
        (bf16(1), bf16(1.01), {"prec16": 0.01}),
        (torch.ones(1).half(), torch.ones(1), {"auto_trans_dtype": True}),
    ],
)
def test_options_change_the_verdict(x, y, option):
    check(x, y, **option)
    with pytest.raises(AssertionError):
        check(x, y)


@given(
    st.sampled_from([np.float16, np.float32, np.float64, np.int8, np.uint8, np.int32]),
    st.sampled_from([1e-3, 0.05, 0.3]),
    st.lists(st.tuples(st.floats(0, 100), st.floats(0, 0.5) | st.just(0)), max_size=30),
)
def test_verdict_follows_the_documented_formula(dtype, p, pairs):
    x = np.array([value for value, _ in pairs]).astype(dtype)
    y = np.array([value + step for value, step in pairs]).astype(dtype)
    d = abs(y - x)
    share = d / (np.maximum(x, y) + (6e-8 if dtype is np.float16 else 1e-9))
    if min((d > p).sum(), (share > p).sum()) > len(pairs) * p:
        with pytest.raises(AssertionError, match="result error"):
            check(x, y, p, p)
    else:
        check(x, y, p, p)


def test_large_arrays_need_no_large_temporaries():
    x = np.ones(4_000_000, np.float32)
    y = x + np.float32(1e-6)
    tracemalloc.start()
    check(x, y)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 4
