"""Gated linear units: one half of a tensor is activated, and multiplies the other."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from torch_npu._ops.define import checks
from torch_npu._ops.define.gradients import Call, Gradient
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.layers import kernels
from torch_npu._ops.npu.layers.gelu import APPROXIMATIONS


def _halves(name: str, x: Tensor, dim: int, interleaved: bool = False) -> tuple[Tensor, ...]:
    dim = checks.require_dim("dim", dim, x)
    checks.require(
        x.shape[dim] % 2 == 0,
        f"{name} has shape {tuple(x.shape)}, but its size in dimension {dim} must be even.",
    )
    checks.limit_dtype(checks.FLOATS, **{name: x})
    checks.limit_rank(name, x, *range(1, 9))
    half = x.shape[dim] // 2
    if interleaved:
        return wide(x).unflatten(dim, (half, 2)).unbind(dim + 1)
    return wide(x).unflatten(dim, (2, half)).unbind(dim)


def _swiglu_gradient(call: Call, dy: Tensor) -> dict[str, Tensor]:
    return {"self": torch.ops.npu.npu_swiglu_backward(dy, call.self, call.dim)}


@operator(
    "npu_swiglu(Tensor self, int dim=-1) -> Tensor",
    gradient=Gradient(_swiglu_gradient),
    planner=kernels.swiglu,
)
def swiglu(x: Tensor, dim: int) -> Tensor:
    gate, linear = _halves("self", x, dim)
    return functional.silu(gate).mul_(linear).to(x.dtype)


@operator(
    "npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor",
    planner=kernels.swiglu_backward,
)
def swiglu_backward(dy: Tensor, x: Tensor, dim: int) -> Tensor:
    gate, linear = _halves("self", x, dim)
    checks.require_shape("grad_output", dy, gate.shape)
    checks.limit_same_dtype(checks.FLOATS, self=x, grad_output=dy)
    dgate = torch.ops.aten.silu_backward(linear * dy, gate)
    return torch.cat([dgate.to(x.dtype), functional.silu(gate).mul_(dy).to(x.dtype)], dim)


@operator(
    "npu_clipped_swiglu(Tensor x, *, Tensor? group_index=None, int dim=-1, float alpha=1.702, "
    "float limit=7.0, float bias=1.0, bool interleaved=True) -> Tensor"
)
def clipped_swiglu(
    x: Tensor, group_index: Tensor | None, dim: int, alpha: float, limit: float, bias: float,
    interleaved: bool,
) -> Tensor:  # fmt: skip
    """Rows beyond the groups are zero. The chip leaves them unwritten."""
    gate, linear = _halves("x", x, dim, interleaved)
    checks.require_rank("group_index", group_index, 1)
    checks.limit_dtype([torch.int64], group_index=group_index)
    gate = gate.clamp(max=limit)
    y = gate * (alpha * gate).sigmoid() * (linear.clamp(-limit, limit) + bias)
    if group_index is not None:
        rows = x.shape[:dim]
        row = torch.arange(math.prod(rows), device=x.device)
        y = y.where(row.reshape(*rows, *[1] * (x.dim() - len(rows))) < group_index.sum(), 0)
    return y.to(x.dtype)


def _geglu_parts(x: Tensor, dim: int, approximate: int, left: bool) -> tuple[Tensor, Tensor, str]:
    checks.require_choice("approximate", approximate, (0, 1))
    gate, linear = _halves("self", x, dim)[:: 1 if left else -1]
    return gate, linear, APPROXIMATIONS[approximate]


def _geglu_gradient(call: Call, dy: Tensor) -> dict[str, Tensor]:
    options = call.dim, call.approximate, call.activate_left
    return {"self": torch.ops.npu.npu_geglu_grad(dy, call.self, call.results[1], *options)}


_GEGLU_OPTIONS = "int dim=-1, int approximate=1, bool activate_left=False"


@operator(
    f"npu_geglu(Tensor self, {_GEGLU_OPTIONS}) -> (Tensor, Tensor)",
    gradient=Gradient(_geglu_gradient, saved_results=[1]),
)
def geglu(x: Tensor, dim: int, approximate: int, left: bool) -> tuple[Tensor, Tensor]:
    gate, linear, approximation = _geglu_parts(x, dim, approximate, left)
    activated = functional.gelu(gate, approximate=approximation)
    return (activated * linear).to(x.dtype), activated.to(x.dtype)


@operator(
    f"npu_geglu_grad(Tensor grad_output, Tensor self, Tensor gelu, {_GEGLU_OPTIONS}) -> Tensor"
)
def geglu_grad(
    dy: Tensor, x: Tensor, gelu: Tensor, dim: int, approximate: int, left: bool
) -> Tensor:
    gate, linear, approximation = _geglu_parts(x, dim, approximate, left)
    checks.require_shape("grad_output", dy, gate.shape)
    checks.require_shape("gelu", gelu, gate.shape)
    checks.limit_same_dtype(checks.FLOATS, self=x, grad_output=dy, gelu=gelu)
    dgate = torch.ops.aten.gelu_backward(linear * dy, gate, approximate=approximation)
    return torch.cat([dgate, wide(dy) * gelu][:: 1 if left else -1], dim).to(x.dtype)


@operator("npu_gelu_mul(Tensor input, *, str approximate='none') -> Tensor")
def gelu_mul(x: Tensor, approximate: str) -> Tensor:
    checks.require_choice("approximate", approximate, APPROXIMATIONS)
    gate, linear = _halves("input", x, -1)
    checks.limit_rank("input", x, *range(2, 9))
    checks.limit_range("the last size of input", x.shape[-1], 0, 1024)
    checks.limit_range("the number of rows in input", math.prod(x.shape[:-1]), 0, 200_000)
    return functional.gelu(gate, approximate=approximate).mul_(linear).to(x.dtype)
