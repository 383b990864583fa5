import math
import struct

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import chips
import torch_npu
from ops.harness import FLOATS, HALVES, check, check_registration, to_npu
from ops.npu.quantised import (
    Rounded,
    by_row,
    check_quantised,
    integers,
    pack,
    refused,
    scales,
    unpack,
)
from torch_npu import npu_anti_quant, npu_dynamic_quant, npu_quantize
from torch_npu.emulator.testing import assert_close

WIDTHS = [(8, torch.int8), (4, torch.quint4x2)]


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("target", [torch.qint8, torch.quint8, torch.qint32])
def test_quantize_by_division(axis, target):
    x = torch.randint(-400, 400, (4, 4, 4)) / 4  # with exact ties
    scale, zero = torch.tensor([0.25, 0.5, 1, 2]), torch.tensor([0, 2, 4, 6]).int()
    dtype = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}[target]

    def reference(x, scale, zero, _, axis):
        values = (x.movedim(axis, -1) / scale + zero).movedim(-1, axis)
        return values.round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).long()

    once = axis == 0 and target == torch.qint8
    assert check(npu_quantize, reference, x, scale, zero, target, axis, opcheck=once).dtype == dtype


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("bits", "target"), WIDTHS)
@pytest.mark.parametrize(("shape", "axis"), [((16,), 1), ((1,), -1), ((3,), -2), ((1, 3, 1), -2)])
def test_quantize_by_multiplication(dtype, bits, target, shape, axis):
    def reference(x, scale, zero, *_):
        view = (-1, 1) if axis == -2 else (-1,)
        return Rounded(x * scale.view(view) + zero.view(view), bits)

    x, zero = torch.randn(2, 3, 16, dtype=dtype), torch.randn(shape, dtype=dtype)
    scale = scales(*shape, dtype=dtype, size=2 ** (bits - 2))
    check_quantised(npu_quantize, reference, x, scale, zero, target, axis, False)


def test_quantize_saturates():
    x, one = torch.tensor([math.inf, -math.inf, 3e9, math.nan]).npu(), torch.ones(1).npu()
    assert npu_quantize(x, one, None, torch.qint8).tolist() == [127, -128, 127, 0]
    assert npu_quantize(x, one, None, torch.qint32).tolist() == [2**31 - 1, -(2**31), 2**31 - 1, 0]


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dtype", HALVES)
def test_anti_quant(bits, dtype):
    x, scale, offset = integers(3, 16, bits=bits), torch.randn(16), torch.randn(16)
    stored = pack(x) if bits == 4 else x
    y = npu_anti_quant(stored.npu(), scale.npu(), offset=offset.npu(), dst_dtype=dtype)
    assert y.dtype == dtype
    assert_close(y, (x + offset.double()) * scale)
    if bits == 4 and dtype == torch.float16:
        check_registration(npu_anti_quant, stored, scale, src_dtype=torch_npu.int4)


@hypothesis.settings(max_examples=15)
@hypothesis.given(st.lists(st.integers(-8, 7), min_size=16, max_size=16))
def test_int4_values_survive_every_packing(values):
    x, one = torch.tensor([values]), torch.ones(1).npu()
    packed = torch_npu.npu_convert_weight_to_int4pack(x.int().npu())
    assert unpack(packed.cpu()).tolist() == npu_anti_quant(packed, one).tolist() == [values]
    assert torch.equal(packed, npu_quantize(x.float().npu(), one, None, torch.quint4x2, -1, False))


def test_packed_weights_stay_in_nz():
    convert, weight = torch_npu.npu_convert_weight_to_int4pack, integers(20, 80, bits=4)
    packed = convert(torch_npu.npu_format_cast(weight.int().npu(), 29))
    assert torch_npu.get_npu_format(packed) == 29
    assert torch_npu.get_storage_size(packed) == 32 * 16
    assert torch.equal(packed.cpu(), pack(weight))
    check_registration(convert, weight.int())


