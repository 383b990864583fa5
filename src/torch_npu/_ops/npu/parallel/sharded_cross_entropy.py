"""Cross-entropy over a vocabulary that is split between devices, in three steps.

The caller reduces the maxima and sums across devices between the first step and the second.
"""

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.bits import pack_bits, unpack_bits


def _check_linear(x: Tensor, weight: Tensor) -> None:
    checks.require_rank("input", x, 2)
    checks.require_shape("weight", weight, (None, x.shape[1]))
    checks.limit_same_dtype(checks.HALVES, input=x, weight=weight)


def _check_statistics(tokens: int, smoothing: float | None, **rows: Tensor | None) -> None:
    checks.require(not smoothing, f"label_smoothing is {smoothing}, but only 0 is supported.")
    for name, tensor in rows.items():
        checks.require_shape(name, tensor, (tokens,))
    checks.limit_dtype([torch.float32], **rows)


def _softmax(logits: Tensor, top: Tensor, total: Tensor) -> Tensor:
    return (wide(logits) - top[:, None]).exp() / total[:, None]


@operator(
    "npu_fused_linear_online_max_sum(Tensor input, Tensor weight, Tensor target, "
    "int vocab_start_index, int vocab_end_index, bool return_logits=False)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def linear_max_sum(
    x: Tensor, weight: Tensor, target: Tensor, first: int, last: int, return_logits: bool
) -> tuple[Tensor | None, ...]:
    """This device holds the words from `first` to `last`, both included."""
    _check_linear(x, weight)
    checks.require_shape("target", target, x.shape[:1])
    checks.require(
        0 <= first <= last,
        f"vocab_start_index is {first}, but it must be from 0 to vocab_end_index, {last}.",
    )
    checks.limit_dtype(checks.INDICES, target=target)
    checks.limit_range("the width of input", x.shape[1], 0, 65534)
    elsewhere = (target < first) | (target > last)
    local = (target - first).masked_fill(elsewhere, 0)
    checks.require_indices("target, less vocab_start_index,", local, 0, weight.shape[0])
    logits = wide(x) @ wide(weight).T
    top = logits.amax(1)
    shifted = logits - top[:, None]
    predicted = shifted.gather(1, local.long()[:, None])[:, 0].masked_fill(elsewhere, 0)
    returned = logits.to(x.dtype) if return_logits else None
    return top, shifted.exp().sum(1), predicted, pack_bits(elsewhere, filler=1), local, returned


@operator(
    "npu_fused_cross_entropy_loss_with_max_sum(Tensor logits_max, Tensor sum_exp_logits, "
    "Tensor predicted_logits, *, float? label_smoothing=0.0, Tensor? input=None, "
    "Tensor? weight=None, Tensor? vocab_parallel_logits=None) -> (Tensor, Tensor)"
)
def loss_with_max_sum(
    top: Tensor, total: Tensor, predicted: Tensor, smoothing: float | None, x: Tensor | None,
    weight: Tensor | None, logits: Tensor | None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    checks.require(x is None and weight is None, "input and weight are reserved, and must be None.")
    checks.require_rank("logits_max", top, 1)
    _check_statistics(
        top.shape[0], smoothing, logits_max=top, sum_exp_logits=total, predicted_logits=predicted
    )
    checks.require_shape("vocab_parallel_logits", logits, (top.shape[0], None))
    checks.limit_dtype(checks.FLOATS, vocab_parallel_logits=logits)
    return total.log() - predicted, None if logits is None else _softmax(logits, top, total)


@operator(
    "npu_fused_linear_cross_entropy_loss_with_max_sum_backward(Tensor grad, Tensor input, "
    "Tensor weight, Tensor target_mask, Tensor masked_target, float label_smoothing=0.0, "
    "Tensor? logits_max=None, Tensor? sum_exp_logits=None, Tensor? softmax=None)"
    " -> (Tensor, Tensor)"
)
def linear_loss_backward(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor, local: Tensor, smoothing: float,
    top: Tensor | None, total: Tensor | None, softmax: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    _check_linear(x, weight)
    tokens, words = x.shape[0], weight.shape[0]
    _check_statistics(tokens, smoothing, grad=grad, logits_max=top, sum_exp_logits=total)
    checks.require_shape("masked_target", local, (tokens,))
    checks.require_shape("softmax", softmax, (tokens, words))
    checks.require(
        mask.dtype == torch.uint8 and mask.dim() == 1 and 8 * mask.shape[0] >= tokens,
        f"target_mask must be a row of uint8 with a bit for each of {tokens} tokens.",
    )
    checks.limit_dtype(checks.INDICES, masked_target=local)
    checks.limit_dtype([torch.float32], softmax=softmax)
    checks.limit(words >= 128, f"weight has {words} rows, but it needs at least 128")
    checks.require_indices("masked_target", local, 0, words)
    if softmax is None:
        if top is None or total is None:
            checks.refuse("without softmax, logits_max and sum_exp_logits are required.")
        softmax = _softmax(wide(x) @ wide(weight).T, top, total)
    here = (~unpack_bits(mask)[:tokens, None]).to(softmax.dtype)
    pull = softmax.scatter_add(1, local.long()[:, None], -here) * grad[:, None]
    return (pull @ weight.to(pull)).to(x.dtype), (pull.T @ x.to(pull)).to(x.dtype)
