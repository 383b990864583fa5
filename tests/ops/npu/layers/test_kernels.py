"""The fused operators that have kernels of our own, and those that we lack."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_npu
from launches import assert_same_bits_on_any_threads, cpu_engine_only, on_our_kernels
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


@cpu_engine_only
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


def test_rows_that_are_not_one_run_take_the_formula():
    def norm(x, gamma):
        x = x.transpose(1, 2)
        if x.is_npu:
            return torch_npu.npu_rms_norm(x, gamma)[0]
        return F.rms_norm(x, gamma.shape, gamma, 1e-6)

    with on_our_kernels(but_not=["npu_rms_norm"]):
        assert_matches_cpu(norm, normal(3, 4, 5), normal(5, 4), terms=3)


@cpu_engine_only
@settings(max_examples=20)
@given(
    st.tuples(st.sampled_from([1, 9, 70]), st.sampled_from([1, 7, 203, 1031])),
    floats,
    st.sampled_from(["mean", "sum", "none"]),
    st.booleans(),
    st.booleans(),
)
def test_cross_entropy(shape, dtypes, reduction, weighted, transposed):
    target, weight = torch.randint(shape[1], shape[:1]), torch.rand(shape[1]) + 0.5
    target[1::4] = -100

    def weights(x):
        return weight.to(x.device, torch.float32 if x.is_npu else x.dtype) if weighted else None

    def forward(x, target):
        x = x.T.contiguous().T if transposed else x
        if x.is_npu:
            return torch_npu.npu_cross_entropy_loss(x, target, weights(x), reduction)[:2]
        loss = F.cross_entropy(x, target, weights(x), reduction=reduction)
        return loss.reshape(-1), x.log_softmax(1)

    # The schema hands it rounded log-probabilities, so the reference starts from those too.
    def backward(seed, log_prob, target):
        if seed.is_npu:
            operator = torch.ops.npu.npu_cross_entropy_loss_backward
            return operator(seed, log_prob, target, weights(seed), reduction=reduction)
        loss = F.nll_loss(log_prob.requires_grad_(), target, weights(seed), reduction=reduction)
        (grad,) = torch.autograd.grad(loss.reshape(-1), log_prob, seed)
        return grad - log_prob.detach().exp() * grad.sum(1, keepdim=True)

    x, seed = normal(*shape), torch.randn(shape[0] if reduction == "none" else 1)
    with on_our_kernels("npu_cross_entropy_loss", "npu_cross_entropy_loss_backward"):
        assert_matches_cpu(forward, x, target, dtypes=dtypes, gradients=False)
        assert_matches_cpu(backward, seed, x.detach().log_softmax(1), target, dtypes=dtypes)


def test_rows_of_one_repeated_value():
    target = torch.tensor([3, 0, 69])

    def results(x, gamma):
        x, gamma = x.expand(3, 70), gamma.expand(70)
        if x.is_npu:
            loss, log_prob = torch_npu.npu_cross_entropy_loss(x, target.npu(), reduction="none")[:2]
            return torch_npu.npu_rms_norm(x, gamma)[0], loss, log_prob
        loss = F.cross_entropy(x, target, reduction="none")
        return F.rms_norm(x, [70], gamma, 1e-6), loss, x.detach().log_softmax(1)

    assert_matches_cpu(results, normal(3, 1), normal(1), dtypes=[torch.float32], terms=210)


def test_the_gradient_of_gamma_is_summed_across_tasks():
    norm = either(
        lambda x, gamma: torch_npu.npu_rms_norm(x, gamma)[0],
        lambda x, gamma: F.rms_norm(x, gamma.shape, gamma, 1e-6),
    )
    assert_matches_cpu(norm, normal(1031, 203), normal(203), terms=1031)


@pytest.mark.parametrize("bad", [-1, 7, 1 << 32])
def test_a_class_outside_the_range_is_refused(bad):
    scores, target = torch.ones(40, 7).npu(), torch.tensor([3] * 39 + [bad]).npu()
    with pytest.raises(RuntimeError, match=r"^npu_cross_entropy_loss: target must be from 0 to 6"):
        torch_npu.npu_cross_entropy_loss(scores, target, scores[0])
    with pytest.raises(RuntimeError, match=r"_backward: .* ignore_index \(-100\)"):
        torch.ops.npu.npu_cross_entropy_loss_backward(scores[0, :1], scores, target)


def test_a_batch_of_ignored_rows_has_no_mean_and_no_gradient():
    x = torch.randn(3, 70).npu().requires_grad_()
    loss = torch_npu.npu_cross_entropy_loss(x, torch.full((3,), -100).npu())[0]
    assert loss.isnan() and not torch.autograd.grad(loss, x)[0].any()


@cpu_engine_only
def test_the_thread_count_changes_no_bit():
    x, target = torch.randn(301, 1031).npu(), torch.randint(1031, (301,)).npu()

    def results():
        y, rstd = torch_npu.npu_rms_norm(x, x[0])
        gradients = torch.ops.npu.npu_rms_norm_backward(y, x, x[0], rstd)
        return y, *gradients, *torch_npu.npu_cross_entropy_loss(x, target)

    assert_same_bits_on_any_threads(results)


def test_an_operator_that_we_lack_raises_with_its_name():
    with pytest.raises(NotImplementedError, match="npu_mhc_post"):
        torch_npu.npu_mhc_post(torch.ones(1).npu())
    assert not hasattr(torch_npu, "npu_no_such_operator")
