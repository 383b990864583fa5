import pytest
import torch

import chips
import torch_npu
from ops.harness import FLOATS, HALVES, check


def rms_norm(x, gamma, epsilon=1e-6):
    rows = x.shape[: x.dim() - gamma.dim()]
    rstd = (x.reshape(*rows, -1).norm(dim=-1) ** 2 / gamma.numel() + epsilon) ** -0.5
    y = torch.nn.functional.rms_norm(x, gamma.shape, gamma, epsilon)
    return y, rstd.reshape(*rows, *[1] * gamma.dim())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("normalised", [(24,), (5, 24)])
def test_rms_norm(dtype, normalised):
    x = torch.randn(3, 5, 24, dtype=dtype, requires_grad=True)
    gamma = torch.randn(normalised, dtype=dtype, requires_grad=True)
    once = dtype == torch.float32 and len(normalised) == 1
    y, rstd = check(torch_npu.npu_rms_norm, rms_norm, x, gamma, epsilon=1e-3, opcheck=once)
    assert (y.dtype, rstd.dtype, rstd.requires_grad) == (dtype, torch.float32, False)


def test_the_weight_is_required():
    with pytest.raises(RuntimeError, match="gamma"):
        torch_npu.npu_rms_norm(torch.ones(2, 8).npu(), None)


def test_cpu_tensors_are_refused():
    with pytest.raises(NotImplementedError, match=r"npu_rms_norm.*'CPU' backend: self is on cpu"):
        torch_npu.npu_rms_norm(torch.ones(2, 8), torch.ones(8))


def test_the_generic_chip_lifts_dtype_limits_but_not_shape_checks():
    x, gamma = torch.randn(2, 8), torch.randn(8).half()
    with pytest.raises(RuntimeError, match=r"npu_rms_norm: gamma has dtype float16.*float32"):
        torch_npu.npu_rms_norm(x.npu(), gamma.npu())
    with chips.chip("generic"):
        check(torch_npu.npu_rms_norm, rms_norm, x, gamma)
        with pytest.raises(RuntimeError, match=r"gamma has shape \(7,\)"):
            torch_npu.npu_rms_norm(x.npu(), gamma[:7].npu())


@pytest.mark.parametrize("dtype", FLOATS)
def test_gemma_rms_norm(dtype):
    x, gamma = torch.randn(3, 24, dtype=dtype), torch.randn(24, dtype=dtype)
    operator = torch_npu.npu_gemma_rms_norm
    check(operator, lambda x, g: rms_norm(x, g + 1), x, gamma, opcheck=dtype == torch.float32)


def in_place(x1, x2, gamma):
    y, rstd = rms_norm(x2.add_(x1), gamma)
    x1.copy_(y)
    return rstd


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("npu_add_rms_norm", lambda a, b, g: (*rms_norm(a + b, g), a + b)),
        (
            "npu_add_rms_norm_cast",
            lambda a, b, g: (rms_norm(a + b, g)[0], *rms_norm(a + b, g), a + b),
        ),
        ("npu_add_rms_norm_v2_functional", lambda a, b, g: (*rms_norm(a + b, g)[::-1], a + b)),
        ("npu_add_rms_norm_v2", in_place),
    ],
)
def test_add_rms_norm(name, reference, dtype):
    x1, x2, gamma = (torch.randn(shape, dtype=dtype) for shape in [(3, 24), (3, 24), 24])
    check(getattr(torch_npu, name), reference, x1, x2, gamma, opcheck=dtype == torch.float16)


def test_add_rms_norm_does_not_broadcast():
    x = torch.ones(3, 8).npu()
    with pytest.raises(RuntimeError, match=r"x2 has shape \(1, 8\), but it must be \(3, 8\)"):
        torch_npu.npu_add_rms_norm(x, x[:1], x[0])
