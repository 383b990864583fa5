import torch

import torch_npu
from ops.npu.serving import expect, half, int8, refuses, rms, saturate


def test_quantize_per_tensor():
    x, scale, zero = half(2, 3, 16), 2.0 ** -torch.randint(9, (3, 16)).half(), int8(3, 16, bound=9)
    operator, y = torch_npu._npu_quantize_per_tensor, int8(2, 3, 16)
    result = saturate((x.double() / scale).round() + zero)
    expect(operator, None, x, scale, zero, y=y, writes={"y": result}, opcheck=True)
    refuses(operator, "at most 8 dimensions, but got 9", x, half(*[1] * 9), zero, y)


def test_quant_rms_norm():
    x, gamma, beta, scale, offset = half(3, 32), half(32), half(32), half(1).fill_(0.03), int8(1)
    result = saturate((rms(x, gamma, 1e-5) + beta) / scale + offset)
    expect(
        torch_npu._npu_quant_rms_norm, None, x, gamma, beta, scale, offset, output=int8(3, 32),
        writes={"output": result}, opcheck=True,
    )  # fmt: skip


def test_matmul_add_fp32():
    x, weight, total = half(9, 4), half(9, 6), torch.randn(4, 6)
    writes = {"C": total + x.double().T @ weight.double()}
    expect(torch_npu._npu_matmul_add_fp32, None, x, weight, C=total, writes=writes, opcheck=True)
    refuses(torch_npu._npu_matmul_add_fp32, "C has dtype float16", x, weight, total.half())
