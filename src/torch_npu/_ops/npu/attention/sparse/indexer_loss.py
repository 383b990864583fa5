"""Trains the lightning indexer to imitate attention, averaged over its heads."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.precision import wide, wide_dtype
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.attention import layouts
from torch_npu._ops.npu.attention.sparse.indexer import (
    WINDOW,
    Chunk,
    Indexer,
    half_indexer,
    scattered,
)

_INDEXER = "Tensor query_index, Tensor key_index, Tensor weights"
_ROPE = "Tensor? query_rope=None, Tensor? key_rope=None"
_SEQUENCES = (
    f"SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_klen=None, str? layout='BSND', {WINDOW}"
)
_LEAST_PROBABILITY = 1e-8  # inside the logarithms


def _indexer(arguments: dict[str, Any]) -> Indexer:
    """Only the causal mode exists, and in that mode pre_tokens and next_tokens have no effect."""
    checks.require_choice("sparse_mode", arguments["sparse_mode"], (3, None))
    operands = (arguments[name] for name in ("query_index", "key_index", "weights"))
    indexer = half_indexer(arguments["layout"], *operands)
    checks.limit_choice("the number of index heads", indexer.q.shape[1], (8, 16, 32, 64))
    return indexer


def _chunks(indexer: Indexer, arguments: dict[str, Any]) -> Iterator[Chunk]:
    packed, names = indexer.layout == "TND", ("actual_seq_qlen", "actual_seq_klen")
    if checks.has_values(indexer.q):
        for span in indexer.spans(**{name: arguments[name] if packed else None for name in names}):
            checks.require(span.size[0] <= span.size[1], "a sequence has more queries than keys.")
            yield from indexer.chunks(span, causal=True)


def _statistics_shape(indexer: Indexer, heads: int) -> list[int]:
    batches, _, rows, _ = indexer.q.shape
    return [heads, rows] if indexer.layout == "TND" else [batches, heads, rows]


def _attention(indexer: Indexer, arguments: dict[str, Any]) -> Callable[[Chunk], Tensor]:
    """Check the attention's operands, and return what gives a chunk's mean probabilities."""
    given = {name: arguments[name] for name in ("query", "key", "query_rope", "key_rope")}
    given = {name: tensor for name, tensor in given.items() if tensor is not None}
    checks.require(len(given) != 3, "query_rope and key_rope must be given together.")
    checks.limit_same_dtype([indexer.q.dtype], **given)
    q, k, *rope = layouts.all_by_head(indexer.layout, **given)
    layouts.check_heads(q, k, k)
    for name, model in ("query", "query_index"), ("key", "key_index"):
        checks.require_shape(name, given[name], (*arguments[model].shape[:-2], None, None))
    checks.limit_choice("the number of heads in query", q.shape[1], (32, 64, 128))
    if rope:
        for name in "query", "key":
            shape = (*given[name].shape[:-1], rope[0].shape[3])
            checks.require_shape(f"{name}_rope", given[f"{name}_rope"], shape)
        checks.limit_choice("the width of query_rope", rope[0].shape[3], [64])
        q, k = torch.cat([q, rope[0]], 3), torch.cat([k, rope[1]], 3)
    groups = k.shape[1], q.shape[1] // k.shape[1]
    statistics = []
    for name in "softmax_max", "softmax_sum":
        shape = (*_statistics_shape(indexer, groups[0]), groups[1])
        checks.require_shape(name, arguments[name], shape)
        by_group = arguments[name].reshape(q.shape[0], *shape[-3:])
        statistics.append(by_group.mT.flatten(1, 2)[..., None])

    def probabilities(chunk: Chunk) -> Tensor:
        queries, keys = wide(chunk.span.queries(q)), wide(chunk.span.keys(k))
        scores = (queries.unflatten(1, groups).flatten(2, 3) @ keys.mT).view(*queries.shape[:3], -1)
        maximum, total = map(chunk.span.queries, statistics)
        scores.mul_(arguments["scale_value"]).sub_(maximum).exp_().div_(total)
        return scores.mean(1, keepdim=True)

    return probabilities


def _fit(
    indexer: Indexer,
    arguments: dict[str, Any],
    predict: Callable[[Chunk], tuple[Tensor, Tensor]],
) -> list[Tensor]:
    """The gradients and the divergence. `predict` gives probabilities and the keys left out."""
    attention = _attention(indexer, arguments)
    loss = indexer.q.new_zeros(1, dtype=wide_dtype(indexer.q))
    for chunk in _chunks(indexer, arguments):
        predicted, hidden = predict(chunk)
        predicted, target = (p.masked_fill_(hidden, 0) for p in (predicted, attention(chunk)))
        ratio = target.clamp(min=_LEAST_PROBABILITY) / predicted.clamp(min=_LEAST_PROBABILITY)
        loss += (target * ratio.log()).sum()
        indexer.add_gradient(chunk, predicted - target)
    return [*indexer.gradients(), loss]


@operator(
    f"npu_dense_lightning_indexer_softmax_lse({_INDEXER}, *, {_SEQUENCES}) -> (Tensor, Tensor)"
)
def softmax_statistics(**arguments: Any) -> list[Tensor]:
    indexer = _indexer(arguments)
    batches, _, rows, _ = indexer.q.shape
    maximum, total = (
        indexer.q.new_zeros(batches, 1, rows, dtype=wide_dtype(indexer.q)) for _ in "ms"
    )
    for chunk in _chunks(indexer, arguments):
        largest = chunk.span.queries(maximum).copy_(chunk.scores.amax(3))
        chunk.span.queries(total).copy_((chunk.scores - largest[..., None]).exp().sum(3))
    return [statistic.reshape(_statistics_shape(indexer, 1)) for statistic in (maximum, total)]


@operator(
    f"npu_dense_lightning_indexer_grad_kl_loss(Tensor query, Tensor key, {_INDEXER}, "
    "Tensor softmax_max, Tensor softmax_sum, Tensor softmax_max_index, Tensor softmax_sum_index, "
    f"float scale_value, *, {_ROPE}, {_SEQUENCES}) -> (Tensor, Tensor, Tensor, Tensor)"
)
def dense_loss(**arguments: Any) -> list[Tensor]:
    indexer, names = _indexer(arguments), ("softmax_max_index", "softmax_sum_index")
    for name in names:
        checks.require_shape(name, arguments[name], _statistics_shape(indexer, 1))
    checks.limit_choice("the width of query", arguments["query"].shape[-1], [128])
    statistics = [arguments[name].reshape(indexer.q.shape[0], 1, -1, 1) for name in names]

    def predict(chunk: Chunk) -> tuple[Tensor, Tensor]:
        maximum, total = map(chunk.span.queries, statistics)
        return (chunk.scores - maximum).exp() / total, chunk.hidden

    return _fit(indexer, arguments, predict)


@operator(
    f"npu_sparse_lightning_indexer_grad_kl_loss(Tensor query, Tensor key, {_INDEXER}, "
    "Tensor sparse_indices, Tensor softmax_max, Tensor softmax_sum, float scale_value, *, "
    f"{_ROPE}, {_SEQUENCES}, Tensor? sinks=None) -> (Tensor, Tensor, Tensor, Tensor)",
    missing="sinks",
)
def sparse_loss(**arguments: Any) -> list[Tensor]:
    if arguments["sinks"] is not None:
        checks.absent("sinks")
    indexer = _indexer(arguments)
    indices = indexer.picks("sparse_indices", arguments["sparse_indices"])
    checks.limit_dtype([torch.int32], sparse_indices=indices)
    checks.limit_choice("the number of picks", indices.shape[3], range(1024, 8193, 1024))
    checks.limit_choice("the width of query", arguments["query"].shape[-1], [512])

    def predict(chunk: Chunk) -> tuple[Tensor, Tensor]:
        picked = chunk.span.queries(indices)
        hidden = scattered(chunk, picked, torch.ones_like(picked)) == 0
        return chunk.scores.masked_fill(hidden, -math.inf).softmax(3), hidden

    return _fit(indexer, arguments, predict)
