"""The families on private formats, without unpacking."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from launches import assert_same_bits_on_any_threads, cpu_engine_only, on_our_kernels
from torch_npu import Format, get_npu_format, npu_format_cast
from torch_npu._core import native
from torch_npu.emulator.testing import assert_close, assert_matches_cpu

pytestmark = cpu_engine_only
aten = torch.ops.aten
RANKS = {
    Format.NC1HWC0: [2, 4],
    Format.FRACTAL_Z: [4],
    Format.FRACTAL_NZ: [2, 3],
    Format.FRACTAL_NZ_C0_4: [2],
    Format.NDC1HWC0: [5],
    Format.NDHWC: [5],
}
# Each takes three tensors of one shape and a weight for each channel.
CALLS = {
    "silu": lambda x, p, t, w: F.silu(x),
    "silu_": lambda x, p, t, w: F.silu(x, inplace=True),
    "silu_backward.grad_input": lambda x, p, t, w: aten.silu_backward(p, x, grad_input=t),
    "threshold": lambda x, p, t, w: F.threshold(x, 0.5, 7),
    "threshold_backward": lambda x, p, t, w: aten.threshold_backward(p, x, 0.5),
    "_prelu_kernel": lambda x, p, t, w: aten._prelu_kernel(x, w),
    "_prelu_kernel_backward": lambda x, p, t, w: prelu_backward(p, x, w),
    "binary_cross_entropy": lambda x, p, t, w: F.binary_cross_entropy(p, t, w),
    "binary_cross_entropy.out": lambda x, p, t, w: aten.binary_cross_entropy(p, t, w, 0, out=x),
    "binary_cross_entropy_backward": (
        lambda x, p, t, w: aten.binary_cross_entropy_backward(x, p, t, None, 0)
    ),
}


def prelu_backward(grad, x, weight):
    grad_x, grad_weight = aten._prelu_kernel_backward(grad, x, weight)
    return grad_x, grad_weight.sum_to_size(weight.shape)


@pytest.fixture(autouse=True)
def inheriting(monkeypatch):
    monkeypatch.setattr(native.chip, "allow_internal_format", True)


def compare(name, format, shape, dtype, **expectations):
    inputs = [torch.randn(shape), torch.rand(shape) * 0.9 + 0.05, torch.rand(shape)]
    inputs = [t.to(dtype) for t in (*inputs, torch.rand(shape[1], *[1] * (len(shape) - 2)))]
    blocked = [npu_format_cast(t.npu(), format) for t in inputs[:3]]
    with on_our_kernels(name, **expectations):
        results = CALLS[name](*blocked, inputs[3].npu())
    exact = CALLS[name](*(t.double() for t in inputs))
    if name == "_prelu_kernel_backward":
        assert_close(results[1], exact[1], terms=math.prod(shape))
        results, exact = results[0], exact[0]
    assert_close(results, exact)
    if results.dim():
        assert get_npu_format(results) == format
        with_zero_padding = npu_format_cast(results.cpu().npu(), format)
        assert torch.equal(*map(native.physical_bytes, (results, with_zero_padding)))


@st.composite
def layouts(draw):
    format = draw(st.sampled_from(sorted(RANKS)))
    rank = draw(st.sampled_from(RANKS[format]))
    sizes = st.lists(st.sampled_from([1, 3, 17, 32, 35]), min_size=rank, max_size=rank)
    return format, draw(sizes.filter(lambda shape: math.prod(shape) < 30_000))


@settings(max_examples=60)
@given(st.sampled_from(sorted(CALLS)), layouts(), st.sampled_from([torch.float32, torch.float16]))
def test_values_and_padding(name, layout, dtype):
    compare(name, *layout, dtype)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    ("format", "shape"),
    [(Format.NC1HWC0, (3, 35, 37, 41)), (Format.FRACTAL_NZ, (701, 131))],
    ids=str,
)
def test_nothing_is_unpacked(name, format, shape):
    compare(name, format, shape, torch.float32, but_not=["format transfer"])


def test_integers_keep_their_wider_blocks():
    x = torch.randint(-9, 9, (300, 70), dtype=torch.int8)
    blocked = npu_format_cast(x.npu(), Format.FRACTAL_NZ)
    with on_our_kernels("threshold", but_not=["format transfer"]):
        result = F.threshold(blocked, 2, 5)
    assert_close(result, F.threshold(x, 2, 5))


def test_results_stay_plain_unless_formats_are_inherited():
    x = npu_format_cast(torch.randn(2, 19, 3, 3).npu(), Format.NC1HWC0)
    inherited = F.silu(x)
    native.chip.allow_internal_format = False
    assert get_npu_format(F.silu(x)) == Format.NCHW
    assert torch.equal(F.silu(x), inherited)


def test_mixed_formats_and_views_are_unpacked():
    def backward(grad, x):
        if x.is_npu:
            grad = npu_format_cast(grad, Format.FRACTAL_Z)
        return aten.silu_backward(grad, x), F.silu(x[:, 1:]), F.silu(x.transpose(2, 3))

    inputs = torch.randn(2, 2, 19, 3, 3)
    assert_matches_cpu(backward, *inputs, formats=[None, Format.NC1HWC0])


def test_a_bad_probability_in_the_last_block_is_refused():
    p = torch.rand(2, 19, 3, 3)
    p[1, 18, 2, 2] = 2
    p = npu_format_cast(p.npu(), Format.NC1HWC0)
    with pytest.raises(RuntimeError, match="input should be between 0 and 1"):
        F.binary_cross_entropy(p, p.clamp(0, 1))


def test_the_thread_count_changes_no_bit():
    x = npu_format_cast(torch.rand(3, 35, 67, 71).npu(), Format.NC1HWC0)
    shifted, weight = x - 0.5, torch.rand(35, 1, 1).npu()
    assert_same_bits_on_any_threads(
        lambda: (F.binary_cross_entropy(x, x), *prelu_backward(x, shifted, weight))
    )
