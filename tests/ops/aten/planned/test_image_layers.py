"""Batch normalisation and max pooling on our own kernels."""

import math

import pytest
import torch
import torch.nn.functional as F

from launches import cpu_engine_only, on_our_kernels
from torch_npu import Format
from torch_npu.emulator.testing import assert_close, assert_matches_cpu

pytestmark = cpu_engine_only


def normalise(x, weight, bias, mean, variance):
    return (
        F.batch_norm(x, mean, variance, weight, bias, training=True, momentum=0.3),
        mean,
        variance,
    )


def parameters(channels):
    return *(torch.randn(channels, requires_grad=True) for _ in range(2)), *torch.rand(2, channels)


@pytest.mark.parametrize("shape", [(5, 19, 31, 29), (1801, 37), (3, 1, 23_001), (33, 131, 4, 4)])
def test_batch_norm(shape):
    x, others = (torch.randn(shape) + 3).requires_grad_(), parameters(shape[1])
    with on_our_kernels("native_batch_norm", "native_batch_norm_backward"):
        assert_matches_cpu(normalise, x, *others, terms=x.numel())
    assert_matches_cpu(normalise, x, *others, gradients=False, formats=[None, Format.NC1HWC0])


def test_batch_norm_takes_half_precision_images_with_float32_parameters():
    x, others = torch.randn(5, 31, 29, 19).half().permute(0, 3, 1, 2), parameters(19)
    with on_our_kernels("native_batch_norm"):
        results = normalise(*(t.npu() for t in (x, *others)))
    assert results[0].is_contiguous()  # as on the chip
    for result, exact in zip(results, normalise(*(t.double() for t in (x, *others))), strict=True):
        assert_close(result, exact)


def test_a_large_mean_does_not_swamp_the_variance():
    x = torch.randn(4, 3, 80, 80) + 4096
    variance = normalise(*(t.npu() for t in (x, *parameters(3)[:2], *torch.zeros(2, 3))))[2]
    assert_close(variance, 0.3 * x.double().var((0, 2, 3)))


@pytest.mark.parametrize(
    ("window", "stride", "padding"), [(3, 2, 1), (2, None, 0), ((2, 3), (3, 1), (1, 0))]
)
def test_max_pool_with_ties_and_special_values(window, stride, padding):
    values = torch.tensor([-math.inf] * 20 + [-1.0, 0.5, 0.5, math.inf, math.nan, math.nan])
    x = values[torch.randint(len(values), (3, 7, 59, 61))]
    with on_our_kernels("max_pool2d_with_indices"):
        assert_matches_cpu(lambda x: F.max_pool2d_with_indices(x, window, stride, padding), x)
    x = torch.randn(x.shape, requires_grad=True)
    assert_matches_cpu(lambda x: F.max_pool2d(x, window, stride, padding), x)


def test_other_pools_are_left_to_aten():
    x = torch.randn(3, 7, 59, 61)
    with on_our_kernels(but_not=["max_pool2d_with_indices"]):
        assert_matches_cpu(lambda x: F.max_pool2d(x, 2, ceil_mode=True), x)
        assert_matches_cpu(lambda x: F.max_pool2d(x, 3, dilation=2), x)
        with pytest.raises(RuntimeError, match="pad should be at most half"):
            F.max_pool2d(x.npu(), 3, padding=2)
