"""The five families against float64, and proof that our kernels are what ran."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_npu
from chips import chip
from launches import assert_same_bits_on_any_threads, cpu_engine_only, on_our_kernels
from torch_npu.emulator.testing import assert_close, assert_matches_cpu

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
FORMATS = [torch_npu.Format[name] for name in ("NC1HWC0", "FRACTAL_Z", "FRACTAL_NZ")]
SPECIAL = [
    0.0,
    -0.0,
    math.inf,
    -math.inf,
    math.nan,
    1e-45,
    -1e-40,
    6e-8,
    20,
    -20,
    88.5,
    -88.5,
    3e38,
]
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def normal(*shape):
    return (3 * torch.randn(shape)).requires_grad_()


def probabilities(*shape):
    return torch.empty(shape).uniform_(0.02, 0.98)


shapes = st.lists(st.sampled_from([1, 2, 3, 8, 17, 40]), max_size=4).filter(
    lambda shape: math.prod(shape) < 50_000
)
VIEWS = {
    "plain": lambda x: x,
    "reversed": lambda x: x.permute(*reversed(range(x.dim()))) if x.dim() else x,
    "stepped": lambda x: x[..., ::2] if x.dim() else x,
    "shifted": lambda x: x[..., 1:] if x.dim() and x.shape[-1] > 1 else x,
}
views = st.sampled_from(sorted(VIEWS)).map(VIEWS.get)
floats = st.sampled_from(FLOATS).map(lambda dtype: [dtype])
few = settings(max_examples=30)


@few
@given(shapes, views, floats)
def test_silu(shape, view, dtypes):
    with on_our_kernels("silu", "silu_backward"):
        assert_matches_cpu(lambda x: F.silu(view(x)), normal(*shape), dtypes=dtypes)


@few
@given(shapes, views, floats)
def test_threshold(shape, view, dtypes):
    with on_our_kernels("threshold", "threshold_backward"):
        assert_matches_cpu(lambda x: F.threshold(view(x), 0.5, -7), normal(*shape), dtypes=dtypes)


@few
@given(shapes, views, floats, st.booleans())
def test_prelu(shape, view, dtypes, shared):
    x = normal(*shape)
    weight = normal(1 if shared or len(shape) < 2 else view(x).shape[1])
    with on_our_kernels("_prelu_kernel", "_prelu_kernel_backward"):
        assert_matches_cpu(
            lambda x, w: F.prelu(view(x), w), x, weight, dtypes=dtypes, terms=x.numel()
        )


@few
@given(shapes, views, floats, st.sampled_from(["none", "mean", "sum"]), st.integers(-1, 4))
def test_binary_cross_entropy(shape, view, dtypes, reduction, weight_from):
    p, target = probabilities(*shape).requires_grad_(), torch.rand(shape)
    weight = None if weight_from < 0 else torch.rand(view(p).shape[weight_from:])

    def loss(p, target, weight):
        return F.binary_cross_entropy(view(p), view(target), weight, reduction=reduction)

    with on_our_kernels("binary_cross_entropy", "binary_cross_entropy_backward"):
        assert_matches_cpu(loss, p, target, weight, dtypes=dtypes)


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@few
@given(st.lists(st.sampled_from([1, 2, 5, 19]), min_size=3, max_size=4), floats, st.booleans())
def test_affine_grid(sizes, dtypes, align_corners):
    size = (sizes[0], 3, *sizes[1:])
    theta = normal(sizes[0], len(sizes), len(sizes) - 1)
    with chip("generic"), on_our_kernels("affine_grid_generator", "affine_grid_generator_backward"):
        assert_matches_cpu(
            lambda theta: F.affine_grid(theta.mT, size, align_corners),
            theta,
            dtypes=dtypes,
            terms=math.prod(sizes[1:]),
        )


def test_the_chip_has_no_gradient_for_a_volumetric_grid():
    grid = F.affine_grid(torch.randn(1, 3, 4).npu().requires_grad_(), (1, 1, 2, 2, 2), False)
    with pytest.raises(RuntimeError, match="needs 4d"):
        grid.sum().backward()


# Large enough for many tasks, with sums that cross them. The last streams its output.
@pytest.mark.parametrize("shape", [(3, 5, 101, 103), (4099, 37), (70, 2048), (33, 16, 96, 96)])
def test_large_inputs(shape):
    x, terms, dtypes = normal(*shape), math.prod(shape), [torch.float32]
    assert_matches_cpu(F.silu, x, dtypes=dtypes)
    assert_matches_cpu(F.prelu, x, normal(shape[1]), dtypes=dtypes, terms=terms)
    p = probabilities(*shape).requires_grad_()
    assert_matches_cpu(F.binary_cross_entropy, p, torch.rand(shape), dtypes=dtypes)


@pytest.mark.parametrize("size", [(9, 1, 131, 67), (2, 1, 300, 256)])
def test_large_grids(size):
    theta = normal(size[0], 2, 3)
    assert_matches_cpu(lambda t: F.affine_grid(t, size, False), theta, terms=math.prod(size))


def test_private_formats_reach_our_kernels():
    x, p = normal(2, 19, 3, 5), probabilities(2, 19, 3, 5).requires_grad_()
    with on_our_kernels("silu", "silu_", "_prelu_kernel", "threshold", "binary_cross_entropy"):
        assert_matches_cpu(F.silu, x, formats=FORMATS)
        assert_matches_cpu(lambda x: F.silu(x[:, 3:], inplace=True), x.detach(), formats=FORMATS)
        assert_matches_cpu(F.prelu, x, normal(19), formats=FORMATS, terms=30)
        assert_matches_cpu(lambda x: F.threshold(x, 0.5, 3), x, formats=FORMATS)
        assert_matches_cpu(F.binary_cross_entropy, p, torch.rand(p.shape), formats=FORMATS)


def test_in_place_and_out():
    with on_our_kernels("silu_", "threshold_", "silu.out"):
        assert_matches_cpu(lambda x: F.silu(x * 1, inplace=True), normal(5, 77))
        assert_matches_cpu(lambda x: F.threshold(x * 1, 1, 2, inplace=True), normal(5, 77))
        assert_matches_cpu(
            lambda x, out: torch.ops.aten.silu.out(x, out=out.T),
            torch.randn(9, 40),
            torch.ones(40, 9),
        )


def test_overlapping_writes_are_refused():
    x = torch.randn(8).npu()
    with pytest.raises(RuntimeError, match="single memory location"):
        F.silu(x[:1].expand(4), inplace=True)
    with pytest.raises(RuntimeError, match="single memory location"):
        torch.ops.aten.silu.out(x[1:], out=x[:-1])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_threshold_on_integers(dtype):
    limits = torch.iinfo(dtype)
    x = torch.tensor([limits.min, limits.max, limits.max - 1, 0, 3, 4] * 13, dtype=dtype)
    with on_our_kernels("threshold", "threshold_backward"):
        for threshold in (3, 3.5, limits.max - 1):
            assert_close(F.threshold(x.npu(), threshold, 9), F.threshold(x, threshold, 9))
        backward = torch.ops.aten.threshold_backward
        assert_close(backward(x.flip(0).npu(), x.npu(), 3), backward(x.flip(0), x, 3))


def test_threshold_backward_broadcasts_both_inputs():
    def backward(grad, x):
        return torch.ops.aten.threshold_backward(grad, x, 0.25)

    with on_our_kernels("threshold_backward"):
        assert_matches_cpu(backward, torch.randn(9, 1, 40), torch.randn(7, 1))
    assert backward(torch.ones(3).npu(), torch.ones(1).half().npu()).dtype == torch.float16


@each_float
def test_special_values(dtype):
    x = torch.tensor(SPECIAL * 5).requires_grad_()
    assert_matches_cpu(F.silu, x, dtypes=[dtype])
    assert_matches_cpu(lambda x: F.threshold(x, 0, math.inf), x, dtypes=[dtype])
    assert_matches_cpu(F.prelu, x, torch.tensor([0.25]), dtypes=[dtype])


@each_float
def test_binary_cross_entropy_at_the_ends(dtype):
    p = torch.tensor([0, -0.0, 1e-45, 1e-40, 1e-30, 1e-8, 1e-3, 0.5, 1 - 2**-8, 1 - 2**-24, 1] * 3)
    target = torch.tensor([0.0, 0.25, 1.0]).repeat_interleave(11)
    assert_matches_cpu(
        torch.nn.BCELoss(reduction="none"), p.requires_grad_(), target, dtypes=[dtype]
    )


def test_float32_results_are_within_a_few_ulps():
    """The tolerance table's absolute term would hide a poor result for a small value."""

    def worst(function, *inputs):
        exact = function(*(t.double() for t in inputs))
        return ((function(*(t.npu() for t in inputs)).cpu() - exact) / exact).abs().max()

    assert worst(F.silu, torch.linspace(-80, 80, 200_000)) < 3e-7
    p = torch.cat([torch.logspace(-37, -0.001, 100_000), 1 - torch.logspace(-7, -0.3, 100_000)])
    for target in (0.0, 0.3, 1.0):
        assert worst(torch.nn.BCELoss(reduction="none"), p, torch.full_like(p, target)) < 3e-7


