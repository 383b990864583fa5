"""Cross-entropy over a vocabulary that is split between devices, in three steps.

The caller reduces the maxima and sums across devices between the first step and the second.
"""

import torch
from torch import Tensor

from torch_npu._ops.define import A2_A3, checks, operator, wide
from torch_npu._ops.npu.bits import pack_bits, unpack_bits


def _check_linear(x: Tensor, weight: Tensor) -> None:
    checks.require_rank("input", x, 2)
    checks.require_shape("weight", weight, (None, x.shape[1]))
    checks.limit_same_dtype(checks.HALVES, input=x, weight=weight)


def _check_statistics(tokens: int, smoothing: float | None, **rows: Tensor | None) -> None:
    checks.require(not smoothing, f"label_smoothing is {smoothing}, but only 0 is supported.")
    checks.require_shapes((tokens,), **rows)
    checks.limit_dtype([torch.float32], **rows)


def _softmax(logits: Tensor, top: Tensor, total: Tensor) -> Tensor:
    return (wide(logits) - top[:, None]).exp() / total[:, None]


@operator(
    "npu_fused_linear_online_max_sum(Tensor input, Tensor weight, Tensor target, "
    "int vocab_start_index, int vocab_end_index, bool return_logits=False)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    A2_A3,
)
def linear_max_sum(
    x: Tensor, weight: Tensor, target: Tensor, first: int, last: int, return_logits: bool
) -> tuple[Tensor | None, ...]:
    """The first step of a cross-entropy over a split vocabulary: this device's statistics.

        logits = input @ weight.T
        logits_max = max(logits); sum_exp_logits = sum(exp(logits - logits_max))
        masked_target = target - vocab_start_index, or 0 for a word held elsewhere
        predicted_logits = logits[masked_target] - logits_max, or 0 for such a word

    Reduce the three statistics across devices, then call
    `npu_fused_cross_entropy_loss_with_max_sum`.

    Args:
        input: (tokens, hidden) in float16 or bfloat16, with hidden at most 65534.
        weight: (words, hidden) in the same dtype.
        target: each token's word, in int32 or int64.
        vocab_start_index, vocab_end_index: the first and the last word that this device holds.
        return_logits: whether to return the logits.

    Returns:
        logits_max, sum_exp_logits and predicted_logits in float32; target_mask, with a bit set for
        each word held elsewhere, lowest first; masked_target; and the logits or None.

    Evidence: op-plugin's torch_npu-npu_fused_linear_online_max_sum.md.
    """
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
    "Tensor? weight=None, Tensor? vocab_parallel_logits=None) -> (Tensor, Tensor)",
    A2_A3,
)
def loss_with_max_sum(
    top: Tensor, total: Tensor, predicted: Tensor, smoothing: float | None, x: Tensor | None,
    weight: Tensor | None, logits: Tensor | None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """The second step of a cross-entropy over a split vocabulary: the loss.

        loss = log(sum_exp_logits) - predicted_logits
        softmax = exp(vocab_parallel_logits - logits_max) / sum_exp_logits

    Args:
        logits_max, sum_exp_logits, predicted_logits: from `npu_fused_linear_online_max_sum`,
            reduced across devices, in float32.
        label_smoothing: must be 0.
        input, weight: reserved, and must be None.
        vocab_parallel_logits: this device's logits, in float16, bfloat16 or float32.

    Returns:
        loss and softmax, in float32. softmax is None without the logits.

    Evidence: op-plugin's torch_npu-npu_fused_cross_entropy_loss_with_max_sum.md.
    """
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
    " -> (Tensor, Tensor)",
    A2_A3,
)
def linear_loss_backward(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor, local: Tensor, smoothing: float,
    top: Tensor | None, total: Tensor | None, softmax: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The last step of a cross-entropy over a split vocabulary: this device's gradients.

        pull = (softmax - one_hot(masked_target) * (1 - target_mask)) * grad
        grad_input, grad_weight = pull @ weight, pull.T @ input

    Args:
        grad: float32, one for each token.
        input, weight: those of `npu_fused_linear_online_max_sum`. `weight` has 128 rows or more.
        target_mask, masked_target: that operator's results.
        label_smoothing: must be 0.
        logits_max, sum_exp_logits: reduced across devices. Without `softmax`, they rebuild it.
        softmax: from `npu_fused_cross_entropy_loss_with_max_sum`.

    Returns:
        grad_input and grad_weight, in the dtype of `input`.

    Evidence: op-plugin's torch_npu-npu_fused_linear_cross_entropy_loss_with_max_sum_backward.md.
    """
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
