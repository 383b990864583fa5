"""SGD, Adadelta and the two forms of RMSprop."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim.optimizer import required

from torch_npu.optim._base import (
    Group,
    NpuFusedOptimizerBase,
    State,
    buffer,
    count_step,
    options,
    with_decay,
)


class NpuFusedSGD(NpuFusedOptimizerBase):
    """The rule of `torch.optim.SGD`."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = required,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening.")
        defaults = options(lr=lr, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov)
        super().__init__(params, defaults | {"dampening": dampening})

    def _update(self, p: Tensor, grad: Tensor, state: State, group: Group) -> None:
        grad = with_decay(grad, p, group)
        if momentum := group["momentum"]:
            weight = 1 - group["dampening"] if "momentum_buffer" in state else 1
            velocity = buffer(state, "momentum_buffer", p).mul_(momentum).add_(grad, alpha=weight)
            grad = grad.add(velocity, alpha=momentum) if group["nesterov"] else velocity
        p.sub_(grad, alpha=group["lr"])


class NpuFusedAdadelta(NpuFusedOptimizerBase):
    """The rule of `torch.optim.Adadelta`."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
    ) -> None:
        if rho > 1:
            raise ValueError(f"Invalid rho: {rho}. It must be at most 1.")
        super().__init__(params, options(lr=lr, rho=rho, eps=eps, weight_decay=weight_decay))

    def _update(self, p: Tensor, grad: Tensor, state: State, group: Group) -> None:
        count_step(state)
        grad, fresh, eps = with_decay(grad, p, group), 1 - group["rho"], group["eps"]
        grad_squares = buffer(state, "square_avg", p).lerp_(grad.square(), fresh)
        move_squares = buffer(state, "acc_delta", p)
        move = (move_squares + eps).sqrt() / (grad_squares + eps).sqrt() * grad
        move_squares.lerp_(move.square(), fresh)
        p.sub_(move, alpha=group["lr"])


class NpuFusedRMSprop(NpuFusedOptimizerBase):
    """The rule of `torch.optim.RMSprop`."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
    ) -> None:
        defaults = options(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay)
        super().__init__(params, defaults | options(momentum=momentum, centered=centered))

    def _update(self, p: Tensor, grad: Tensor, state: State, group: Group) -> None:
        grad = with_decay(grad, p, group)
        move = grad / (_variance(grad, state, group, start=0).sqrt() + group["eps"])
        p.sub_(_with_momentum(move, state, group), alpha=group["lr"])


class NpuFusedRMSpropTF(NpuFusedOptimizerBase):
    """TensorFlow's RMSprop: the mean square starts at one, and `eps` lies under the root."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.9,
        eps: float = 1e-10,
        weight_decay: float = 0,
        momentum: float = 0.0,
        centered: bool = False,
        decoupled_decay: bool = False,
        lr_in_momentum: bool = True,
    ) -> None:
        defaults = options(
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            decoupled_decay=decoupled_decay,
            lr_in_momentum=lr_in_momentum,
        )
        super().__init__(params, defaults)

    def _update(self, p: Tensor, grad: Tensor, state: State, group: Group) -> None:
        if group["decoupled_decay"]:
            p.mul_(1 - group["weight_decay"])
        else:
            grad = with_decay(grad, p, group)
        move = grad / (_variance(grad, state, group, start=1) + group["eps"]).sqrt()
        if group["lr_in_momentum"]:
            p.sub_(_with_momentum(move * group["lr"], state, group))
        else:
            p.sub_(_with_momentum(move, state, group), alpha=group["lr"])


def _variance(grad: Tensor, state: State, group: Group, start: float) -> Tensor:
    count_step(state)
    fresh = 1 - group["alpha"]
    squares = buffer(state, "square_avg", grad, start).lerp_(grad.square(), fresh)
    if group["centered"]:
        return squares - buffer(state, "grad_avg", grad).lerp_(grad, fresh).square()
    return squares


def _with_momentum(move: Tensor, state: State, group: Group) -> Tensor:
    if not group["momentum"]:
        return move
    return buffer(state, "momentum_buffer", move).mul_(group["momentum"]).add_(move)
