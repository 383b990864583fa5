"""The steps of SyncBatchNorm. Statistics are float32 for half-precision inputs."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.aten.kernels import widen, with_out
from torch_npu._ops.bridge import supply


def _batch_dims(x: Tensor) -> list[int]:
    if x.dim() < 2 or not x.is_floating_point():
        raise RuntimeError(
            "Batch normalisation needs a floating-point input with a batch and a channel "
            f"dimension, but got {x.dtype} of shape {tuple(x.shape)}."
        )
    return [0, *range(2, x.dim())]


def _per_channel(x: Tensor, values: Tensor) -> Tensor:
    """Shape one value for each channel so that it broadcasts over `x`."""
    ones = [1] * (len(_batch_dims(x)) - 1)
    if values.numel() != x.shape[1]:
        raise RuntimeError(f"Expected {x.shape[1]} values, one a channel, got {values.numel()}.")
    return widen(values).reshape(x.shape[1], *ones)


def _inverse_std(variance: Tensor, eps: float) -> Tensor:
    return torch.where(variance + eps == 0, 0, (variance + eps).rsqrt())


def _stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(widen(x), _batch_dims(x), correction=0)
    return mean, _inverse_std(variance, eps)


def _gather_stats_with_counts(
    x: Tensor,
    means: Tensor,
    inverse_stds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    if means.dim() != 2 or means.shape != inverse_stds.shape or counts.numel() != len(means):
        raise RuntimeError(
            "Expected mean and invstd of shape (ranks, channels) and a count for each rank, but "
            f"got {tuple(means.shape)}, {tuple(inverse_stds.shape)} and {tuple(counts.shape)}."
        )
    dtype, means = means.dtype, widen(means)
    counts = counts.to(means.dtype).reshape(-1, 1)
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    spreads = widen(inverse_stds).pow(-2) - eps + (means - mean).square()
    squares = torch.where(counts == 0, 0, spreads * counts).sum(0)  # an empty rank sends zeros
    for running, current in ((running_mean, mean), (running_var, squares / (total - 1))):
        if running is not None:
            running.copy_((1 - momentum) * widen(running) + momentum * current)
    return mean.to(dtype), _inverse_std(squares / total, eps).to(dtype)


def _gather_stats(x: Tensor, means: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *same, count = others
    same.append(torch.full(means.shape[:1], count, device=x.device))
    return _gather_stats_with_counts(x, means, *same)


def _normalise(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    inverse_std: Tensor,
    eps: float,  # already part of inverse_std
) -> Tensor:
    spread = functools.partial(_per_channel, x)
    scale = spread(inverse_std) if weight is None else spread(inverse_std) * spread(weight)
    result = (widen(x) - spread(mean)) * scale
    return (result if bias is None else result + spread(bias)).to(x.dtype)


def _backward_reduce(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    weight: Tensor | None,
    for_input: bool,
    for_weight: bool,
    for_bias: bool,
) -> tuple[Tensor | None, ...]:
    grad, dims = widen(grad), _batch_dims(x)
    total = grad.sum(dims)
    centred_total = (grad * (widen(x) - _per_channel(x, mean))).sum(dims)
    dtype = total.dtype if weight is None else weight.dtype
    return (
        total if for_input else None,
        centred_total if for_input else None,
        (centred_total * inverse_std).to(dtype) if for_weight else None,
        total.to(dtype, copy=True) if for_bias else None,
    )


def _backward_input(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    weight: Tensor | None,
    total: Tensor,
    centred_total: Tensor,
    counts: Tensor,
) -> Tensor:
    spread, count = functools.partial(_per_channel, x), counts.sum()
    slope = spread(inverse_std).square() * spread(centred_total) / count
    scale = spread(inverse_std) if weight is None else spread(inverse_std) * spread(weight)
    result = widen(grad) - spread(total) / count - (widen(x) - spread(mean)) * slope
    return (result * scale).to(x.dtype)


def register() -> None:
    supply("batch_norm_stats", _stats)
    supply("batch_norm_gather_stats", _gather_stats)
    supply("batch_norm_gather_stats_with_counts", _gather_stats_with_counts)
    supply("batch_norm_elemt", _normalise)
    supply("batch_norm_elemt.out", with_out(_normalise))
    supply("batch_norm_backward_reduce", _backward_reduce)
    supply("batch_norm_backward_elemt", _backward_input)
