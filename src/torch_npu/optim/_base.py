"""What the fused optimizers share: the chip's restrictions, clipping and the combined buffers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu._chips import rules

Group = dict[str, Any]
State = dict[str, Any]

_COMBINED_DTYPES = (torch.float32, torch.float16)


class NpuFusedOptimizerBase(torch.optim.Optimizer):
    """Updates float32 and float16 npu parameters. Gradients are zeroed, and never set to None."""

    is_fused_optimizer = True

    def __init__(self, params: Iterable[Any], default: Group) -> None:
        super().__init__(params, default)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            groups = [(group, self._trained([group])) for group in self.param_groups]
            self._before_step()
            for group, parameters in groups:
                self._update_group(group, parameters)
        return loss

    def zero_grad(self, set_to_none: bool = False) -> None:
        if set_to_none:
            raise ValueError("set_to_none is not supported in fused optimizers.")
        super().zero_grad(set_to_none=False)

    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> Tensor:
        """Scale all gradients down to a joint norm of `max_norm`, and return the norm before."""
        return clip(gradients(self._trained()), max_norm, norm_type)

    def get_combined_params(self) -> list[Tensor | None]:
        """A flat float32 and a flat float16 tensor, of which the trained parameters are views."""
        return _combined(self._trained())

    def get_combined_grads(self) -> list[Tensor | None]:
        """The same for their gradients."""
        return _combined(gradients(self._trained()))

    def _trained(self, groups: Sequence[Group] | None = None) -> list[Tensor]:
        groups = groups or self.param_groups
        parameters = [p for group in groups for p in group["params"] if p.grad is not None]
        name = type(self).__name__
        for p in parameters:
            if p.device.type != "npu":
                problem = f"{name} takes npu parameters only, but one is on {p.device}."
                rules.refuse(problem, "device", op=name)
            if p.grad.is_sparse:
                rules.refuse(f"{name} does not support sparse gradients.", op=name)
        for dtype in {p.dtype for p in parameters}.difference(_COMBINED_DTYPES):
            problem = f"{name} takes float32 or float16 parameters, not {dtype}."
            rules.limit(False, problem, op=name, error=TypeError)
        return parameters

    def _before_step(self) -> None:
        """A place for work that spans the groups."""

    def _update_group(self, group: Group, parameters: list[Tensor]) -> None:
        for p, grad in zip(parameters, gradients(parameters), strict=True):
            self._update(p, grad, self.state[p], group)

    def _update(self, p: Tensor, grad: Tensor, state: State, group: Group) -> None:
        raise NotImplementedError(f"{type(self).__name__} has no update rule.")


def options(**values: Any) -> Group:
    """An optimizer's defaults. No number among them may be negative."""
    for name, value in values.items():
        if isinstance(value, int | float) and not value >= 0:
            raise ValueError(f"Invalid {name}: {value}. It must not be negative.")
    return values


def buffer(state: State, name: str, like: Tensor, start: float = 0.0) -> Tensor:
    if name not in state:
        state[name] = torch.full_like(like, start)
    return state[name]


def count_step(state: State) -> int:
    state["step"] = state.get("step", 0) + 1
    return state["step"]


def with_decay(grad: Tensor, p: Tensor, group: Group) -> Tensor:
    return grad.add(p, alpha=group["weight_decay"]) if group["weight_decay"] else grad


def gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [p.grad for p in parameters if p.grad is not None]


def joint_norm(tensors: Sequence[Tensor], order: float = 2) -> Tensor:
    return torch.nn.utils.get_total_norm([tensor.float() for tensor in tensors], order)


@torch.no_grad()
def clip(grads: Sequence[Tensor], max_norm: float, order: float = 2) -> Tensor:
    norm = joint_norm(grads, order)
    if (factor := max_norm / (norm + 1e-6)) < 1:
        for grad in grads:
            grad.mul_(factor)
    return norm


@torch.no_grad()
def _combined(tensors: Sequence[Tensor]) -> list[Tensor | None]:
    by_dtype = ([t for t in tensors if t.dtype == dtype] for dtype in _COMBINED_DTYPES)
    return [_flattened(same) if same else None for same in by_dtype]


def _flattened(tensors: Sequence[Tensor]) -> Tensor:
    """Move the tensors into one buffer, unless they lie one after another already."""
    sizes, first = [tensor.numel() for tensor in tensors], tensors[0]
    if first.untyped_storage().nbytes() == sum(sizes) * first.itemsize:
        flat = first.detach().as_strided([sum(sizes)], [1], 0)
        pairs = zip(tensors, flat.split(sizes), strict=True)
        if all(t.is_contiguous() and t.data_ptr() == part.data_ptr() for t, part in pairs):
            return flat
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    for tensor, part in zip(tensors, flat.split(sizes), strict=True):
        tensor.data = part.view_as(tensor)
    return flat
