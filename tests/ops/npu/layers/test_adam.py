import pytest
import torch

import torch_npu
from ops.harness import check, check_registration

DTYPES = (torch.float32, torch.float16)


def state(dtype):
    return torch.randn(9).to(dtype), torch.randn(9).to(dtype), torch.rand(9).to(dtype) + 0.1


def moments(grad, m, v):
    return m.lerp_(grad, 1 - 0.9), v.lerp_(grad**2, 1 - 0.99)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("nesterov", [False, True])
def test_apply_adam(dtype, nesterov):
    def reference(power1, power2, lr, beta1, beta2, epsilon, grad, _, nesterov, out):
        m, v = moments(grad, *out[1:])
        ahead = m.lerp(grad, 1 - beta1) if nesterov else m
        out[0].addcdiv_(ahead, v.sqrt() + epsilon, value=-lr * (1 - power2) ** 0.5 / (1 - power1))
        return out

    args = 0.9**3, 0.99**3, 0.1, 0.9, 0.99, 1e-3, torch.randn(9).to(dtype), None, nesterov
    check(torch_npu.npu_apply_adam, reference, *args, out=state(dtype))
    if nesterov and dtype == torch.float32:
        written = dict(zip(["var", "m", "v"], state(dtype), strict=True))
        check_registration(torch.ops.npu.npu_apply_adam.out, *args, **written)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("max_norm", "mode", "divisor", "rate"), [(-1, 0, 1, 0.1), (1, 0, 4, 0.1), (1, 1, 1, 0.3)]
)
def test_bert_apply_adam(dtype, max_norm, mode, divisor, rate):
    def reference(lr, beta1, beta2, epsilon, grad, max_norm, norm, decay, *_, out):
        m, v = moments(grad / divisor, *out[1:])
        out[0].mul_(1 - lr * decay).addcdiv_(m, v.sqrt() + epsilon, value=-rate)
        return out

    args = 0.1, 0.9, 0.99, 1e-3, torch.randn(9).to(dtype), max_norm, 4.0, 0.2, 0.3, mode
    check(torch_npu.npu_bert_apply_adam, reference, *args, out=state(dtype))
    if mode and dtype == torch.float32:
        written = dict(zip(["var", "m", "v"], state(dtype), strict=True))
        check_registration(torch.ops.npu.npu_bert_apply_adam.out, *args, **written)


def test_the_state_is_required():
    with pytest.raises(RuntimeError, match=r"npu_apply_adam: .* out=\(var, m, v\)"):
        torch_npu.npu_apply_adam(0.9, 0.9, 0.1, 0.9, 0.9, 0.1, torch.ones(2).npu(), None, None)
