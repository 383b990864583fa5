"""Root-mean-square normalisation."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.gradients import Call, Gradient
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.layers import kernels

_SUM_ARGUMENTS = "Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06"


def normalised_dims(x: Tensor, gamma: Tensor) -> list[int]:
    """The trailing dimensions of x that gamma covers."""
    checks.require(
        1 <= gamma.dim() <= x.dim() and gamma.shape == x.shape[x.dim() - gamma.dim() :],
        f"gamma has shape {tuple(gamma.shape)}, but it must be the last sizes of the input's "
        f"shape, {tuple(x.shape)}.",
    )
    checks.limit_rank("the input", x, *range(1, 9))
    return list(range(x.dim() - gamma.dim(), x.dim()))


def normalise(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The unrounded result and the reciprocal of the root mean square."""
    dims, x = normalised_dims(x, gamma), wide(x)
    rstd = (x.square().mean(dims, keepdim=True) + epsilon).rsqrt()
    return x * rstd * gamma, rstd


def _gradient(call: Call, dy: Tensor) -> dict[str, Tensor]:
    dx, dgamma = torch.ops.npu.npu_rms_norm_backward(dy, call.self, call.gamma, call.results[1])
    return {"self": dx, "gamma": dgamma}


@operator(
    "npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    gradient=Gradient(_gradient, saved_results=[1]),
    planner=kernels.rms_norm,
)
def rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    checks.limit_dtype(checks.FLOATS, self=x)
    checks.limit_dtype((x.dtype, torch.float32), gamma=gamma)
    y, rstd = normalise(x, gamma, epsilon)
    return y.to(x.dtype), rstd


@operator("npu_gemma_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def gemma_rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    checks.limit_same_dtype(checks.FLOATS, self=x, gamma=gamma)
    checks.limit(x.numel() > 0, "self must not be empty")
    y, rstd = normalise(x, 1 + wide(gamma), epsilon)
    return y.to(x.dtype), rstd


def _add_and_normalise(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, ...]:
    checks.require_shape("x2", x2, x1.shape)
    checks.limit_same_dtype(checks.FLOATS, x1=x1, x2=x2, gamma=gamma)
    checks.limit(x1.numel() > 0, "x1 must not be empty")
    total = wide(x1) + x2
    return *normalise(total, gamma, epsilon), total.to(x1.dtype)


@operator(
    f"npu_add_rms_norm({_SUM_ARGUMENTS}) -> (Tensor, Tensor, Tensor)", planner=kernels.add_rms_norm
)
def add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, ...]:
    y, rstd, total = _add_and_normalise(x1, x2, gamma, epsilon)
    return y.to(x1.dtype), rstd, total


@operator(f"npu_add_rms_norm_cast({_SUM_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)")
def add_rms_norm_cast(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, ...]:
    checks.limit_dtype(checks.HALVES, x1=x1)
    y, rstd, total = _add_and_normalise(x1, x2, gamma, epsilon)
    return y, y.to(x1.dtype), rstd, total


@operator(f"npu_add_rms_norm_v2_functional({_SUM_ARGUMENTS}) -> (Tensor, Tensor, Tensor)")
def add_rms_norm_v2_functional(*arguments: Any) -> tuple[Tensor, ...]:
    y, rstd, total = add_rms_norm(*arguments)
    return rstd, y, total


@operator(
    "npu_add_rms_norm_v2(Tensor(a!) x1, Tensor(b!) x2, Tensor gamma, float epsilon=1e-06) -> Tensor"
)
def add_rms_norm_in_place(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
    y, rstd, total = add_rms_norm(x1, x2, gamma, epsilon)
    x1.copy_(y)
    x2.copy_(total)
    return rstd


@operator(
    "npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)",
    planner=kernels.rms_norm_backward,
)
def rms_norm_backward(dy: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    dims = normalised_dims(x, gamma)
    rows = x.shape[: dims[0]]
    kept = (*rows, *[1] * len(dims))
    checks.require_shape("dy", dy, x.shape)
    checks.require_shape("rstd", rstd, kept, rows)
    checks.limit_same_dtype(checks.FLOATS, self=x, dy=dy)
    checks.limit_dtype([torch.float32], rstd=rstd)
    rstd = rstd.reshape(kept)
    unit, scaled = x * rstd, wide(dy) * gamma
    dx = (scaled - unit * (scaled * unit).mean(dims, keepdim=True)) * rstd
    return dx.to(x.dtype), (dy * unit).sum_to_size(gamma.shape)
