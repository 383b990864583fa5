"""The fused operators that have kernels of our own, and those that we lack."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_npu
from launches import on_our_kernels
from torch_npu.emulator.testing import assert_matches_cpu

sizes = st.tuples(*map(st.sampled_from, [(1, 3), (1, 9, 70), (1, 4), (2, 34, 128)]))
floats = st.sampled_from([[torch.float32], [torch.float16], [torch.bfloat16]])
few = settings(max_examples=10)


def normal(*shape):
    return torch.randn(shape, requires_grad=True)


def either(ours, formula):
    return lambda *inputs: (ours if inputs[0].is_npu else formula)(*inputs)


@few
@given(sizes, floats)
def test_swiglu(shape, dtypes):
    def formula(x):
        gate, linear = x.chunk(2, -1)
        return F.silu(gate) * linear

    with on_our_kernels("npu_swiglu", "npu_swiglu_backward"):
        assert_matches_cpu(either(torch_npu.npu_swiglu, formula), normal(*shape), dtypes=dtypes)


@few
@given(sizes, floats, st.booleans())
def test_rotary_mul(shape, dtypes, heads_first):
    def formula(x, cos, sin):
        a, b = x.chunk(2, -1)
        return x * cos + torch.cat([-b, a], -1) * sin

    angles = (1, 1, *shape[2:]) if heads_first else (1, shape[1], 1, shape[3])
    inputs = normal(*shape), normal(*angles), normal(*angles)
    with on_our_kernels("npu_rotary_mul", "npu_rotary_mul_backward"):
        assert_matches_cpu(either(torch_npu.npu_rotary_mul, formula), *inputs, dtypes=dtypes)


@few
@given(sizes, floats, st.integers(1, 2))
def test_rms_norms(shape, dtypes, covered):
    def formula(x, gamma):
        return F.rms_norm(x, gamma.shape, gamma, 1e-6)

    norm = either(lambda x, gamma: torch_npu.npu_rms_norm(x, gamma)[0], formula)
    added = either(
        lambda *inputs: torch_npu.npu_add_rms_norm(*inputs)[::2],
        lambda a, b, gamma: (formula(a + b, gamma), a + b),
    )
    x, gamma = normal(*shape), normal(*shape[-covered:])
    with on_our_kernels("npu_rms_norm", "npu_rms_norm_backward", "npu_add_rms_norm"):
        assert_matches_cpu(norm, x, gamma, dtypes=dtypes, terms=x.numel())
        assert_matches_cpu(added, x, normal(*shape), gamma, dtypes=dtypes, gradients=False)


def test_an_operator_that_we_lack_raises_with_its_name():
    with pytest.raises(NotImplementedError, match="npu_mhc_post"):
        torch_npu.npu_mhc_post(torch.ones(1).npu())
    assert not hasattr(torch_npu, "npu_no_such_operator")
