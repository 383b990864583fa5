"""Maxima and minima with int32 indices, and sorting without indices."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.gradients import Call, Gradient
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.legacy.gather_scatter import scatter


def _backward(
    grad: Tensor, dim: int, indices: Tensor, sizes: Sequence[int], keepdim: bool
) -> Tensor:
    if not sizes:
        return grad
    if keepdim:
        grad, indices = grad.squeeze(dim), indices.squeeze(dim)
    return scatter(grad.new_zeros(sizes), indices, grad, dim)


def _register(name: str, reduce: Callable[..., Any]) -> None:
    def gradient(call: Call, grad: Tensor) -> dict[str, Tensor]:
        backward = getattr(torch.ops.npu, f"{name}_backward")
        return {"self": backward(grad, call.dim, call.results[1], call.self.shape, call.keepdim)}

    @operator(
        f"{name}.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)",
        gradient=Gradient(gradient, saved_results=[1], shape_only=["self"]),
    )
    def forward(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
        values, indices = reduce(x, dim, keepdim)
        return values, indices.int()

    operator(
        f"{name}_backward(Tensor grad, int dim, Tensor indices, SymInt[] sizes, bool keepdim)"
        " -> Tensor"
    )(_backward)


_register("npu_max", torch.max)
_register("npu_min", torch.min)


@operator("npu_sort_v2(Tensor self, int dim=-1, bool descending=False) -> Tensor", with_out=True)
def sort(x: Tensor, dim: int, descending: bool) -> Tensor:
    return x.sort(checks.require_dim("dim", dim, x), descending).values
