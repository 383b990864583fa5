"""SiLU, Mish, casts, sign bits and image preprocessing."""

import numpy as np
import pytest
import torch

import torch_npu
from ops.harness import check, check_registration

DTYPES = (torch.float32, torch.float16)


def silu(x):
    return x / (1 + (-x).exp())


@pytest.mark.parametrize("dtype", DTYPES)
def test_silu_and_mish(dtype):
    x, once = (torch.randn(4, 9, dtype=dtype) * 4).requires_grad_(), dtype == torch.float32
    check(torch_npu.npu_silu, silu, x, opcheck=once)
    check(torch_npu.npu_silu_, lambda x: x.copy_(silu(x)), x.detach(), opcheck=once)
    check(torch_npu.npu_mish, lambda x: x * x.exp().log1p().tanh(), x, opcheck=once)
    with pytest.raises(RuntimeError, match="npu_mish: self has dtype bfloat16"):
        torch_npu.npu_mish(x.bfloat16().npu())


@pytest.mark.parametrize("name", ["npu_dtype_cast", "_npu_dtype_cast"])
def test_casts(name):
    cast, x = getattr(torch_npu, name), (torch.randn(3, 4) * 9).half()
    check(cast, lambda x, _: x, x.clone().requires_grad_(), torch.float32, opcheck=True)
    for dtype in torch.bfloat16, torch.int32, torch.bool, torch.float64, torch.float16:
        result = cast(x.npu().requires_grad_(), dtype)
        assert (result.dtype, result.requires_grad) == (dtype, dtype.is_floating_point)
        assert torch.equal(result.cpu(), x.to(dtype))


def test_backward_casts():
    for cast in torch_npu.npu_dtype_cast_backward, torch_npu._npu_dtype_cast_backward:
        result = check(cast, lambda x, _: x, torch.randn(3).half(), torch.float32, opcheck=True)
        assert result.dtype == torch.float32


def test_writes_in_place():
    x, y = torch.randn(3, 20), torch.randn(3, 20)
    check(torch_npu.npu_dtype_cast_, torch.Tensor.copy_, x.half(), y, opcheck=True)
    check(torch_npu.copy_memory_, torch.Tensor.copy_, x, y, opcheck=True)
    check(torch_npu.one_, lambda x: x.copy_(torch.ones(3, 20)), x, opcheck=True)
    blocked = [torch_npu.npu_format_cast(tensor.npu(), 29) for tensor in (x, y)]
    assert torch.equal(torch_npu.copy_memory_(*blocked).cpu(), y)
    with pytest.raises(NotImplementedError, match="different storage formats"):
        torch_npu.copy_memory_(blocked[0], y.npu())


@pytest.mark.parametrize("dtype", DTYPES)
def test_sign_bits(dtype):
    x = torch.randn(29, dtype=dtype).round()
    packed = torch.from_numpy(np.packbits(x.numpy() >= 0, bitorder="little"))
    once = dtype == torch.float32
    check(torch_npu.npu_sign_bits_pack, lambda *_: packed.reshape(2, 2), x, 2, opcheck=once)
    signs = torch_npu.npu_sign_bits_unpack(packed.npu(), 4, dtype)
    assert (signs.shape, signs.dtype) == ((4, 8), dtype)
    assert signs.flatten().tolist() == [1 if value >= 0 else -1 for value in x] + [-1] * 3
    if once:
        check_registration(torch_npu.npu_sign_bits_unpack, packed, 4, dtype)
    with pytest.raises(RuntimeError, match="size is 3, but it must divide the 4 elements"):
        torch_npu.npu_sign_bits_pack(x.npu(), 3)


def test_images():
    def normalize(x, mean, deviation):
        return torch.stack([(x[:, c].double() - mean[c]) / deviation[c] for c in range(3)], dim=1)

    pixels, options = torch.randint(256, (2, 3, 4, 5)).byte(), ([1.0, 2.0, 3.0], [0.5, 4.0, 2.0])
    check(torch_npu.img_to_tensor, lambda x: x.double() / 255, pixels, opcheck=True)
    check(torch_npu.image_normalize, normalize, pixels, *options, opcheck=True)
    in_place = lambda x, *rest: x.copy_(normalize(x, *rest))  # noqa: E731
    check(torch_npu.image_normalize_, in_place, pixels.float(), *options, opcheck=True)
