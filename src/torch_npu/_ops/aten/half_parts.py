"""Half-precision operators that use a small part of a large tensor, and widen only that.

Each runs on a float32 twin that is left unwritten, but for the elements that the call uses. So
ATen still checks the call and does the arithmetic, and no time is spent on the rest.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.bridge import WIDENS, route
from torch_npu._ops.library import aten

_ops = torch.ops.aten
_KEY = "IPU"  # otherwise unused
_Part = tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], object]]  # to get and to set


def _elements(dim: int, index: Tensor, *others: Any) -> _Part:
    return lambda x: x.gather(dim, index), lambda x, part: x.scatter_(dim, index, part)


def _slices(dim: int, index: Tensor, *others: Any) -> _Part:
    return lambda x: x.index_select(dim, index), lambda x, part: x.index_copy_(dim, index, part)


def _indexed(indices: list[Tensor | None], *others: Any) -> _Part:
    return lambda x: _ops.index(x, indices), lambda x, part: _ops.index_put_(x, indices, part)


def _taken(index: Tensor, *others: Any) -> _Part:
    return lambda x: x.take(index), lambda x, part: x.put_(index, part)


def _widened(value: Any) -> Any:
    """The chip takes int32 indices where ATen may not."""
    if not isinstance(value, Tensor):
        return value
    if value.dtype == torch.int32:
        return value.long()
    return value.float() if value.is_floating_point() else value


def _twin(x: Tensor, part: _Part) -> Tensor | None:
    """None for a bad index, which the operator itself is left to name."""
    twin = torch.empty_like(x, dtype=torch.float32)
    try:
        part[1](twin, part[0](x).float())
    except (IndexError, RuntimeError):
        return None
    return twin


def _update(operator: Any, find: Callable[..., _Part]) -> Callable[..., Tensor]:
    def kernel(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        args = tuple(map(_widened, args))
        get, put = part = find(*args)
        twin = _twin(x, part)
        wide = operator(x.float() if twin is None else twin, *args, **kwargs)
        if twin is None:
            return x.copy_(wide)
        # ATen's own scatter widens the whole of a half-precision tensor.
        put(x.view(torch.int16), get(twin).to(x.dtype).view(torch.int16))
        return x

    return kernel


def _likelihood_loss(operator: Any) -> Callable[..., tuple[Tensor, ...]]:
    def kernel(
        x: Tensor, target: Tensor, weight: Tensor | None, *options: int
    ) -> tuple[Tensor, ...]:
        twin, dim = None, min(x.dim() - 1, 1)
        if target.dim() == x.dim() - 1:
            twin = _twin(x, _elements(dim, target.long().clamp(0, x.shape[dim] - 1).unsqueeze(dim)))
        results = operator(
            x.float() if twin is None else twin, _widened(target), _widened(weight), *options
        )
        return tuple(result.to(x.dtype) for result in results)

    return kernel


def register() -> None:
    kernels: dict[str, Callable[..., Any]] = {
        "scatter_.src": _update(_ops.scatter_.src, _elements),
        "scatter_add_": _update(_ops.scatter_add_.default, _elements),
        "scatter_reduce_.two": _update(_ops.scatter_reduce_.two, _elements),
        "index_add_": _update(_ops.index_add_.default, _slices),
        "index_reduce_": _update(_ops.index_reduce_.default, _slices),
        "_index_put_impl_": _update(_ops._index_put_impl_.default, _indexed),
        "put_": _update(_ops.put_.default, _taken),
        "nll_loss_forward": _likelihood_loss(_ops.nll_loss_forward.default),
        "nll_loss2d_forward": _likelihood_loss(_ops.nll_loss2d_forward.default),
    }
    for name, kernel in kernels.items():
        aten.impl(name, kernel, _KEY)
        route(name, for_parts=_KEY, **WIDENS)