def smoothed(x, smooth_scales=None, group_index=None, **_):
    if group_index is not None:
        smooth_scales = smooth_scales[[0, 0, 2, 2, 2, 2]].view(x.shape)
    return x if smooth_scales is None else x * smooth_scales


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("bits", "target"), WIDTHS)
@pytest.mark.parametrize("smoothing", [None, (16,), (3, 16)])
def test_dynamic_quant(dtype, bits, target, smoothing):
    def asymmetric(x, **options):
        values = smoothed(x, **options)
        scale = (values.amax(-1) - values.amin(-1)) / (2**bits - 1)
        offset = 2 ** (bits - 1) - 1 - values.amax(-1) / scale
        return Rounded(values / scale[..., None] + offset[..., None], bits), scale, offset

    x, grouped = torch.randn(2, 3, 16, dtype=dtype), smoothing == (3, 16)
    options = {
        "smooth_scales": smoothing and scales(*smoothing, dtype=dtype),
        "group_index": torch.tensor([2, 2, 6]).int() if grouped else None,
        "dst_type": target,
        "opcheck": grouped and bits == 4 and dtype == torch.float16,
    }
    check_quantised(npu_dynamic_quant, lambda x, **o: by_row(smoothed(x, **o), bits), x, **options)
    check_quantised(torch_npu.npu_dynamic_quant_asymmetric, asymmetric, x, **options)


def test_rows_without_a_range_are_recovered():
    x = torch.tensor([[0.0, 0.0], [3.0, 3.0]]).half().npu()
    y, scale = npu_dynamic_quant(x)
    assert_close(y * scale[:, None], x.cpu().double())
    y, scale, offset = torch_npu.npu_dynamic_quant_asymmetric(x)
    assert_close((y - offset[:, None]) * scale[:, None], x.cpu().double())


def test_dynamic_block_quant():
    def reference(x):
        (left, first), (right, second) = by_row(x[..., :128]), by_row(x[..., 128:])
        return Rounded(torch.cat([left.values, right.values], -1)), torch.stack([first, second], -1)

    x = torch.randn(2, 3, 150).half()
    check_quantised(torch_npu.npu_dynamic_block_quant, reference, x, opcheck=True)


@pytest.mark.parametrize(("bits", "target"), WIDTHS)
def test_group_quant(bits, target):
    def reference(x, scale, _, offset, **__):
        return Rounded(x * scale[[0, 2, 2, 2]] + offset, bits)

    arguments = torch.randn(4, 8).half(), scales(3, 8, size=bits**2 / 4), torch.tensor([1, 1, 4])
    options = {"offset": torch.tensor([1.25]), "dst_dtype": target, "opcheck": bits == 8}
    check_quantised(torch_npu.npu_group_quant, reference, *arguments, **options)


@pytest.mark.parametrize("ratio", [None, 0.7])
def test_kronecker_quant(ratio):
    def reference(x, left, right, ratio):
        y, scale = by_row(x.flatten(1) @ torch.kron(left.T.contiguous(), right), 4)
        return Rounded(y.values.view(x.shape) / (ratio or 1), 4), scale * (ratio or 1)

    arguments = [torch.randn(shape).half() for shape in [(3, 5, 16), (5, 5), (16, 16)]]
    check_quantised(torch_npu.npu_kronecker_quant, reference, *arguments, ratio, opcheck=not ratio)


@pytest.mark.parametrize(("bits", "target"), WIDTHS)
def test_rotate_quant(bits, target):
    def reference(x, rotation, **_):
        return by_row(x @ torch.block_diag(*[rotation] * 4), bits)

    arguments = torch.randn(3, 128).bfloat16(), torch.randn(32, 32).bfloat16()
    options = {"dst_dtype": target, "opcheck": bits == 8}
    check_quantised(torch_npu.npu_rotate_quant, reference, *arguments, **options)


