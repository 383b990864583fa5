"""Sums and normalisations over a batch."""

import torch
from torch import Tensor

from torch_npu._ops.define import A2_A3, ALL_CHIPS, checks, operator, wide
from torch_npu._ops.define.twins import HiddenWrites


def _channels(x: Tensor) -> int:
    checks.require(x.dim() > 1, f"a {x.dim()}-dim input tensor has no channels; it needs 2 dims.")
    return x.shape[1]


@operator("batch_norm_reduce(Tensor input, float eps) -> (Tensor, Tensor)", A2_A3, no_effect="eps")
def channel_sums(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's sum and sum of squares, for a batch norm across devices.

        sums, squares = sum(input), sum(input ** 2)    over every dimension but the second

    Args:
        input: (batch, channels, ...), in float16, bfloat16 or float32.

    Returns:
        sums and squares, in float32.

    Evidence: op-plugin's torch_npu-batch_norm_reduce.md.
    """
    _channels(x)
    checks.limit_dtype(checks.FLOATS, input=x)
    x, dims = wide(x), [0, *range(2, x.dim())]
    return x.sum(dims), x.square().sum(dims)


@operator(
    "batch_norm_gather_stats_update(Tensor input, Tensor mean, Tensor invstd, "
    "Tensor? running_mean, Tensor? running_var, float momentum, float eps, Tensor counts)"
    " -> (Tensor, Tensor)",
    ALL_CHIPS,
    hidden_writes=HiddenWrites(["running_mean", "running_var"], 2, lambda _, *new: new),
)
def gather_statistics(
    x: Tensor, sums: Tensor, squares: Tensor, running_mean: Tensor | None,
    running_var: Tensor | None, momentum: float, eps: float, counts: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Merges the devices' results of `batch_norm_reduce`, and updates the running statistics.

        m = sum(mean, 0) / sum(counts)
        v = sum(invstd, 0) / sum(counts) - m ** 2
        running_mean += momentum * (m - running_mean), and likewise running_var with v

    Args:
        input: only gives the number of channels.
        mean, invstd: despite their names, the sums and the sums of squares, as (devices, channels).
        running_mean, running_var: changed in place, although the schema does not say so.
        momentum: the weight of the new statistics.
        eps: keeps the root above zero.
        counts: how many elements each device summed for a channel.

    Returns:
        m and 1 / sqrt(v + eps), in the dtype of `mean`.

    Evidence: op-plugin's BatchNormGatherStatsUpdateKernelNpu.cpp.
    """
    checks.require_shape("mean", sums, (None, _channels(x)))
    checks.require_shape("invstd", squares, sums.shape)
    checks.require_shapes(sums.shape[1:], running_mean=running_mean, running_var=running_var)
    checks.require_shape("counts", counts, sums.shape[:1], (sums.shape[0], 1))
    checks.limit_same_dtype(checks.FLOATS, mean=sums, invstd=squares)
    count = counts.long().sum()
    mean = wide(sums).sum(0) / count
    variance = wide(squares).sum(0) / count - mean.square()
    for running, value in (running_mean, mean), (running_var, variance):
        if running is not None:
            running.copy_(momentum * value + (1 - momentum) * wide(running))
    return mean.to(sums.dtype), (variance + eps).rsqrt().to(sums.dtype)


@operator(
    "npu_normalize_batch(Tensor self, Tensor seq_len, int normalize_type=0) -> Tensor", ALL_CHIPS
)
def normalize_batch(x: Tensor, lengths: Tensor, kind: int) -> Tensor:
    """Standardises each sequence by the statistics of its valid part.

        valid = self[b, :, : seq_len[b]]
        y[b] = (self[b] - mean(valid)) / (std(valid) + 1e-5)

    Args:
        self: (batch, features, time), in float16 or float32.
        seq_len: each sequence's length.
        normalize_type: 0 takes statistics for each feature, and 1 over all features.

    Returns:
        y.

    Evidence: op-plugin's NormalizeBatchKernelNpu.cpp and test_normalize_batch.py.
    """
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
    "npu_renorm_backward(Tensor grad, Tensor self, Scalar p, int dim, Scalar maxnorm) -> Tensor",
    ALL_CHIPS,
)
def renorm_backward(grad: Tensor, x: Tensor, p: float, dim: int, most: float) -> Tensor:
    """The gradient of `torch.renorm`.

        y = self * maxnorm / (norm + 1e-7)    for each slice along dim with norm > maxnorm

    Args:
        grad: the gradient of y.
        self, p, dim, maxnorm: as for `torch.renorm`. `p` is positive, and may be infinite.

    Returns:
        The gradient of `self`.

    Evidence: op-plugin's RenormBackwardKernelNpu.cpp.
    """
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
