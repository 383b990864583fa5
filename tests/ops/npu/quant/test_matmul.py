import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import chips
import torch_npu
from ops.harness import HALVES, check, check_registration, to_npu
from ops.npu.quantised import (
    Rounded,
    check_quantised,
    constant,
    integers,
    pack,
    packed_scales,
    refused,
    scales,
)
from torch_npu import npu_quant_matmul, npu_weight_quant_batchmatmul
from torch_npu.emulator.testing import assert_close


def run(operator, *args, **kwargs):
    args, kwargs = to_npu((args, kwargs))
    return operator(*args, **kwargs)


def nz(tensor):
    return torch_npu.npu_format_cast(tensor.npu(), 29)


@pytest.mark.parametrize(
    ("dtype", "scale_dtype", "bias_dtype", "per_token"),
    [
        (torch.float16, torch.float32, torch.int32, False),
        (torch.float16, torch.int64, torch.int32, False),
        (torch.float16, torch.float32, torch.float16, True),
        (torch.bfloat16, torch.bfloat16, torch.int32, True),
        (torch.bfloat16, torch.float32, torch.bfloat16, False),
    ],
)
@pytest.mark.parametrize("arrange", [lambda w: w.npu(), nz, lambda w: nz(w.T.contiguous()).T])
def test_int8_products(dtype, scale_dtype, bias_dtype, per_token, arrange):
    x, weight, bias = integers(2, 5, 40), integers(40, 24), integers(2, 1, 24).to(bias_dtype)
    scale, rows = scales(24, size=0.01), scales(5) if per_token else None
    given = packed_scales(scale) if scale_dtype == torch.int64 else scale.to(scale_dtype)
    options = to_npu({"bias": bias, "pertoken_scale": rows})
    y = npu_quant_matmul(x.npu(), arrange(weight), given.npu(), **options, output_dtype=dtype)
    sums, factor = (
        x.double() @ weight.double(),
        scale.double() * (rows[:, None] if per_token else 1),
    )
    assert y.dtype == dtype
    assert_close(y, (sums + bias) * factor if bias_dtype == torch.int32 else sums * factor + bias)


@pytest.mark.parametrize("form", ["float", "packed", "packed and repeated"])
def test_int8_results_take_the_offset_once(form):
    x, weight, scale = integers(5, 40), integers(40, 8), scales(8, size=0.002)
    offset = integers(8, bits=6).float()
    expected = Rounded(x.double() @ weight.double() * scale + offset)
    if form != "float":
        scale = run(torch_npu.npu_trans_quant_param, scale, offset).cpu()
    options = {"offset": None if form == "packed" else offset, "opcheck": form == "packed"}
    check_quantised(npu_quant_matmul, constant(expected), x, weight, scale, **options)


@hypothesis.settings(max_examples=10)
@hypothesis.given(st.integers(1, 5000))
@hypothesis.example(5000)
def test_integer_sums_are_exact(k):
    x, weight = integers(2, k, bits=2) + 126, integers(k, 3, bits=2) - 126
    bias = integers(3).int()
    y = run(npu_quant_matmul, x, weight, torch.tensor([0.5]), bias=bias, output_dtype=torch.int32)
    assert y.dtype == torch.int32
    assert_close(y, x.long() @ weight.long() + bias)


@pytest.mark.parametrize("transposed", [False, True])
def test_int4_products(transposed):
    x, weight, scale, rows = integers(5, 32, bits=4), integers(32, 16, bits=4), scales(1), scales(5)
    arguments = pack(x), pack(weight.T).T if transposed else pack(weight), scale
    options = {"pertoken_scale": rows, "output_dtype": torch.bfloat16}
    expected = x.double() @ weight.double() * scale * rows[:, None]
    assert_close(run(npu_quant_matmul, *arguments, **options), expected)
    if transposed:
        check_registration(npu_quant_matmul, *arguments, **options)


