"""Matrix products and convolutions on our own kernels, against float64."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_npu
from launches import assert_same_bits_on_any_threads, cpu_engine_only, on_our_kernels
from torch_npu import Format
from torch_npu._ops.aten.planned import matmul
from torch_npu.emulator.testing import assert_close, assert_matches_cpu

pytestmark = cpu_engine_only
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.T.contiguous().T,
    "spaced rows": lambda x: F.pad(x, (1, 2), value=math.nan)[:, 1:-2],
    "spaced columns": lambda x: F.pad(x.T, (3, 1), value=math.nan).contiguous()[:, 3:-1].T,
}
layouts = st.sampled_from(sorted(LAYOUTS)).map(LAYOUTS.get)


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    monkeypatch.setattr(matmul, "suits_tiles", lambda dtype: True)


@settings(max_examples=40)
@given(
    st.permutations([(129, 133, 144), (96, 101, 263), (350, 512, 811)]).flatmap(
        lambda axes: st.tuples(*map(st.sampled_from, axes))
    ),
    layouts,
    layouts,
    st.sampled_from(FLOATS),
)
def test_products(sizes, left, right, dtype):
    rows, depth, columns = sizes
    a, b = torch.randn(rows, depth), torch.randn(depth, columns)
    with on_our_kernels("mm"):
        assert_matches_cpu(lambda a, b: left(a) @ right(b), a, b, dtypes=[dtype], terms=depth)


@pytest.mark.parametrize("rows", [1, 2, 4, 5, 7, 41])
@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_a_few_rows(rows, dtype):
    x, weight, bias = torch.randn(rows, 203), torch.randn(331, 203), torch.randn(331)
    with on_our_kernels("mm", "addmm"):
        for extra in ([], [bias]):
            assert_matches_cpu(F.linear, x, weight, *extra, dtypes=[dtype], terms=203)
        assert_matches_cpu(torch.mm, x, weight.T.contiguous(), dtypes=[dtype], terms=203)


@pytest.mark.parametrize("shape", [(), (333,), (1, 333), (70, 1), (70, 333)])
@pytest.mark.parametrize("depth", [100, 205])
def test_a_bias_of_any_shape_is_added_before_the_rounding(shape, depth):
    inputs = torch.randn(shape), torch.randn(70, depth), torch.randn(depth, 333)
    with on_our_kernels("addmm"):
        assert_matches_cpu(torch.addmm, *inputs, dtypes=[torch.float16], terms=depth)


@pytest.mark.parametrize("transposed", [False, True])
def test_many_rows_read_a_blocked_weight_where_it_lies(transposed):
    x, weight = torch.randn(75, 150).half(), torch.randn(150, 811).half()
    stored = torch_npu.npu_format_cast((weight.T.contiguous() if transposed else weight).npu(), 29)
    with on_our_kernels("mm", but_not=["format transfer"]):
        product = x.npu() @ (stored.T if transposed else stored)
    assert_close(product, x.double() @ weight.double(), terms=150)


def test_a_linear_layer_and_its_gradients():
    inputs = [torch.randn(s).requires_grad_() for s in [(2, 90, 170), (150, 170), (150,)]]
    with on_our_kernels("addmm", "mm"):
        assert_matches_cpu(F.linear, *inputs, terms=180, formats=[None, Format.FRACTAL_NZ])


def test_scaled_and_stepped_products_are_left_to_aten():
    a, b, nothing = torch.randn(170, 340), torch.randn(170, 170), torch.full((170,), math.nan)
    with on_our_kernels(but_not=["mm", "addmm"]):
        assert_matches_cpu(lambda a, b: a[:, ::2] @ b, a, b, terms=170)
        assert_matches_cpu(lambda c, b: c.addmm(b, b, beta=0, alpha=0.5), nothing, b, terms=170)


def test_infinities_stay_in_their_row_and_column():
    a, b = torch.randn(167, 171), torch.randn(171, 163)
    a[166, 170], b[0, 162] = math.inf, math.nan
    with on_our_kernels("mm"):
        assert_matches_cpu(torch.mm, a, b, terms=171)


def test_mismatches_are_refused():
    a = torch.ones(200, 200).npu()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        a @ a[1:]
    with pytest.raises(RuntimeError, match="same dtype"):
        a @ a.half()
    with pytest.raises(RuntimeError, match="expanded size"):
        torch.addmm(a[0, 1:], a, a)


@pytest.mark.parametrize(
    ("image", "kernel", "options", "dtype"),
    [
        ((3, 70, 5, 6), (3, 3), {"padding": 1}, torch.float32),
        ((2, 110, 12, 9), (3, 2), {"stride": (2, 1), "padding": (0, 2)}, torch.bfloat16),
        ((1, 75, 17, 16), (3, 3), {"stride": 2, "dilation": (2, 3), "padding": 1}, torch.float32),
        ((9, 700, 4, 5), (1, 1), {"stride": 2}, torch.float16),
        ((2, 49, 19, 23), (3, 3), {"padding": 1}, torch.bfloat16),
        ((2, 50, 33, 30), (2, 3), {"dilation": (2, 1)}, torch.float16),
        ((3, 48, 27, 31), (3, 1), {"padding": (3, 2)}, torch.float16),
    ],
)
def test_convolutions(image, kernel, options, dtype):
    shapes = [image, (211, image[1], *kernel), (211,)]
    inputs = [torch.randn(shape).requires_grad_() for shape in shapes]
    terms = max(max(211, image[1]) * math.prod(kernel), math.prod(image) // image[1])

    def convolve(*inputs):
        return F.conv2d(*inputs, **options)

    with on_our_kernels("convolution", "convolution_backward"):
        assert_matches_cpu(convolve, *inputs, dtypes=[dtype], terms=terms)
        assert_matches_cpu(convolve, inputs[0].detach(), inputs[1], dtypes=[dtype], terms=terms)
        assert_matches_cpu(convolve, inputs[0], inputs[1].detach(), dtypes=[dtype], terms=terms)


def test_other_convolutions_are_left_to_aten():
    x, weight = torch.randn(2, 128, 5, 5), torch.randn(128, 128, 3, 3)
    with on_our_kernels(but_not=["convolution"]):
        for call in (F.conv_transpose2d, lambda x, w: F.conv2d(x.repeat(2, 2, 1, 1), w, groups=2)):
            assert_close(call(x.npu(), weight.npu()), call(x.double(), weight.double()), terms=1152)
        with pytest.raises(RuntimeError, match="Kernel size can't be greater"):
            F.conv2d(x[..., :1, :1].repeat(32, 1, 1, 1).npu(), weight.npu())


def test_the_thread_count_changes_no_bit():
    a, b = torch.randn(211, 601).npu(), torch.randn(307, 601).npu()
    assert_same_bits_on_any_threads(lambda: (a @ b.T, a[:1].half() @ b.half().T))


def test_threads_with_small_stacks_multiply_side_by_side():
    a, b = torch.randn(4, 200, 300), torch.randn(300, 310)
    lefts, right = a.npu(), b.npu()
    lefts[0] @ right  # compiling needs more stack than running
    usual = threading.stack_size(128 << 10)
    try:
        with on_our_kernels("mm"), ThreadPoolExecutor(4) as pool:
            products = list(pool.map(right.__rmatmul__, lefts))
    finally:
        threading.stack_size(usual)
    assert_close(torch.stack(products), a.double() @ b.double(), terms=300)