@pytest.mark.parametrize("bias_dtype", [torch.int32, torch.float32])
def test_dequant_bias(bias_dtype):
    x, bias = integers(3, 5).int(), integers(5).to(bias_dtype)
    columns, rows = scales(5), scales(3)
    y = torch_npu.npu_dequant_bias(*to_npu((x, columns, rows, bias)))
    scale = torch.outer(rows, columns).double()
    assert_close(y, (x + bias) * scale if bias_dtype == torch.int32 else x * scale + bias)
    assert y.dtype == torch.float16
    if bias_dtype == torch.int32:
        check_registration(torch_npu.npu_dequant_bias, x, columns, rows, bias)


def test_trans_quant_param():
    def bits(value):
        return struct.unpack("I", struct.pack("f", value))[0] | 1 << 46

    operator, step = torch_npu.npu_trans_quant_param, 2**-10
    scale = torch.tensor([1 + 0.75 * step, -1 - 0.5 * step, 1 + 1.5 * step])
    assert operator(scale.npu()).tolist() == [bits(1), bits(-1), bits(1 + step)]
    assert operator(scale.npu(), None, 1).tolist() == [bits(1 + step), bits(-1), bits(1 + 2 * step)]
    offset = torch.tensor([2.6, -1.0, 999.0])
    expected = [bits(1) | field << 37 for field in (3, 511, 255)]
    assert operator(torch.ones(1).npu(), offset.npu()).tolist() == expected
    check_registration(operator, scale, offset)


@pytest.mark.parametrize("indices", [[3, 0], [[2, 1], [0, 3]]])
@pytest.mark.parametrize("in_place", [False, True])
def test_quant_scatter(indices, in_place):
    def reference(cache, indices, updates, scale, zero):
        cache = cache if in_place else cache.clone()
        for i, index in enumerate(indices.tolist()):
            batch, start = index if isinstance(index, list) else (i, index)
            cache[batch, :, start : start + 2] = (
                (updates[i] / scale + zero).round().clamp(-128, 127)
            )
        return cache

    operator = torch_npu.npu_quant_scatter_ if in_place else torch_npu.npu_quant_scatter
    arguments = integers(3, 2, 5, 16), torch.tensor(indices).int(), torch.randn(2, 2, 2, 16).half()
    quantisation = 2.0 ** -torch.randint(3, 8, (16,)), integers(16, bits=4).int() * 2
    check(operator, reference, *arguments, *quantisation, opcheck=indices == [3, 0])
    too_far = torch.tensor([0, 4]).int()
    refused("indices holds 4", operator, arguments[0], too_far, arguments[2], *quantisation)


def test_bad_arguments():
    x, one = torch.ones(2, 12).half(), torch.ones(1)
    refused("scales has dtype float32", npu_quantize, x, one, None, torch.qint8, -1, False)
    refused("scales has shape (5,)", npu_quantize, x, torch.ones(5), None, torch.qint8)
    refused("a multiple of 8, not 12", npu_dynamic_quant, x, dst_type=torch.quint4x2)
    refused("input has dtype float32", npu_dynamic_quant, x.float())
    refused("input has shape (12,)", npu_dynamic_quant, x[0])
    ends = torch.tensor([0, 1]).int()
    refused(
        "must end with the number of rows, 2",
        npu_dynamic_quant,
        x,
        smooth_scales=x,
        group_index=ends,
    )
    refused("src_dtype is", npu_anti_quant, x.char(), one, src_dtype=torch.quint4x2)
    refused("weight must be contiguous", torch_npu.npu_convert_weight_to_int4pack, x.int().T)
    for target in (torch.float8_e4m3fn, torch_npu.hifloat8):
        refused(
            "needs an Ascend 950", npu_dynamic_quant, x, dst_type=target, error=NotImplementedError
        )
    with chips.chip("generic"):
        check_quantised(npu_dynamic_quant, by_row, torch.randn(2, 12))