@pytest.mark.parametrize(("k", "n"), [(1024, 256), (512, 16)])
def test_products_with_scales_by_group(k, n):
    weight, scale, rows = integers(k, n, bits=4), scales(k // 256, n, size=0.01), scales(3, 1)
    options = {"pertoken_scale": rows, "output_dtype": torch.float16, "group_sizes": [0, 0, 256]}
    spread = scale.double().repeat_interleave(256, 0)

    x, assist = integers(3, k), 8 * (weight * spread).sum(0).float()
    y = run(npu_quant_matmul, x, pack(weight), packed_scales(scale), offset=assist, **options)
    assert_close(y, x.double() @ (weight * spread) * rows, terms=k)

    x, zero = integers(3, k, bits=4), integers(k // 256, n, bits=3).half()
    y = run(npu_quant_matmul, pack(x), pack(weight.T).T, scale, offset=zero, **options)
    real = (weight - zero.double().repeat_interleave(256, 0)) * spread
    assert_close(y, x.double() @ real * rows, terms=k)


def test_faults_that_people_met_on_the_chip():
    x, weight, options = integers(4, 8), integers(8, 6), {"output_dtype": torch.float16}
    refused(
        "scale, for float16 output, has dtype float16",
        npu_quant_matmul,
        x,
        weight,
        scales(6).half(),
        **options,
    )
    options["pertoken_scale"] = scales(4, 1)
    refused(
        "pertoken_scale has shape (4, 1), but it must be (4,)",
        npu_quant_matmul,
        x,
        weight,
        scales(6),
        **options,
    )
    with chips.chip("generic"):
        refused("pertoken_scale has shape", npu_quant_matmul, x, weight, scales(6), **options)
        y = run(npu_quant_matmul, x, weight, torch.ones(6).half(), output_dtype=torch.bfloat16)
        assert_close(y, x.double() @ weight.double())


def test_bad_quantised_products():
    x, weight, scale = integers(4, 8), integers(8, 6), scales(6)
    refused("which holds 7 rows, but the input has 8", npu_quant_matmul, x, weight[:7], scale)
    refused("the dtype of x1 is", npu_quant_matmul, x.half(), weight, scale)
    refused("scale has shape (5,)", npu_quant_matmul, x, weight, scale[:5])
    refused("do not broadcast", npu_quant_matmul, integers(2, 4, 8), integers(3, 8, 6), scale)
    refused("needs floating output", npu_quant_matmul, x, weight, scale, pertoken_scale=scales(4))
    refused("is 65536", npu_quant_matmul, integers(1, 65536), integers(65536, 1), scale[:1])
    refused(
        "x1_dtype",
        npu_quant_matmul,
        x,
        weight,
        scale,
        x1_dtype=torch_npu.hifloat8,
        error=NotImplementedError,
    )


@pytest.mark.parametrize(
    ("approximate", "dtype"), [("erf", torch.float16), ("tanh", torch.bfloat16)]
)
def test_quant_matmul_gelu(approximate, dtype):
    x, weight, bias = integers(5, 16), integers(16, 8), torch.randn(8)
    rows, columns = scales(5, size=0.01), scales(8, size=0.005)
    arguments = x, weight, rows, columns.bfloat16() if dtype == torch.bfloat16 else columns
    options = {"bias": bias, "approximate": f"gelu_{approximate}"}
    y = run(torch_npu.npu_quant_matmul_gelu, *arguments, **options)
    values = x.double() @ weight.double() * columns * rows[:, None] + bias
    assert y.dtype == dtype
    assert_close(
        y, torch.nn.functional.gelu(values, approximate=approximate.replace("erf", "none"))
    )
    if approximate == "erf":
        check_registration(torch_npu.npu_quant_matmul_gelu, *arguments, **options)


def test_quant_matmul_reduce_sum():
    def reference(x, weight, x1_scale, x2_scale):
        return torch.einsum("bmk,bkn,bm,n->mn", x.double(), weight.double(), x1_scale, x2_scale)

    operator, arguments = (
        torch_npu.npu_quant_matmul_reduce_sum,
        (integers(3, 4, 8), integers(3, 8, 6)),
    )
    options = {"x1_scale": scales(3, 4), "x2_scale": scales(6, dtype=torch.bfloat16)}
    check(lambda x, w, **o: operator(x, nz(w), **o), reference, *arguments, **options)
    refused("x2 has format ND, but it must be FRACTAL_NZ", operator, *arguments, **options)
    with chips.chip("generic"):
        check_registration(operator, *arguments, **options)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("storage", ["int8", "int4", "transposed int4"])
@pytest.mark.parametrize(
    ("shape", "group_size"), [((1,), 0), ((16,), 0), ((1, 16), 0), ((3, 16), 32)]
)
def test_weight_quant_batchmatmul(dtype, storage, shape, group_size):
    def reference(x, _, scale, offset, bias, **__):
        groups = torch.arange(80) // 32 if group_size else slice(None)
        return x @ ((weight + offset[groups]) * scale[groups]) + bias

    weight, x = integers(80, 16, bits=4), torch.randn(5, 80, dtype=dtype)
    stored = {"int8": weight, "int4": pack(weight), "transposed int4": pack(weight.T).T}[storage]
    bias = torch.randn(16, dtype=torch.float32 if dtype == torch.bfloat16 else dtype)
    y = check(
        npu_weight_quant_batchmatmul, reference, x, stored, scales(*shape, dtype=dtype, size=0.1),
        torch.randn(shape, dtype=dtype), bias=bias, antiquant_group_size=group_size, terms=80,
        opcheck=dtype == torch.float16 and storage == "int4" and group_size,
    )  # fmt: skip
    assert y.dtype == dtype


def test_weight_quant_batchmatmul_with_int8_results():
    def reference(x, weight, scale, _, quant_scale, quant_offset):
        return Rounded(x @ (weight * scale) * quant_scale + quant_offset)

    arguments = torch.randn(5, 8).half(), integers(8, 6), scales(6, dtype=torch.float16), None
    quantisation = scales(6, size=0.2), integers(6, bits=4).float()
    check_quantised(npu_weight_quant_batchmatmul, reference, *arguments, *quantisation)


def test_bad_weight_quant_batchmatmul():
    operator = npu_weight_quant_batchmatmul
    x, weight, scale = torch.ones(2, 64).bfloat16(), integers(64, 8), torch.ones(8).bfloat16()
    refused("x has shape (1, 2, 64)", operator, x[None], weight, scale)
    refused(
        "bias has dtype bfloat16, but it must be float32", operator, x, weight, scale, bias=scale
    )
    refused("antiquant_scale has dtype float16", operator, x, weight, scale.half())
    refused("must be from 32 to 63", operator, x, weight, scale[None], antiquant_group_size=64)
    refused("holds 8 rows", operator, x, pack(weight.T).T.contiguous(), scale)
