import pytest
import torch

import chips
import torch_npu
from fused.harness import FLOATS, check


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
