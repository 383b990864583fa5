"""Maxima and minima with int32 indices, and sorting without indices."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, checks, operator
from torch_npu._ops.define.forms import RESIZED
from torch_npu._ops.define.gradients import Call, Gradient
from torch_npu._ops.npu.legacy.gather_scatter import scatter


def _backward(
    grad: Tensor, dim: int, indices: Tensor, sizes: Sequence[int], keepdim: bool
) -> Tensor:
    """The gradient of `npu_max` or `npu_min`.

        y = zeros(sizes).scatter(dim, indices, grad)

    Args:
        grad, indices: the values' gradient, and the forward call's indices.
        dim, keepdim, sizes: as in that call, and its input's shape.

    Returns:
        y.

    Evidence: op-plugin's torch_npu-npu_max.md and torch_npu-npu_min.md (beta).
    """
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
        ALL_CHIPS,
        gradient=Gradient(gradient, saved_results=[1], shape_only=["self"]),
    )
    def forward(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
        """The greatest (`npu_max`) or least (`npu_min`) values along a dimension.

            values, indices = torch.max(self, dim, keepdim)    or torch.min

        Args:
            self, dim: a tensor, and the dimension to reduce.
            keepdim: whether that dimension stays, with size 1.

        Returns:
            values, and indices in int32.

        Evidence: op-plugin's torch_npu-npu_max.md and torch_npu-npu_min.md (beta).
        """
        values, indices = reduce(x, dim, keepdim)
        return values, indices.int()

    operator(
        f"{name}_backward(Tensor grad, int dim, Tensor indices, SymInt[] sizes, bool keepdim)"
        " -> Tensor",
        ALL_CHIPS,
    )(_backward)


_register("npu_max", torch.max)
_register("npu_min", torch.min)


@operator(
    "npu_sort_v2(Tensor self, int dim=-1, bool descending=False) -> Tensor", ALL_CHIPS, out=RESIZED
)
def sort(x: Tensor, dim: int, descending: bool) -> Tensor:
    """Sorts, without returning the indices.

        y = self.sort(dim, descending).values

    Args:
        self, dim: a tensor, and the dimension to sort along.
        descending: whether the greatest comes first.

    Returns:
        y.

    Differences: the vendor documents only the last dimension. Here any is accepted.

    Evidence: op-plugin's torch_npu-npu_sort_v2.md (beta).
    """
    return x.sort(checks.require_dim("dim", dim, x), descending).values
