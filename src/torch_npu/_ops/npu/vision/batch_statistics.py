"""Sums and normalisations over a batch."""

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator
from torch_npu._ops.define.variants import operator_with_hidden_writes


def _channels(x: Tensor) -> int:
    checks.require(x.dim() > 1, f"a {x.dim()}-dim input tensor has no channels; it needs 2 dims.")
    return x.shape[1]


@operator("batch_norm_reduce(Tensor input, float eps) -> (Tensor, Tensor)")
def channel_sums(x: Tensor, _reserved: float) -> tuple[Tensor, Tensor]:
    _channels(x)
    checks.limit_dtype(checks.FLOATS, input=x)
    x, dims = wide(x), [0, *range(2, x.dim())]
    return x.sum(dims), x.square().sum(dims)


@operator_with_hidden_writes(
    "batch_norm_gather_stats_update(Tensor input, Tensor mean, Tensor invstd, "
    "Tensor? running_mean, Tensor? running_var, float momentum, float eps, Tensor counts)"
    " -> (Tensor, Tensor)",
    written=["running_mean", "running_var"],
    new_results=2,
    results=lambda _arguments, *statistics: statistics,
)
def gather_statistics(
    x: Tensor, sums: Tensor, squares: Tensor, running_mean: Tensor | None,
    running_var: Tensor | None, momentum: float, eps: float, counts: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Despite their names, `mean` and `invstd` are each device's `batch_norm_reduce` results."""
    checks.require_shape("mean", sums, (None, _channels(x)))
    checks.require_shape("invstd", squares, sums.shape)
    checks.require_shape("running_mean", running_mean, sums.shape[1:])
    checks.require_shape("running_var", running_var, sums.shape[1:])
    checks.require_shape("counts", counts, sums.shape[:1], (sums.shape[0], 1))
    checks.limit_same_dtype(checks.FLOATS, mean=sums, invstd=squares)
    count = counts.long().sum()
    mean = wide(sums).sum(0) / count
    variance = wide(squares).sum(0) / count - mean.square()
    for running, value in (running_mean, mean), (running_var, variance):
        if running is not None:
            running.copy_(momentum * value + (1 - momentum) * wide(running))
    return mean.to(sums.dtype), (variance + eps).rsqrt().to(sums.dtype)


@operator("npu_normalize_batch(Tensor self, Tensor seq_len, int normalize_type=0) -> Tensor")
def normalize_batch(x: Tensor, lengths: Tensor, kind: int) -> Tensor:
    """Standardise (batch, feature, time) by the statistics of each sequence's valid part."""
    checks.require_rank("self", x, 3)
    checks.require_shape("seq_len", lengths, x.shape[:1])
    checks.require_choice("normalize_type", kind, (0, 1))
    checks.limit_dtype(checks.OLDER_FLOATS, self=x)
    valid = (torch.arange(x.shape[2], device=x.device) < lengths[:, None, None]).expand(x.shape)
    dims = [2] if kind == 0 else [1, 2]
    count = valid.sum(dims, keepdim=True)
    centred = x - wide(x).where(valid, 0).sum(dims, keepdim=True) / count
    variance = centred.where(valid, 0).square().sum(dims, keepdim=True) / (count - 1)
    return (centred / (variance.sqrt() + 1e-5)).to(x.dtype)


@operator(
    "npu_renorm_backward(Tensor grad, Tensor self, Scalar p, int dim, Scalar maxnorm) -> Tensor"
)
def renorm_backward(grad: Tensor, x: Tensor, p: float, dim: int, most: float) -> Tensor:
    """The gradient of `torch.renorm`."""
    checks.require(x.dim() > 1 and p > 0, "self needs two dimensions, and p must be positive.")
    checks.require_shape("grad", grad, x.shape)
    dim = checks.require_dim("dim", dim, x)
    others = [other for other in range(x.dim()) if other != dim]
    values, grad = wide(x), wide(grad)
    norm = torch.linalg.vector_norm(values, p, others, keepdim=True)
    if p == torch.inf:
        largest = values.abs() == norm
        slope = values.sign() * largest / largest.sum(others, keepdim=True)
    else:
        slope = (values.sign() * (values.abs() / norm) ** (p - 1)).where(values != 0, 0)
    inverse = 1 / (norm + 1e-7)
    shrunk = most * inverse * (grad - inverse * slope * (values * grad).sum(others, keepdim=True))
    return shrunk.where(norm > most, grad).to(x.dtype)
