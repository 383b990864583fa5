"""The lightning indexer, which picks each query's keys for sparse attention.

A key's score is `sum over heads of weight * relu(query . key)`. All heads share one key.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu._ops.define import checks, dtype_codes
from torch_npu._ops.define.gradients import Call, Gradient, named
from torch_npu._ops.define.precision import wide, wide_dtype
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.attention import core, layouts
from torch_npu._ops.npu.attention.layouts import Span
from torch_npu._ops.npu.cache import pages

_NO_LIMIT = 2**63 - 1
WINDOW = f"int? sparse_mode=3, int? pre_tokens={_NO_LIMIT}, int? next_tokens={_NO_LIMIT}"
_LENGTHS = "Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None"
_PICKING = (
    f'{_LENGTHS}, Tensor? block_table=None, str layout_query="BSND", str layout_key="BSND", '
    f"int sparse_count=2048, {WINDOW.replace('?', '')}"
)


class Chunk(NamedTuple):
    """Some rows of one sequence. `activations` is (1, head, row, key), the others have one head."""

    span: Span
    activations: Tensor
    scores: Tensor
    hidden: Tensor


class Indexer:
    """Checked operands, viewed by head, and the sums that become their gradients."""

    def __init__(self, layout: str, query: Tensor, key: Tensor, weights: Tensor) -> None:
        checks.require_choice("the layout", layout, ("BSND", "TND"))
        checks.require_shape("weights", weights, query.shape[:-1])
        self.layout, self.operands = layout, (query, key, weights)
        self.q, self.w = layouts.all_by_head(layout, query=query, weights=weights[..., None])
        checks.require_rank("the index key", key, 3, 4)
        checks.require_shape("the index key", key, (*key.shape[:-2], 1, query.shape[-1]))
        self.k = layouts.by_head("key", key, "TND" if key.dim() == 3 else "BSND")
        checks.limit_range("the number of index heads", self.q.shape[1], 1, 64)
        checks.limit_choice("the width of an index head", self.q.shape[3], [128])
        self.sums: list[Tensor] = []

    def spans(self, **lengths: Sequence[int] | None) -> list[Span]:
        """For a key in the query's layout. In layout TND, `lengths` are running totals."""
        query, key, _ = self.operands
        batches = query.shape[: query.dim() - 3]
        checks.require_shape("the index key", key, (*batches, None, None, None))
        find = layouts.packed_spans if self.layout == "TND" else layouts.padded_spans
        return find(self.q, self.k, **lengths)

    def chunks(self, span: Span, causal: bool, keys: Tensor | None = None) -> Iterator[Chunk]:
        keys, (rows, columns) = wide(span.keys(self.k) if keys is None else keys), span.size
        for part in core.row_slices(rows if columns else 0, self.q.shape[1] * columns):
            first = span.rows.start
            chunk = span._replace(rows=slice(first + part.start, first + part.stop))
            activations = (wide(chunk.queries(self.q)) @ keys.mT).relu_()
            scores = (activations * chunk.queries(self.w)).sum(1, keepdim=True)
            hidden = torch.ones_like(scores, dtype=torch.bool)
            hidden.triu_(part.start + columns - rows + 1 if causal else columns)
            yield Chunk(chunk, activations, scores.masked_fill_(hidden, -math.inf), hidden)

    def add_gradient(self, chunk: Chunk, dscores: Tensor) -> None:
        (dq, dk, dw), span = self._sums(), chunk.span
        dproducts = dscores * span.queries(self.w) * (chunk.activations > 0)
        span.queries(dq).copy_(dproducts @ wide(span.keys(self.k)))
        span.keys(dk).add_(dproducts.flatten(1, 2).mT @ wide(span.queries(self.q)).flatten(1, 2))
        span.queries(dw).copy_((dscores * chunk.activations).sum(3, keepdim=True))

    def gradients(self) -> list[Tensor]:
        return [
            layouts.from_heads(total, self.layout).reshape(operand.shape).to(operand.dtype)
            for total, operand in zip(self._sums(), self.operands, strict=True)
        ]

    def picks(self, name: str, tensor: Tensor) -> Tensor:
        """A tensor with some numbers for each query, as (batch, 1, position, count)."""
        rows = self.operands[0].shape[:-2]
        checks.require_shape(name, tensor, (*rows, 1, None), (*rows, None))
        return layouts.by_head(name, tensor.reshape(*rows, 1, tensor.shape[-1]), self.layout)

    def _sums(self) -> list[Tensor]:
        if not self.sums:
            self.sums = [
                t.new_zeros(t.shape, dtype=wide_dtype(t)) for t in (self.q, self.k, self.w)
            ]
        return self.sums


