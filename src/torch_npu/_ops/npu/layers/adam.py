"""Adam steps. They update the weights and both moments, given as `out=(var, m, v)`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_npu._chips.catalogue import Family
from torch_npu._ops.define import A2_A3, ALL_CHIPS, checks, operator, wide, wrapper
from torch_npu._ops.define.binding import Arguments, Function
from torch_npu._ops.define.forms import Form, Run

State = tuple[Tensor, Tensor, Tensor]
_STATE = "Tensor(a!) var, Tensor(b!) m, Tensor(c!) v) -> (Tensor(a!), Tensor(b!), Tensor(c!))"


class _WithoutState(Form):
    note = "always raises, as the vendor's does: pass out=(var, m, v)"

    def __call__(self, run: Run, arguments: Arguments) -> NoReturn:
        checks.refuse("it is not implemented without out=(var, m, v).")


def _optimizer_step(
    name: str, arguments: str, results: str, chips: Family, no_effect: str = ""
) -> Callable[[Function], Function]:
    """Register both overloads, and the Python function that spreads `out` over three keywords."""

    @wrapper(name)
    def call(*args: Any, out: State | None = None, **kwargs: Any) -> State:
        if out is not None:
            if len(out) != 3:
                raise TypeError(f"{name}: out must be the three tensors (var, m, v).")
            kwargs |= zip(("var", "m", "v"), out, strict=True)
        return getattr(torch.ops.npu, name)(*args, **kwargs)

    call.__name__ = call.__qualname__ = name
    define = functools.partial(operator, chips=chips, no_effect=no_effect)
    plain = define(f"{name}({arguments}) -> {results}", form=_WithoutState())
    with_state = define(f"{name}.out({arguments}, *, {_STATE}")
    return lambda function: with_state(plain(function))


def _check(dtypes: Sequence[torch.dtype], var: Tensor, **others: Tensor | None) -> None:
    checks.require_shapes(var.shape, **others)
    checks.limit_same_dtype(dtypes, var=var, **others)


def _average(old: Tensor, new: Tensor, beta: float) -> Tensor:
    return beta * wide(old) + (1 - beta) * new


@_optimizer_step(
    "npu_apply_adam",
    "Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar beta1, Scalar beta2, "
    "Scalar epsilon, Tensor grad, bool? use_locking, bool? use_nesterov",
    "(Tensor, Tensor, Tensor)",
    ALL_CHIPS,
    no_effect="use_locking",
)
def apply_adam(
    power1: float, power2: float, lr: float, beta1: float, beta2: float, epsilon: float,
    grad: Tensor, nesterov: bool | None, var: Tensor, m: Tensor, v: Tensor,
) -> State:  # fmt: skip
    """One Adam step, in place. Pass the state as `out=(var, m, v)`.

        m = beta1 * m + (1 - beta1) * grad
        v = beta2 * v + (1 - beta2) * grad ** 2
        var -= lr * sqrt(1 - beta2_power) / (1 - beta1_power) * m / (sqrt(v) + epsilon)

    Args:
        beta1_power, beta2_power: each beta to the power of this step's number.
        lr, beta1, beta2, epsilon: as in the formula.
        grad: float16 or float32.
        use_nesterov: steps along `beta1 * m + (1 - beta1) * grad` instead of the new m.
        var, m, v: the weights and both moments, with the shape and dtype of `grad`.

    Returns:
        `var`, `m` and `v`.

    Evidence: op-plugin's torch_npu-npu_apply_adam.md and test_apply_adam.py.
    """
    _check(checks.OLDER_FLOATS, var, grad=grad, m=m, v=v)
    grad = wide(grad)
    mean, square = _average(m, grad, beta1), _average(v, grad.square(), beta2)
    direction = _average(mean, grad, beta1) if nesterov else mean
    rate = lr * math.sqrt(1 - power2) if power2 <= 1 else math.nan
    step = rate * direction / (square.sqrt() + epsilon) / (1 - power1)
    return var.copy_(var - step), m.copy_(mean), v.copy_(square)


@_optimizer_step(
    "npu_bert_apply_adam",
    "Scalar lr, Scalar beta1, Scalar beta2, Scalar epsilon, Tensor grad, Scalar max_grad_norm, "
    "Scalar global_grad_norm, Scalar weight_decay, Scalar? step_size=None, int adam_mode=0",
    "(Tensor var, Tensor m, Tensor v)",
    A2_A3,
)
def bert_apply_adam(
    lr: float, beta1: float, beta2: float, epsilon: float, grad: Tensor, max_norm: float,
    norm: float, decay: float, step_size: float | None, mode: int,
    var: Tensor, m: Tensor, v: Tensor,
) -> State:  # fmt: skip
    """One step of BERT's Adam, which has no bias correction. Pass the state as `out=(var, m, v)`.

        m = beta1 * m + (1 - beta1) * grad
        v = beta2 * v + (1 - beta2) * grad ** 2
        var -= lr * m / (sqrt(v) + epsilon) + lr * weight_decay * var

    Args:
        lr, beta1, beta2, epsilon, weight_decay: as in the formula.
        grad: float16 or float32.
        max_grad_norm, global_grad_norm: in mode 0, a positive `max_grad_norm` only turns clipping
            on: `grad` is divided by `global_grad_norm` if that is finite and above 1.
        step_size: in mode 1, it replaces the first `lr`.
        adam_mode: 0 or 1.
        var, m, v: the weights and both moments, with the shape and dtype of `grad`.

    Returns:
        `var`, `m` and `v`.

    Differences: the page has no formula, and the vendor's test pins only the moments and a step of
    zero. The clipping and the step are a guess.

    Evidence: op-plugin's torch_npu-npu_bert_apply_adam.md, BertApplyAdamKernelNpu.cpp and
    test_npu_bertapplyadam.py.
    """
    _check(checks.OLDER_FLOATS, var, grad=grad, m=m, v=v)
    checks.require_choice("adam_mode", mode, (0, 1))
    clips = mode == 0 and max_norm > 0 and 1 < norm < math.inf
    grad = wide(grad) / norm if clips else wide(grad)
    mean, square = _average(m, grad, beta1), _average(v, grad.square(), beta2)
    rate = lr if mode == 0 or step_size is None else step_size
    step = rate * mean / (square.sqrt() + epsilon) + lr * decay * wide(var)
    return var.copy_(var - step), m.copy_(mean), v.copy_(square)


@_optimizer_step(
    "npu_apply_adam_w",
    "Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar weight_decay, Scalar beta1, "
    "Scalar beta2, Scalar epsilon, Tensor grad, Tensor? max_grad_norm, bool? amsgrad, "
    "bool? maximize",
    "(Tensor, Tensor, Tensor)",
    ALL_CHIPS,
)
def apply_adam_w(
    beta1_power: float, beta2_power: float, lr: float, weight_decay: float, beta1: float,
    beta2: float, epsilon: float, grad: Tensor, least_v: Tensor | None, amsgrad: bool | None,
    maximize: bool | None, var: Tensor, m: Tensor, v: Tensor,
) -> State:  # fmt: skip
    """One AdamW step, in place. Pass the state as `out=(var, m, v)`.

        m = beta1 * m + (1 - beta1) * grad
        v = beta2 * v + (1 - beta2) * grad ** 2
        step = m / (1 - beta1_power * beta1) / (sqrt(v / (1 - beta2_power * beta2)) + epsilon)
        var = var * (1 - lr * weight_decay) - lr * step

    Args:
        beta1_power, beta2_power: the betas' powers at the step before, so 1 at the first step.
        lr, weight_decay, beta1, beta2, epsilon: as in the formula.
        grad: float16, bfloat16 or float32.
        amsgrad, max_grad_norm: keep v at or above this tensor. Only `generic` takes `amsgrad`.
        maximize: negates `grad`.
        var, m, v: the weights and both moments, with the shape and dtype of `grad`.

    Returns:
        `var`, `m` and `v`.

    Evidence: op-plugin's ApplyAdamWKernelNpu.cpp and test_apply_adam_w.py.
    """
    checks.require(least_v is not None or not amsgrad, "amsgrad needs max_grad_norm.")
    _check(checks.FLOATS, var, m=m, v=v, grad=grad, max_grad_norm=least_v)
    checks.limit(not amsgrad, "amsgrad must be False")
    grad = -wide(grad) if maximize else wide(grad)
    new_m = (wide(m) * beta1).add_(grad, alpha=1 - beta1)
    new_v = (wide(v) * beta2).addcmul_(grad, grad, value=1 - beta2)
    if amsgrad and least_v is not None:
        new_v = new_v.maximum(least_v)
    denominator = (new_v / (1 - beta2_power * beta2)).sqrt_().add_(epsilon)
    step = (new_m / (1 - beta1_power * beta1)).div_(denominator)
    var.copy_((wide(var) * (1 - lr * weight_decay)).sub_(step, alpha=lr))
    return var, m.copy_(new_m), v.copy_(new_v)