@pytest.mark.parametrize("bad", [-1e-30, 1.0001, math.nan, math.inf])
@pytest.mark.parametrize("position", [0, 70_000, 99_999])
def test_a_probability_outside_the_range_is_refused(bad, position):
    good = torch.rand(100_000)
    spoilt = good.index_fill(0, torch.tensor(position), bad).npu()
    with pytest.raises(RuntimeError, match="input should be between 0 and 1"):
        F.binary_cross_entropy(spoilt, good.npu())
    with pytest.raises(RuntimeError, match="target should be between 0 and 1"):
        F.binary_cross_entropy(good.npu(), spoilt, reduction="none")


def test_mismatched_shapes_are_refused():
    a, b = torch.rand(2, 3).npu(), torch.rand(2, 4).npu()
    calls = {
        "must match the size": [
            lambda: torch.ops.aten.silu_backward(a, b),
            lambda: torch.ops.aten.threshold_backward(a, b, 0),
            lambda: torch.ops.aten.binary_cross_entropy(a, b),
            lambda: torch.ops.aten.binary_cross_entropy(a, a, b),
        ],
        "Mismatch of parameter numbers": [lambda: F.prelu(a, b[0])],
        "(?i)expected": [lambda: torch.affine_grid_generator(a[None], (2, 1, 4, 4), True)],
    }
    for message, functions in calls.items():
        for function in functions:
            with pytest.raises(RuntimeError, match=message):
                function()