def half_indexer(layout: str | None, query: Tensor, key: Tensor, weights: Tensor) -> Indexer:
    checks.limit_same_dtype(checks.HALVES, query=query, key=key)
    checks.limit_dtype([query.dtype, torch.float32], weights=weights)
    return Indexer(layout or "BSND", query, key, weights)


def scattered(chunk: Chunk, indices: Tensor, values: Tensor) -> Tensor:
    """Values for the picked keys, as values for all keys. An index of -1 picks nothing."""
    checks.require_indices("sparse_indices", indices, -1, chunk.scores.shape[3])
    values = values.to(chunk.scores.dtype).where(indices >= 0, 0)
    spread = torch.zeros_like(chunk.scores).scatter_add_(3, indices.long().clamp(min=0), values)
    return spread.masked_fill_(chunk.hidden, 0)


def _is_causal(sparse_mode: int | None, pre_tokens: int | None, next_tokens: int | None) -> bool:
    checks.require_choice("sparse_mode", sparse_mode or 0, (0, 3))
    checks.require(
        {pre_tokens, next_tokens} <= {None, _NO_LIMIT},
        "pre_tokens and next_tokens are reserved, and must keep their defaults.",
    )
    return sparse_mode == 3


def _lengths(queries: Tensor | None, keys: Tensor | None) -> dict[str, list[int] | None]:
    given = {"actual_seq_lengths_query": queries, "actual_seq_lengths_key": keys}
    for name, tensor in given.items():
        checks.require_rank(name, tensor, 1)
    checks.limit_dtype([torch.int32], **given)
    return {name: None if tensor is None else tensor.tolist() for name, tensor in given.items()}


def _sequences(
    indexer: Indexer, key_scale: Tensor | None, table: Tensor | None, **lengths: list[int] | None
) -> Iterator[tuple[Span, Tensor]]:
    """Each sequence with its keys, which are dequantised if they have scales."""
    tensors = [tensor for tensor in (indexer.operands[1], key_scale) if tensor is not None]
    if table is None:
        for span in indexer.spans(**lengths):
            parts = (span.keys(layouts.by_head("key", t, indexer.layout)) for t in tensors)
            yield span, functools.reduce(torch.mul, map(wide, parts))
        return
    q, ((q_name, q_lengths), (k_name, k_lengths)) = indexer.q, lengths.items()
    if indexer.layout == "TND":
        rows = layouts.sequences(q_name, q_lengths, q.shape[2])
        spans = [Span(slice(0, 1), part, part) for part in rows]
    else:
        spans = layouts.padded_spans(q, q, **{q_name: q_lengths, k_name: None})
    checks.require(len(k_lengths or ()) == len(spans), f"{k_name} needs {len(spans)} lengths.")
    checks.require_rank("key", tensors[0], 4)
    pages.check_table("block_table", table, len(spans))
    checks.limit_multiple("the size of a page", tensors[0].shape[1], 16)
    for span, blocks, length in zip(spans, table, k_lengths or (), strict=False):
        parts = (pages.read(tensor, blocks, length) for tensor in tensors)
        yield span._replace(columns=slice(0, length)), functools.reduce(torch.mul, map(wide, parts))


def _gradient(call: Call, dvalues: Tensor) -> dict[str, Tensor]:
    checks.require(call.return_value, "the gradient needs return_value=True.")
    grads = torch.ops.npu.npu_lightning_indexer_grad(
        call.query, call.key, dvalues, call.results[0], call.weights, call.actual_seq_lengths_query,
        call.actual_seq_lengths_key, call.layout_query, call.sparse_mode,
    )  # fmt: skip
    return named("query key weights", grads)


