"""Half precision is computed in float32 and rounded once."""

import copy

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch.nn.functional as F

import chips
from torch_npu._chips.settings import settings
from torch_npu._ops import bridge
from torch_npu.emulator.testing import assert_close, assert_matches_cpu

pytestmark = pytest.mark.skipif(settings().engine != "cpu", reason="a GPU keeps its own kernels")
HALF_TYPES = [torch.float16, torch.bfloat16]
MANY = 4096  # adding ones stops at 2,048 in float16, and at 256 in bfloat16


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize(
    "total",
    [
        lambda ones, zeros: ones.new_zeros(1).index_add_(0, zeros, ones),
        lambda ones, zeros: ones.new_zeros(1).scatter_add_(0, zeros, ones),
        lambda ones, zeros: ones.new_zeros(1).index_put_((zeros,), ones, accumulate=True),
        lambda ones, zeros: ones.new_zeros(1).put_(zeros, ones, accumulate=True),
        lambda ones, zeros: torch.ops.aten.embedding_backward(ones[:, None], zeros, 1, -1, 0, 0),
        lambda ones, zeros: F.nll_loss(-ones[:, None], zeros, reduction="sum"),
        lambda ones, zeros: ones[None] @ ones[:, None],
        lambda ones, zeros: ones.expand(2, -1).t().contiguous().t().mv(ones)[0],
        lambda ones, zeros: F.conv1d(ones[None, None], ones[None, None]),
        lambda ones, zeros: ones.cumsum(0)[-1],
    ],
)
def test_long_sums_do_not_stall(total, dtype):
    ones = torch.ones(MANY, dtype=dtype, device="npu")
    result = total(ones, torch.zeros_like(ones, dtype=torch.long))
    assert (result.dtype, result.item()) == (dtype, MANY)


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize(
    "layer", [torch.nn.LayerNorm(6), torch.nn.BatchNorm1d(6), torch.nn.GroupNorm(2, 6)]
)
def test_float32_weights_get_accurate_gradients_from_half_inputs(layer, dtype):
    x, grad = (torch.rand(300, 6, 6) * 100).to(dtype), torch.randn(300, 6, 6).to(dtype)

    def gradients(layer, x):
        layer(x.requires_grad_()).backward(grad.to(x))
        return x.grad, layer.weight.grad, layer.bias.grad

    actual = gradients(copy.deepcopy(layer).npu(), x.npu())
    assert [t.dtype for t in actual] == [dtype, torch.float32, torch.float32]
    for pair in zip(actual, gradients(copy.deepcopy(layer).double(), x.double()), strict=True):
        assert_close(*pair, terms=x.numel())


def test_scalars_are_not_rounded_first():
    x = torch.full((3,), 60000, dtype=torch.float16, device="npu")
    assert_close(torch.zeros_like(x).add_(x, alpha=1e-8), torch.full((3,), 6e-4))
    assert (x - 70000).tolist() == [-10000] * 3


@hypothesis.settings(max_examples=25)
@hypothesis.given(st.tuples(*[st.integers(0, 9)] * 3), st.booleans())
def test_products_of_any_shape(sizes, transposed):
    rows, inner, columns = sizes
    torch.manual_seed(0)
    weight = torch.randn(columns, inner).t() if transposed else torch.randn(inner, columns)
    inputs = [t.requires_grad_() for t in (torch.randn(rows, inner), weight)]
    assert_matches_cpu(torch.mm, *inputs, dtypes=HALF_TYPES, terms=9)


def test_a_missing_kernel_is_found_without_the_table():
    x = torch.randn(1, 4, 4, 4)
    with pytest.raises(RuntimeError, match="not implemented for 'Half'"):
        F.avg_pool3d(x.half(), 2)
    assert_matches_cpu(lambda x: F.avg_pool3d(x, 2), x.requires_grad_(), formats=[None, 3])


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_a_widened_call_writes_in_place_and_grows_its_output(dtype):
    a = torch.ones(3, 3, dtype=dtype, device="npu")
    out, whole = a.new_empty(0), a.new_ones(2, 3, 3)
    assert torch.mm(a, a, out=out) is out
    whole[1].addmm_(a, a)
    assert (out.tolist(), whole[:, 0, 0].tolist()) == ([[3] * 3] * 3, [1, 4])


def test_a_sparse_row_times_a_matrix():
    row = torch.tensor([[0.0, 2.0]]).half().to_sparse_csr()
    with chips.chip("generic"):
        assert torch.mm(row.npu(), torch.ones(2, 3).half().npu()).tolist() == [[2, 2, 2]]


def test_every_family_in_the_tables_is_bridged():
    bridged = {bridge.family(name) for name in bridge.operators_with_kernel("PrivateUse1")}
    elsewhere = ("_foreach", "_scaled_dot_product_efficient", "_sparse_mm", "sparse_")
    assert {name for name in bridge._family_routes if not name.startswith(elsewhere)} <= bridged
