"""Adam and its relatives."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import required

from torch_npu.optim._base import (
    Group,
    NpuFusedOptimizerBase,
    State,
    buffer,
    clip,
    count_step,
    gradients,
    joint_norm,
    options,
    with_decay,
)

Betas = tuple[float, float]

_LARGEST_TRUSTED_NORM = 10
# The share of the learning rate after the warm-up, from the progress and the warm-up's length.
_SCHEDULES: dict[str, Callable[[float, float], float]] = {
    "warmup_constant": lambda done, warmup: 1.0,
    "warmup_cosine": lambda done, warmup: (1 + math.cos(math.pi * done)) / 2,
    "warmup_linear": lambda done, warmup: max((1 - done) / (1 - warmup), 0.0),
    "warmup_poly": lambda done, warmup: math.sqrt(max(1 - done, 0.0)),
}


class NpuFusedAdam(NpuFusedOptimizerBase):
    """The rule of `torch.optim.Adam`."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, _adam_options(lr, betas, eps, weight_decay, amsgrad=amsgrad))

    def _update(self, p: Tensor, grad: Tensor, state: State, group: Group) -> None:
        mean, root, step_size = _corrected_moments(with_decay(grad, p, group), state, group)
        p.addcdiv_(mean, root, value=-step_size)


class NpuFusedAdamW(NpuFusedOptimizerBase):
    """The rule of `torch.optim.AdamW`."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, _adam_options(lr, betas, eps, weight_decay, amsgrad=amsgrad))

    def _update(self, p: Tensor, grad: Tensor, state: State, group: Group) -> None:
        mean, root, step_size = _corrected_moments(grad, state, group)
        p.mul_(1 - group["lr"] * group["weight_decay"]).addcdiv_(mean, root, value=-step_size)


class NpuFusedAdamP(NpuFusedOptimizerBase):
    """AdamW that does not move a scale-invariant weight along its own direction."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        delta: float = 0.1,
        wd_ratio: float = 0.1,
        nesterov: bool = False,
    ) -> None:
        extra = options(delta=delta, wd_ratio=wd_ratio, nesterov=nesterov)
        super().__init__(params, _adam_options(lr, betas, eps, weight_decay, **extra))

    def _update(self, p: Tensor, grad: Tensor, state: State, group: Group) -> None:
        mean, root, step_size = _corrected_moments(grad, state, group)
        move = (grad.lerp(mean, group["betas"][0]) if group["nesterov"] else mean) / root
        decay = group["lr"] * group["weight_decay"]
        for rows in (len(p), 1) if p.dim() > 1 else ():  # by channel, then as a whole
            radial, slope = (_unit_rows(t.reshape(rows, -1), group["eps"]) for t in (p, grad))
            if (radial * slope).sum(1).abs().max() < group["delta"] / math.sqrt(radial.shape[1]):
                along = (radial * move.reshape(rows, -1)).sum(1, keepdim=True)
                move, decay = move - (radial * along).view_as(p), decay * group["wd_ratio"]
                break
        p.mul_(1 - decay).sub_(move, alpha=step_size)


class NpuFusedLamb(NpuFusedOptimizerBase):
    """Adam without bias correction, with each tensor's step scaled to that tensor's norm."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        adam: bool = False,
        use_global_grad_norm: bool = False,
    ) -> None:
        super().__init__(params, _adam_options(lr, betas, eps, weight_decay))
        self.adam, self.use_global_grad_norm = adam, use_global_grad_norm
        self.global_grad_norm = 1.0

    def _before_step(self) -> None:
        if self.use_global_grad_norm:
            self.global_grad_norm = float(joint_norm(gradients(self._trained())))

    def _update(self, p: Tensor, grad: Tensor, state: State, group: Group) -> None:
        mean, squares = _moments(grad / max(self.global_grad_norm, 1.0), state, group["betas"])
        move = with_decay(mean / (squares.sqrt() + group["eps"]), p, group)
        if not self.adam:
            size, length = joint_norm([p]).clamp(max=_LARGEST_TRUSTED_NORM), joint_norm([move])
            move *= torch.where((size == 0) | (length == 0), 1.0, size / length)
        p.sub_(move, alpha=group["lr"])


class NpuFusedBertAdam(NpuFusedOptimizerBase):
    """BERT's Adam: no bias correction, with its own warm-up and gradient clipping."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = required,
        warmup: float = -1,
        t_total: int = -1,
        schedule: str = "warmup_linear",
        b1: float = 0.9,
        b2: float = 0.999,
        e: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float = 1.0,
    ) -> None:
        if not (0 <= warmup < 1 or warmup == -1):
            raise ValueError(f"Invalid warmup: {warmup}. It must be in [0, 1), or -1 for none.")
        if schedule not in _SCHEDULES:
            raise ValueError(f"Invalid schedule: {schedule!r}. Choose from {list(_SCHEDULES)}.")
        _check_betas((b1, b2))
        defaults = options(lr=lr, schedule=schedule, b1=b1, b2=b2, e=e, weight_decay=weight_decay)
        defaults.update(warmup=warmup, t_total=t_total, max_grad_norm=max_grad_norm)
        super().__init__(params, defaults)

    def _update_group(self, group: Group, parameters: list[Tensor]) -> None:
        if group["max_grad_norm"] > 0:  # the vendor clips each of a group's combined buffers
            for dtype in {p.dtype for p in parameters}:
                clip(gradients(p for p in parameters if p.dtype == dtype), group["max_grad_norm"])
        super()._update_group(group, parameters)

    def _update(self, p: Tensor, grad: Tensor, state: State, group: Group) -> None:
        rate, warmup = group["lr"], group["warmup"]
        if group["t_total"] != -1:
            done = state.get("step", 0) / group["t_total"]
            rate *= done / warmup if done < warmup else _SCHEDULES[group["schedule"]](done, warmup)
        mean, squares = _moments(grad, state, (group["b1"], group["b2"]))
        p.sub_(with_decay(mean / (squares.sqrt() + group["e"]), p, group), alpha=rate)


def _check_betas(betas: Betas) -> None:
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"Invalid betas: {betas}. They must be two numbers in [0, 1).")


def _adam_options(lr: float, betas: Betas, eps: float, weight_decay: float, **more: Any) -> Group:
    _check_betas(betas)
    return options(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **more)


def _moments(grad: Tensor, state: State, betas: Betas) -> tuple[Tensor, Tensor]:
    """Advance the running means of the gradient and of its square."""
    count_step(state)
    mean = buffer(state, "exp_avg", grad).lerp_(grad, 1 - betas[0])
    squares = buffer(state, "exp_avg_sq", grad).mul_(betas[1])
    return mean, squares.addcmul_(grad, grad, value=1 - betas[1])


def _corrected_moments(grad: Tensor, state: State, group: Group) -> tuple[Tensor, Tensor, float]:
    """The numerator, the denominator and the size of Adam's step."""
    mean, squares = _moments(grad, state, group["betas"])
    if group.get("amsgrad"):
        squares = buffer(state, "max_exp_avg_sq", grad).clamp_(min=squares)
    first, second = (1 - beta ** state["step"] for beta in group["betas"])
    return mean, squares.sqrt() / math.sqrt(second) + group["eps"], group["lr"] / first


def _unit_rows(matrix: Tensor, eps: float) -> Tensor:
    return matrix / (matrix.norm(dim=1, keepdim=True) + eps)
