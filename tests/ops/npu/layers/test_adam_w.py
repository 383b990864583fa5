import pytest
import torch

import chips
import torch_npu
from ops.harness import FLOATS, check, to_npu

STEP = 3
SCALARS = 0.9 ** (STEP - 1), 0.99 ** (STEP - 1), 0.1, 0.05, 0.9, 0.99, 1e-6


def reference(*arguments, var, m, v):
    grad, largest, amsgrad, maximize = arguments[7:]
    optimizer = torch.optim.AdamW([var], 0.1, (0.9, 0.99), 1e-6, 0.05, amsgrad, maximize=maximize)
    state = {"step": torch.tensor(STEP - 1.0), "exp_avg": m, "exp_avg_sq": v}
    optimizer.state[var] = state | ({"max_exp_avg_sq": largest.clone()} if amsgrad else {})
    var.grad = grad
    optimizer.step()
    return var, m, v.copy_(optimizer.state[var]["max_exp_avg_sq"]) if amsgrad else v


def state(dtype=torch.float32):
    var, m, v = torch.randn(3, 4, 5, dtype=dtype)
    return {"var": var.clone(), "m": m.clone(), "v": v.abs()}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("maximize", [False, True])
def test_a_step_is_that_of_torch_optim(dtype, maximize):
    check(
        torch.ops.npu.npu_apply_adam_w.out, reference, *SCALARS, torch.randn(4, 5, dtype=dtype),
        None, False, maximize, **state(dtype), opcheck=maximize and dtype == torch.float32,
    )  # fmt: skip


def test_amsgrad_needs_the_generic_chip():
    arguments = *SCALARS, torch.randn(4, 5), torch.rand(4, 5), True, False
    with pytest.raises(RuntimeError, match="amsgrad must be False"):
        torch_npu.npu_apply_adam_w(*to_npu(arguments), out=to_npu(tuple(state().values())))
    with chips.chip("generic"):
        check(torch_npu.npu_apply_adam_w, reference, *arguments, **state())