def _pick(
    indexer: Indexer, key_scale: Tensor | None = None, *, actual_seq_lengths_query: Tensor | None,
    actual_seq_lengths_key: Tensor | None, block_table: Tensor | None, layout_key: str,
    sparse_count: int, **window: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Where a query sees too few keys, the index is -1 and the value is minus infinity."""
    query, layout, causal = indexer.operands[0], indexer.layout, _is_causal(**window)
    checks.require_choice("layout_key", layout_key, [layout, "PA_BSND"])
    checks.require(
        (block_table is None) == (layout_key == layout), "block_table goes with layout_key PA_BSND."
    )
    checks.require(sparse_count > 0, f"sparse_count is {sparse_count}, but it must be positive.")
    shape = (*query.shape[:-2], 1, sparse_count)
    indices, values = query.new_full(shape, -1, dtype=torch.int32), query.new_full(shape, -math.inf)
    if not checks.has_values(query):
        return indices, values
    lengths = _lengths(actual_seq_lengths_query, actual_seq_lengths_key)
    for span, keys in _sequences(indexer, key_scale, block_table, **lengths):
        for chunk in indexer.chunks(span, causal, keys):
            ranked = chunk.scores.sort(descending=True, stable=True)
            best, where = (tensor[..., :sparse_count] for tensor in ranked)
            for target, found in (indices, where.where(best > -math.inf, -1)), (values, best):
                chunk.span.queries(layouts.by_head("", target, layout))[..., : best.shape[3]] = (
                    found
                )
    return indices, values


@operator(
    f"npu_lightning_indexer(Tensor query, Tensor key, Tensor weights, *, {_PICKING}, "
    "bool return_value=False) -> (Tensor, Tensor)",
    gradient=Gradient(_gradient, outputs=[1], saved_results=[0]),
)
def lightning_indexer(
    query: Tensor, key: Tensor, weights: Tensor, *, layout_query: str, return_value: bool,
    **options: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    count = options["sparse_count"]
    checks.require(
        options["block_table"] is None or not return_value, "return_value is not for a paged key."
    )
    checks.limit(
        count <= 2048 or count in range(3072, 8193, 1024),
        f"sparse_count is {count}, but above 2048 it must be a multiple of 1024, up to 8192",
    )
    indices, values = _pick(half_indexer(layout_query, query, key, weights), **options)
    return indices, values if return_value else query.new_empty(0)


@operator(
    "npu_quant_lightning_indexer(Tensor query, Tensor key, Tensor weights, "
    "Tensor query_dequant_scale, Tensor key_dequant_scale, int query_quant_mode, "
    f"int key_quant_mode, *, {_PICKING}, int? query_dtype=None, int? key_dtype=None) -> Tensor"
)
def quantised_lightning_indexer(
    query: Tensor, key: Tensor, weights: Tensor, query_scale: Tensor, key_scale: Tensor,
    query_mode: int, key_mode: int, *, layout_query: str, query_dtype: int | None,
    key_dtype: int | None, **options: Any,
) -> Tensor:  # fmt: skip
    dtype_codes.refuse_overrides(query_dtype=query_dtype, key_dtype=key_dtype)
    checks.require_choice("query_quant_mode", query_mode, [0])
    checks.require_choice("key_quant_mode", key_mode, [0])
    checks.require_shape("query_dequant_scale", query_scale, query.shape[:-1])
    checks.require_shape("key_dequant_scale", key_scale, key.shape[:-1])
    checks.limit_dtype([torch.int8], query=query, key=key)
    scales = {"query_dequant_scale": query_scale, "key_dequant_scale": key_scale}
    checks.limit_dtype([torch.float16], weights=weights, **scales)
    checks.limit_range("sparse_count", options["sparse_count"], 1, 2048)
    indexer = Indexer(layout_query, wide(query) * query_scale[..., None], key, weights)
    return _pick(indexer, key_scale[..., None], **options)[0]


@operator(
    "npu_lightning_indexer_grad(Tensor query, Tensor key, Tensor dy, Tensor sparse_indices, "
    f'Tensor weights, {_LENGTHS}, str? layout="BSND", {WINDOW}) -> (Tensor, Tensor, Tensor)'
)
def lightning_indexer_grad(
    query: Tensor, key: Tensor, dy: Tensor, indices: Tensor, weights: Tensor,
    q_lengths: Tensor | None, k_lengths: Tensor | None, layout: str | None, **window: Any,
) -> list[Tensor]:  # fmt: skip
    indexer, causal = half_indexer(layout, query, key, weights), _is_causal(**window)
    dy, indices = indexer.picks("dy", dy), indexer.picks("sparse_indices", indices)
    checks.require(dy.shape == indices.shape, "dy must have a value for each of sparse_indices.")
    checks.limit_dtype([torch.int32], sparse_indices=indices)
    for span in indexer.spans(**_lengths(q_lengths, k_lengths)) if checks.has_values(query) else ():
        for chunk in indexer.chunks(span, causal):
            dscores = scattered(chunk, chunk.span.queries(indices), chunk.span.queries(dy))
            indexer.add_gradient(chunk, dscores)
    return indexer.gradients()
