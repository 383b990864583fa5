import math

import pytest
import torch

import torch_npu
from ops.harness import FLOATS, check, leaves

every_dtype = pytest.mark.parametrize("dtype", FLOATS)


def gelu(x, approximate="none"):
    if approximate == "none":
        return x * torch.special.ndtr(x)
    return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def swish(x, slope=1.0):
    return x / (1 + torch.exp(-slope * x))


@every_dtype
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu(dtype, approximate):
    (x,) = leaves((3, 40), dtype=dtype)
    once = (dtype, approximate) == (torch.float32, "tanh")
    check(torch_npu.npu_gelu, gelu, x, approximate=approximate, opcheck=once)
    check(
        torch_npu.npu_gelu_mul, lambda x, approximate: gelu(x[:, :20], approximate) * x[:, 20:],
        x.detach(), approximate=approximate, opcheck=once,
    )  # fmt: skip


@every_dtype
@pytest.mark.parametrize("name", ["fast_gelu", "npu_fast_gelu"])
def test_fast_gelu(dtype, name):
    operator, (x,) = getattr(torch_npu, name), leaves((3, 40), dtype=dtype)
    check(operator, lambda x: swish(x, 1.702), x, opcheck=dtype == torch.float32)


@every_dtype
@pytest.mark.parametrize("dim", [0, -1])
def test_swiglu(dtype, dim):
    def reference(x, dim):
        a, b = x.chunk(2, dim)
        return swish(a) * b

    once = (dtype, dim) == (torch.float32, -1)
    check(torch_npu.npu_swiglu, reference, *leaves((4, 3, 10), dtype=dtype), dim, opcheck=once)


@every_dtype
@pytest.mark.parametrize(("dim", "approximate", "left"), [(-1, 1, False), (0, 0, True)])
def test_geglu(dtype, dim, approximate, left):
    def reference(x, *_):
        a, b = x.chunk(2, dim)
        activated = gelu(a if left else b, "tanh" if approximate else "none")
        return activated * (b if left else a), activated

    (x,) = leaves((4, 3, 10), dtype=dtype)
    once = left and dtype == torch.float32
    check(torch_npu.npu_geglu, reference, x, dim, approximate, left, opcheck=once)


@every_dtype
@pytest.mark.parametrize("interleaved", [False, True])
def test_clipped_swiglu(dtype, interleaved):
    def reference(x, group_index, dim, limit, interleaved):
        a, b = (x[:, ::2], x[:, 1::2]) if interleaved else x.chunk(2, 1)
        y = swish(a.clamp(max=limit), 1.702) * (b.clamp(-limit, limit) + 1)
        y[group_index.sum() :] = 0
        return y

    check(
        torch_npu.npu_clipped_swiglu, reference, torch.randn(5, 8, 3, dtype=dtype),
        group_index=torch.tensor([1, 3]), dim=1, limit=0.5, interleaved=interleaved,
        opcheck=interleaved and dtype == torch.float32,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("name", "x", "options", "message"),
    [
        ("npu_swiglu", torch.ones(2, 3), {}, "dimension 1 must be even"),
        ("npu_swiglu", torch.ones(2, 4), {"dim": 2}, "dim is 2, but it must be from -2 to 1"),
        ("npu_swiglu", torch.ones(2, 4).int(), {}, "int32, but it must be float16, bfloat16 or"),
        ("npu_gelu", torch.ones(2), {"approximate": "erf"}, "'erf', but it must be 'none' or"),
        ("npu_geglu", torch.ones(2), {"approximate": 2}, "approximate is 2"),
        ("npu_gelu_mul", torch.ones(1, 1026), {}, "1026, but it must be from 0 to 1024 on Ascend"),
    ],
)
def test_bad_arguments(name, x, options, message):
    with pytest.raises(RuntimeError, match=f"{name}: .*{message}"):
        getattr(torch_npu, name)(x.npu(), **options)
