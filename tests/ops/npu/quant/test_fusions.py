"""Norms and activations that are fused with quantisation."""

import pytest
import torch
from torch.nn.functional import rms_norm, silu

import torch_npu
from ops.harness import FLOATS, HALVES
from ops.npu.quantised import Rounded, by_row, check_quantised, integers, refused, scales

WIDTHS = [(8, None), (4, torch.quint4x2)]


def normal(dtype, *shapes):
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("bits", "target"), WIDTHS)
def test_rms_norm_quant(dtype, bits, target):
    def reference(x, gamma, beta, scale, offset, epsilon, **_):
        return Rounded((rms_norm(x, [16], gamma[0], epsilon) + beta) / scale + offset, bits)

    arguments = normal(dtype, (2, 3, 16), (1, 16), (16,))
    arguments += [scales(1, dtype=dtype, size=4 / bits**2), integers(1, bits=3), 0.01]
    once = dtype == torch.float16 and bits == 4
    check_quantised(
        torch_npu.npu_rms_norm_quant, reference, *arguments, dst_dtype=target, opcheck=once
    )


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("div_mode", [True, False])
def test_add_rms_norm_quant(dtype, div_mode):
    def reference(x1, x2, gamma, scale1, zero1, beta, scale2, **_):
        y, power = rms_norm(x1 + x2, [16], gamma, 1e-6) + beta, -1 if div_mode else 1
        second = 0 * y if scale2 is None else y * scale2**power
        return Rounded(y * scale1**power + zero1), Rounded(second), x1 + x2

    scale_dtype, zero_dtype = (
        (torch.float32, torch.int32) if dtype == torch.float16 else [dtype] * 2
    )
    scale1, scale2 = scales(2, 16, dtype=scale_dtype, size=1 / 30 if div_mode else 30)
    x1, x2, gamma, beta = normal(dtype, (3, 16), (3, 16), (16,), (16,))
    arguments = x1, x2, gamma, scale1, integers(16, bits=4).to(zero_dtype), beta
    check_quantised(
        torch_npu.npu_add_rms_norm_quant, reference, *arguments, scale2 if div_mode else None,
        div_mode=div_mode, opcheck=div_mode and dtype == torch.float16,
    )  # fmt: skip


@pytest.mark.parametrize(("bits", "target"), WIDTHS)
@pytest.mark.parametrize(
    ("smoothed", "mask", "present"),
    [([], None, [1]), ([1], None, [1]), ([1, 2], None, [1, 2]), ([2], [False, True], [2])],
)
def test_add_rms_norm_dynamic_quant(bits, target, smoothed, mask, present):
    def reference(x1, x2, gamma, beta, **options):
        y = rms_norm(x1 + x2, [16], gamma, 1e-6) + beta
        (y1, scale1), (y2, scale2) = (
            by_row(y * options.get(f"smooth_scale{i}", 1), bits)
            if i in present
            else (torch.tensor(0), y.new_zeros(()))
            for i in (1, 2)
        )
        return y1, y2, x1 + x2, scale1, scale2

    *arguments, beta = normal(torch.bfloat16, (2, 3, 16), (2, 3, 16), (16,), (16,))
    options = {f"smooth_scale{i}": scales(16, dtype=torch.bfloat16) for i in smoothed}
    options |= {"beta": beta, "output_mask": mask, "y_dtype": target, "opcheck": mask and bits == 8}
    check_quantised(torch_npu.npu_add_rms_norm_dynamic_quant, reference, *arguments, **options)