def test_empty_inputs():
    x = torch.rand(0, 3).requires_grad_()
    assert_matches_cpu(F.silu, x)
    assert_matches_cpu(F.prelu, x, normal(3))
    assert_matches_cpu(lambda x: F.threshold(x, 1, 2), x)
    for reduction in ("none", "mean", "sum"):
        assert_matches_cpu(torch.nn.BCELoss(reduction=reduction), x, torch.rand(0, 3))


CALLS = {
    "silu": lambda x, w: F.silu(x * w[0]),
    "prelu": F.prelu,
    "threshold": lambda x, w: F.threshold(x * w[0], 0.1, 2),
    "bce": lambda x, w: F.binary_cross_entropy(x.sigmoid(), w.sigmoid()[:, None].expand_as(x)),
    "affine_grid": lambda x, w: F.affine_grid(x * w[0], (4, 1, 3, 5), True),
}
each_family = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@each_family
def test_double_backward(call):
    def gradients(x, w):
        return torch.autograd.grad(call(x, w).sin().sum(), [x, w], create_graph=True)

    x, w = (torch.rand(shape).sub(0.5).requires_grad_() for shape in [(4, 2, 3), (2,)])
    assert_matches_cpu(gradients, x, w, dtypes=[torch.float32], terms=120)


@each_family
@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:.*torch.jit.script")
def test_function_transforms(call):
    def transformed(x, w):
        gradient = torch.func.grad(lambda x, w: call(x, w).sin().sum(), argnums=(0, 1))
        per_sample = torch.func.vmap(gradient, (0, None))(torch.stack([x, -x]), w)
        return per_sample, torch.func.jvp(gradient, (x, w), (x, w))

    x, w = torch.rand(4, 2, 3) - 0.5, torch.rand(2)
    assert_matches_cpu(transformed, x, w, dtypes=[torch.float32], terms=120)


@cpu_engine_only
def test_the_thread_count_changes_no_bit():
    def results():
        x, w = (t.clone().requires_grad_() for t in inputs)
        loss = F.binary_cross_entropy(F.prelu(x, w).clamp(0, 1), x.detach().abs(), reduction="sum")
        return loss, *torch.autograd.grad(loss, [x, w])

    inputs = torch.rand(6, 5, 99, 101).npu() - 0.5, -torch.rand(5).npu()
    assert_same_bits_on_any_threads(results)
