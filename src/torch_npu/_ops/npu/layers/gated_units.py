"""Gated linear units: one half of a tensor is activated, and multiplies the other."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from torch_npu._ops.define import A2_A3, ALL_CHIPS, checks, operator, wide
from torch_npu._ops.define.gradients import through
from torch_npu._ops.npu.layers import kernels
from torch_npu._ops.npu.layers.gelu import APPROXIMATIONS

_GEGLU_OPTIONS = "int dim=-1, int approximate=1, bool activate_left=False"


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


@operator(
    "npu_swiglu(Tensor self, int dim=-1) -> Tensor",
    ALL_CHIPS,
    gradient=through("npu_swiglu_backward", "self"),
    planner=kernels.swiglu,
)
def swiglu(x: Tensor, dim: int) -> Tensor:
    """The gated linear unit with SiLU.

        a, b = self.chunk(2, dim)
        y = silu(a) * b

    Args:
        self: float16, bfloat16 or float32, with 1 to 8 dimensions.
        dim: the dimension to halve, whose size is even.

    Returns:
        y, with half the size in `dim`.

    Evidence: op-plugin's torch_npu-npu_swiglu.md. That page leaves out the 310P, but
    vllm-ascend's _310p/ops/activation.py calls it there.
    """
    gate, linear = _halves("self", x, dim)
    return functional.silu(gate).mul_(linear).to(x.dtype)


@operator(
    "npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor",
    ALL_CHIPS,
    planner=kernels.swiglu_backward,
)
def swiglu_backward(dy: Tensor, x: Tensor, dim: int) -> Tensor:
    """The gradient of `npu_swiglu`.

        a, b = self.chunk(2, dim)
        dx = cat([grad_output * b * silu'(a), grad_output * silu(a)], dim)

    Args:
        grad_output: the gradient of y, in the dtype of `self`.
        self, dim: the forward call's.

    Returns:
        dx, like `self`.

    Evidence: op-plugin's op_plugin_functions.yaml.
    """
    gate, linear = _halves("self", x, dim)
    checks.require_shape("grad_output", dy, gate.shape)
    checks.limit_same_dtype(checks.FLOATS, self=x, grad_output=dy)
    dgate = torch.ops.aten.silu_backward(linear * dy, gate)
    return torch.cat([dgate.to(x.dtype), functional.silu(gate).mul_(dy).to(x.dtype)], dim)


@operator(
    "npu_clipped_swiglu(Tensor x, *, Tensor? group_index=None, int dim=-1, float alpha=1.702, "
    "float limit=7.0, float bias=1.0, bool interleaved=True) -> Tensor",
    A2_A3,
)
def clipped_swiglu(
    x: Tensor, group_index: Tensor | None, dim: int, alpha: float, limit: float, bias: float,
    interleaved: bool,
) -> Tensor:  # fmt: skip
    """SwiGLU with both halves clamped, as in gpt-oss. It has no gradient.

        a = min(a, limit)
        y = a * sigmoid(alpha * a) * (clamp(b, -limit, limit) + bias)

    Args:
        x: float16, bfloat16 or float32, with 1 to 8 dimensions.
        group_index: int64 counts of rows, the dimensions before `dim` taken as one. Only as many
            rows as they add up to are computed. None means all.
        dim: the dimension to halve, whose size is even.
        alpha, limit, bias: as in the formula.
        interleaved: a and b are the even and the odd entries. Otherwise they are the two halves.

    Returns:
        y, with half the size in `dim`.

    Differences: rows beyond the groups are zero. The chip leaves them unwritten.

    Evidence: op-plugin's torch_npu-npu_clipped_swiglu.md.
    """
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


@operator(
    f"npu_geglu(Tensor self, {_GEGLU_OPTIONS}) -> (Tensor, Tensor)",
    ALL_CHIPS,
    gradient=through("npu_geglu_grad", "self", gelu=1),
)
def geglu(x: Tensor, dim: int, approximate: int, left: bool) -> tuple[Tensor, Tensor]:
    """The gated linear unit with GELU. By default the second half is the gate.

        b, a = self.chunk(2, dim)
        y = gelu(a) * b

    Args:
        self: float16, bfloat16 or float32, with 1 to 8 dimensions.
        dim: the dimension to halve, whose size is even.
        approximate: 0 for the exact GELU, or 1 for the one with tanh.
        activate_left: makes a the first half.

    Returns:
        y and gelu(a), both with half the size in `dim`.

    Evidence: op-plugin's _op_plugin_docs.py and GeGluKernelNpuOpApi.cpp.
    """
    gate, linear, approximation = _geglu_parts(x, dim, approximate, left)
    activated = functional.gelu(gate, approximate=approximation)
    return (activated * linear).to(x.dtype), activated.to(x.dtype)


@operator(
    f"npu_geglu_grad(Tensor grad_output, Tensor self, Tensor gelu, {_GEGLU_OPTIONS}) -> Tensor",
    ALL_CHIPS,
)
def geglu_grad(
    dy: Tensor, x: Tensor, gelu: Tensor, dim: int, approximate: int, left: bool
) -> Tensor:
    """The gradient of `npu_geglu`.

        da = grad_output * b * gelu'(a)
        db = grad_output * gelu

    Args:
        grad_output: the gradient of y, in the dtype of `self`.
        self, dim, approximate, activate_left: the forward call's.
        gelu: its second result.

    Returns:
        da and db, joined as a and b are in `self`.

    Evidence: op-plugin's GeGluKernelNpuOpApi.cpp.
    """
    gate, linear, approximation = _geglu_parts(x, dim, approximate, left)
    checks.require_shapes(gate.shape, grad_output=dy, gelu=gelu)
    checks.limit_same_dtype(checks.FLOATS, self=x, grad_output=dy, gelu=gelu)
    dgate = torch.ops.aten.gelu_backward(linear * dy, gate, approximate=approximation)
    return torch.cat([dgate, wide(dy) * gelu][:: 1 if left else -1], dim).to(x.dtype)


@operator("npu_gelu_mul(Tensor input, *, str approximate='none') -> Tensor", ALL_CHIPS)
def gelu_mul(x: Tensor, approximate: str) -> Tensor:
    """GELU of the first half of each row, times the second half. It has no gradient.

        a, b = input.chunk(2, -1)
        y = gelu(a) * b

    Args:
        input: float16, bfloat16 or float32, with 2 to 8 dimensions. It has at most 200,000 rows,
            of an even size up to 1,024.
        approximate: "none" or "tanh".

    Returns:
        y, with half the last size.

    Evidence: op-plugin's torch_npu-npu_gelu_mul.md.
    """
    checks.require_choice("approximate", approximate, APPROXIMATIONS)
    gate, linear = _halves("input", x, -1)
    checks.limit_rank("input", x, *range(2, 9))
    checks.limit_range("the last size of input", x.shape[-1], 0, 1024)
    checks.limit_range("the number of rows in input", math.prod(x.shape[:-1]), 0, 200_000)
    return functional.gelu(gate, approximate=approximate).mul_(linear).to(x.dtype)