OWNERS = [0, 0, 2, 2, 2, 0]  # the last row is in no group
IN_A_GROUP = torch.tensor([1, 1, 1, 1, 1, 0.0]).double()[:, None]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("bits", "target"), WIDTHS)
@pytest.mark.parametrize("dynamic", [0, 1])
def test_swiglu_quant(dtype, bits, target, dynamic):
    def reference(x, smooth_scales, offsets, **_):
        gate, linear = x.chunk(2, 1) if dynamic else x.chunk(2, 1)[::-1]
        y = silu(gate) * linear * smooth_scales.view(3, -1)[OWNERS]
        if not dynamic:
            return Rounded((y + offsets[OWNERS, None]) * IN_A_GROUP, bits), y.new_zeros(6)
        rounded, scale = by_row(y, bits)
        return Rounded(rounded.values * IN_A_GROUP, bits), IN_A_GROUP[:, 0] / scale

    options = {
        "smooth_scales": scales(3, 4) if dynamic else scales(3, size=9),
        "offsets": torch.randn(3),
        "group_index": torch.tensor([2, 0, 3] if dynamic else [2, 2, 5]).int(),
        "group_list_type": dynamic,
        "activate_left": bool(dynamic),
        "opcheck": dtype == torch.float32 and bits == 4 and dynamic,
    }
    x = torch.randn(6, 8, dtype=dtype)
    y, _ = check_quantised(
        torch_npu.npu_swiglu_quant, reference, x, quant_mode=dynamic, dst_type=target, **options
    )
    assert y.dtype == torch.int8


@pytest.mark.parametrize("mode", [0, 1, 2])
def test_dequant_swiglu_quant_in_groups(mode):
    def reference(x, weight_scale, activation_scale, quant_scale, **_):
        x = x * weight_scale[OWNERS] * activation_scale
        gate, linear = x.view(6, 64, 2).unbind(2) if mode == 1 else x.chunk(2, 1)
        if mode:
            y = silu(1.702 * gate.clamp(max=7)) / 1.702 * (linear.clamp(-7, 7) + 1)
        else:
            y = silu(gate) * linear
        return by_row(y * quant_scale[OWNERS] * IN_A_GROUP)

    options = {"weight_scale": scales(3, 128, size=0.1), "activation_scale": scales(6, 1)}
    options |= {"quant_scale": scales(3, 64), "group_index": torch.tensor([2, 0, 3])}
    check_quantised(
        torch_npu.npu_dequant_swiglu_quant, reference, integers(6, 128).int(), activate_left=True,
        quant_mode=1, swiglu_mode=mode, **options, opcheck=mode == 1,
    )  # fmt: skip


@pytest.mark.parametrize("dtype", [torch.int32, *HALVES])
def test_dequant_swiglu_quant_with_static_scales(dtype):
    def reference(x, quant_scale, quant_offset, weight_scale=1, bias=0):
        linear, gate = ((x + bias) * weight_scale).chunk(2, -1)
        return Rounded(silu(gate) * linear / quant_scale + quant_offset), torch.zeros(2, 3).double()

    options = {"quant_scale": scales(1, 4), "quant_offset": torch.randn(1)}
    if dtype == torch.int32:
        options |= {"weight_scale": scales(8), "bias": integers(8, bits=3).int()}
    x = integers(2, 3, 8, bits=4).to(dtype)
    check_quantised(torch_npu.npu_dequant_swiglu_quant, reference, x, **options)


def test_bad_arguments():
    x, gamma = torch.ones(2, 8).half(), torch.ones(8).half()
    static, dynamic = torch_npu.npu_add_rms_norm_quant, torch_npu.npu_add_rms_norm_dynamic_quant
    refused("scales1 has dtype float16, but it must be float32", static, x, x, gamma, gamma, None)
    refused("x2 has shape (1, 8)", dynamic, x, x[:1], gamma)
    refused("not both False", dynamic, x, x, gamma, output_mask=[False, False])
    refused("smooth_scale2 is given", dynamic, x, x, gamma, smooth_scale2=gamma)
    refused("the last one even", torch_npu.npu_swiglu_quant, x[:, :7])
    refused("is 8194", torch_npu.npu_swiglu_quant, torch.ones(1, 8194))
    refused("must have one shape", torch_npu.npu_swiglu_quant, x, smooth_scales=torch.ones(1))
    operator = torch_npu.npu_dequant_swiglu_quant
    refused("a multiple of 64", operator, x, group_index=torch.tensor([2]))
    refused("need an int32 x", operator, x, activation_scale=torch.ones(2, 1))
