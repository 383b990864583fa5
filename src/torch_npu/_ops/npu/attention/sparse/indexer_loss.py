"""Trains the lightning indexer to imitate attention, averaged over its heads."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torch_npu._ops.define import A2_A3, Record, checks, operator, wide, wide_dtype
from torch_npu._ops.define.forms import Refuses
from torch_npu._ops.npu.attention import layouts
from torch_npu._ops.npu.attention.sparse.indexer import Chunk, Indexer, half_indexer, scattered
from torch_npu._ops.npu.attention.sparse.sequences import WINDOW
from torch_npu._ops.npu.attention.sparse_modes import Mode

_INDEXER = "Tensor query_index, Tensor key_index, Tensor weights"
_ROPE = "Tensor? query_rope=None, Tensor? key_rope=None"
_SEQUENCES = (
    f"SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_klen=None, str? layout='BSND', {WINDOW}"
)
_NO_BAND = "pre_tokens next_tokens"
_LEAST_PROBABILITY = 1e-8  # inside the logarithms


class Scoring(Record):
    query_index: Tensor
    key_index: Tensor
    weights: Tensor
    actual_seq_qlen: list[int] | None
    actual_seq_klen: list[int] | None
    layout: str | None
    sparse_mode: int | None


class Loss(Scoring):
    query: Tensor
    key: Tensor
    query_rope: Tensor | None
    key_rope: Tensor | None
    softmax_max: Tensor
    softmax_sum: Tensor
    scale_value: float


class DenseLoss(Loss):
    softmax_max_index: Tensor
    softmax_sum_index: Tensor


class SparseLoss(Loss):
    sparse_indices: Tensor


def _indexer(call: Scoring) -> Indexer:
    checks.require_choice("sparse_mode", call.sparse_mode, (3, None))
    layout, query, key = call.layout or "BSND", call.query_index, call.key_index
    checks.require_choice("layout", layout, ("BSND", "TND"))
    checks.require_shape("key_index", key, (*query.shape[: len(layout) - 3], None, None, None))
    indexer = half_indexer(layout, query, key, call.weights)
    checks.limit_choice("the number of index heads", indexer.q.shape[1], (8, 16, 32, 64))
    return indexer


def _chunks(indexer: Indexer, call: Scoring) -> Iterator[Chunk]:
    packed = indexer.layout == "TND"
    own, keys = (call.actual_seq_qlen, call.actual_seq_klen) if packed else (None, None)
    if checks.has_values(indexer.q):
        ends = ("actual_seq_qlen", own), ("actual_seq_klen", keys)
        for span in layouts.find_spans(indexer.q, indexer.k, packed, *ends):
            checks.require(span.size[0] <= span.size[1], "a sequence has more queries than keys.")
            yield from indexer.chunks(span, Mode.BOTTOM_RIGHT_CAUSAL)


def _statistics_shape(indexer: Indexer, heads: int) -> list[int]:
    batches, _, rows, _ = indexer.q.shape
    return [heads, rows] if indexer.layout == "TND" else [batches, heads, rows]


def _attention(indexer: Indexer, call: Loss) -> Callable[[Chunk], Tensor]:
    """Check the attention's operands, and return what gives a chunk's mean probabilities."""
    checks.require_shape("query", call.query, (*call.query_index.shape[:-2], None, None))
    checks.require_shape("key", call.key, (*call.key_index.shape[:-2], None, None))
    checks.limit_same_dtype([indexer.q.dtype], query=call.query, key=call.key)
    layouts.check_ropes(call.query, call.key, call.query_rope, call.key_rope)
    q = layouts.by_head("query", layouts.with_rope(call.query, call.query_rope), indexer.layout)
    k = layouts.by_head("key", layouts.with_rope(call.key, call.key_rope), indexer.layout)
    layouts.check_heads(q, k, k)
    checks.limit_choice("the number of heads in query", q.shape[1], (32, 64, 128))
    groups = k.shape[1], q.shape[1] // k.shape[1]
    statistics = []
    for name, tensor in ("softmax_max", call.softmax_max), ("softmax_sum", call.softmax_sum):
        shape = (*_statistics_shape(indexer, groups[0]), groups[1])
        checks.require_shape(name, tensor, shape)
        by_group = tensor.reshape(q.shape[0], *shape[-3:])
        statistics.append(by_group.mT.flatten(1, 2)[..., None])

    def probabilities(chunk: Chunk) -> Tensor:
        queries, keys = wide(chunk.span.queries(q)), wide(chunk.span.keys(k))
        scores = (queries.unflatten(1, groups).flatten(2, 3) @ keys.mT).view(*queries.shape[:3], -1)
        maximum, total = map(chunk.span.queries, statistics)
        scores.mul_(call.scale_value).sub_(maximum).exp_().div_(total)
        return scores.mean(1, keepdim=True)

    return probabilities


def _fit(
    indexer: Indexer, call: Loss, predict: Callable[[Chunk], tuple[Tensor, Tensor]]
) -> list[Tensor]:
    """The gradients and the divergence. `predict` gives probabilities and the keys left out."""
    attention = _attention(indexer, call)
    loss = indexer.q.new_zeros(1, dtype=wide_dtype(indexer.q))
    for chunk in _chunks(indexer, call):
        predicted, hidden = predict(chunk)
        predicted, target = (p.masked_fill_(hidden, 0) for p in (predicted, attention(chunk)))
        ratio = target.clamp(min=_LEAST_PROBABILITY) / predicted.clamp(min=_LEAST_PROBABILITY)
        loss += (target * ratio.log()).sum()
        indexer.add_gradient(chunk, predicted - target)
    return [*indexer.gradients(), loss]


@operator(
    f"npu_dense_lightning_indexer_softmax_lse({_INDEXER}, *, {_SEQUENCES}) -> (Tensor, Tensor)",
    A2_A3,
    no_effect=_NO_BAND,
)
def softmax_statistics(call: Scoring) -> list[Tensor]:
    """The softmax statistics of the lightning indexer's causal scores.

        scores[i, j] = sum over heads h of weights[i, h] * relu(query_index[i, h] . key_index[j])
        softmax_max_index = max(scores), softmax_sum_index = sum(exp(scores - softmax_max_index))

    Args:
        query_index, key_index, weights: as in `npu_lightning_indexer`, with 8, 16, 32 or 64 heads.
        layout: "BSND" or "TND".
        actual_seq_qlen, actual_seq_klen: running totals, which only TND reads.
        sparse_mode: 3, causal from the bottom right. That mode has no band of tokens.

    Returns:
        Both statistics in float32, as (B, 1, S) or (1, T).

    Evidence: op-plugin's torch_npu-npu_dense_lightning_indexer_softmax_lse.md.
    """
    indexer = _indexer(call)
    batches, _, rows, _ = indexer.q.shape
    maximum, total = (
        indexer.q.new_zeros(batches, 1, rows, dtype=wide_dtype(indexer.q)) for _ in "ms"
    )
    for chunk in _chunks(indexer, call):
        largest = chunk.span.queries(maximum).copy_(chunk.scores.amax(3))
        chunk.span.queries(total).copy_((chunk.scores - largest[..., None]).exp().sum(3))
    return [statistic.reshape(_statistics_shape(indexer, 1)) for statistic in (maximum, total)]


@operator(
    f"npu_dense_lightning_indexer_grad_kl_loss(Tensor query, Tensor key, {_INDEXER}, "
    "Tensor softmax_max, Tensor softmax_sum, Tensor softmax_max_index, Tensor softmax_sum_index, "
    f"float scale_value, *, {_ROPE}, {_SEQUENCES}) -> (Tensor, Tensor, Tensor, Tensor)",
    A2_A3,
    no_effect=_NO_BAND,
)
def dense_loss(call: DenseLoss) -> list[Tensor]:
    """The divergence of the indexer's softmax from attention's, and its gradients.

        p = mean over heads of exp(attention's scores - softmax_max) / softmax_sum
        q = exp(the indexer's scores - softmax_max_index) / softmax_sum_index
        loss = sum(p * log(p / q))

    Args:
        query, key: attention's, with 32, 64 or 128 query heads, 128 wide.
        query_rope, key_rope: their rotary parts, 64 wide.
        scale_value: the factor of attention's scores.
        softmax_max, softmax_sum: attention's, as (B, key heads, S, group) or (key heads, T, group).
        query_index, key_index, weights, layout, actual_seq_qlen, actual_seq_klen, sparse_mode: as
            in `npu_dense_lightning_indexer_softmax_lse`.
        softmax_max_index, softmax_sum_index: that operator's results.

    Returns:
        The gradients of query_index, key_index and weights, and the loss in float32.

    Evidence: op-plugin's torch_npu-npu_dense_lightning_indexer_grad_kl_loss.md.
    """
    indexer = _indexer(call)
    given = {"softmax_max_index": call.softmax_max_index}
    given["softmax_sum_index"] = call.softmax_sum_index
    checks.require_shapes(_statistics_shape(indexer, 1), **given)
    checks.limit_choice("the width of query", call.query.shape[-1], [128])
    statistics = [tensor.reshape(indexer.q.shape[0], 1, -1, 1) for tensor in given.values()]

    def predict(chunk: Chunk) -> tuple[Tensor, Tensor]:
        maximum, total = map(chunk.span.queries, statistics)
        return (chunk.scores - maximum).exp() / total, chunk.hidden

    return _fit(indexer, call, predict)


@operator(
    f"npu_sparse_lightning_indexer_grad_kl_loss(Tensor query, Tensor key, {_INDEXER}, "
    "Tensor sparse_indices, Tensor softmax_max, Tensor softmax_sum, float scale_value, *, "
    f"{_ROPE}, {_SEQUENCES}, Tensor? sinks=None) -> (Tensor, Tensor, Tensor, Tensor)",
    A2_A3,
    form=Refuses(absent="sinks"),
    no_effect=_NO_BAND,
    missing="sinks",
)
def sparse_loss(call: SparseLoss) -> list[Tensor]:
    """`npu_dense_lightning_indexer_grad_kl_loss` over the picked keys only.

        q = softmax(the indexer's scores of the picked keys)
        loss = sum over the picked keys of p * log(p / q)

    Args:
        query, key, query_rope, key_rope, query_index, key_index, weights, softmax_max, softmax_sum,
            scale_value, layout, actual_seq_qlen, actual_seq_klen, sparse_mode: as in that
            operator, but query and key are 512 wide.
        sparse_indices: int32 picks, a multiple of 1024 for each query, up to 8192. -1 is none.

    Returns:
        The gradients of query_index, key_index and weights, and the loss in float32.

    Evidence: op-plugin's torch_npu-npu_sparse_lightning_indexer_grad_kl_loss.md.
    """
    indexer = _indexer(call)
    indices = indexer.picks("sparse_indices", call.sparse_indices)
    checks.limit_dtype([torch.int32], sparse_indices=indices)
    checks.limit_choice("the number of picks", indices.shape[3], range(1024, 8193, 1024))
    checks.limit_choice("the width of query", call.query.shape[-1], [512])

    def predict(chunk: Chunk) -> tuple[Tensor, Tensor]:
        picked = chunk.span.queries(indices)
        hidden = scattered(chunk, picked, torch.ones_like(picked)) == 0
        return chunk.scores.masked_fill(hidden, -math.inf).softmax(3), hidden

    return _fit(indexer, call, predict)
