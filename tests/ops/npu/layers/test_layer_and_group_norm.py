import pytest
import torch
from torch.nn import functional

import torch_npu
from ops.harness import FLOATS, check, leaves


def standardise(x, eps):
    mean = x.mean(-1, keepdim=True)
    rstd = (((x - mean) ** 2).mean(-1, keepdim=True) + eps) ** -0.5
    return (x - mean) * rstd, mean, rstd


@pytest.mark.parametrize(
    "dtypes", [*([dtype] * 3 for dtype in FLOATS), (torch.float16, torch.float32, torch.float32)]
)
def test_add_layer_norm(dtypes):
    def reference(x1, x2, gamma, beta, epsilon, additional_output):
        unit, mean, rstd = standardise(x1 + x2, epsilon)
        return unit * gamma + beta, mean, rstd, x1 + x2

    sums = [*leaves((2, 3, 24), dtype=dtypes[0]), *leaves((2, 3, 24), dtype=dtypes[1])]
    arguments = *sums, *leaves(24, 24, dtype=dtypes[2]), 1e-3, True
    once = dtypes[0] == torch.float32
    assert (
        check(torch_npu.npu_add_layer_norm, reference, *arguments, opcheck=once)[0].dtype
        == dtypes[1]
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_deep_norm(dtype):
    def reference(x, gx, beta, gamma, alpha):
        unit, mean, rstd = standardise((alpha * x + gx).flatten(1), 1e-6)
        return mean[..., None], rstd[..., None], unit.view_as(x) * gamma + beta

    tensors = leaves((3, 2, 12), (3, 2, 12), (2, 12), (2, 12), dtype=dtype)
    check(torch_npu.npu_deep_norm, reference, *tensors, 0.7, opcheck=dtype == torch.float32)


@pytest.mark.parametrize("dtype", FLOATS)
def test_layer_norm_eval(dtype):
    def reference(x, shape, weight=1, bias=0):
        return standardise(x, 1e-5)[0] * weight + bias

    x, weight, bias = (torch.randn(shape, dtype=dtype) for shape in [(3, 24), 24, 24])
    operator = torch_npu.npu_layer_norm_eval
    check(operator, reference, x, [24])
    check(operator, reference, x, [24], weight, bias, opcheck=dtype == torch.float32)
    with pytest.raises(RuntimeError, match=r"normalized_shape is \[3\]"):
        operator(x.npu(), [3])


def group_norm_swish(x, groups, weight, bias, eps=1e-5, scale=1.0):
    _, mean, rstd = standardise(x.reshape(len(x), groups, -1), eps)
    y = functional.group_norm(x, groups, weight, bias, eps)
    return y / (1 + torch.exp(-scale * y)), mean[..., 0], rstd[..., 0]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("affine", [False, True])
def test_group_norm_silu(dtype, affine):
    def reference(x, weight, bias, groups):
        return group_norm_swish(x, groups, weight, bias)

    x, parameters = torch.randn(2, 6, 5, dtype=dtype), torch.randn(2, 6) if affine else [None] * 2
    once = affine and dtype == torch.float32
    results = check(torch_npu.npu_group_norm_silu, reference, x, *parameters, 3, opcheck=once)
    assert {result.dtype for result in results} == {dtype}


def test_group_norm_swish():
    x, weight, bias = leaves((2, 6, 5, 2), 6, 6)
    operator = torch_npu.npu_group_norm_swish
    check(operator, group_norm_swish, x, 2, weight, bias, 1e-3, 1.7, opcheck=True)
    x, weight, bias = (tensor.detach().half() for tensor in (x, weight, bias))
    check(operator, group_norm_swish, x, 2, weight, bias)
    with pytest.raises(RuntimeError, match="groups is 4, but it must divide the 6 channels"):
        operator(x.npu(), 4, weight.npu(), bias.npu())
