"""Latent attention in which each query sees only the blocks of keys that it names."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks, dtype_codes
from torch_npu._ops.define.gradients import Call, Gradient
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.attention import sequence as core
from torch_npu._ops.npu.cache import pages
from torch_npu._ops.npu.cache.latent import HEAD_COUNTS

_NO_WINDOW = 9223372036854775807
_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor sparse_indices"
_LENGTHS = (
    "Tensor? block_table=None, Tensor? actual_seq_lengths_query=None, "
    "Tensor? actual_seq_lengths_kv=None"
)
_OPTIONS = (
    'int sparse_block_size=1, str layout_query="BSND", str layout_kv="BSND", int sparse_mode=3, '
    f"int pre_tokens={_NO_WINDOW}, int next_tokens={_NO_WINDOW}, int attention_mode=0"
)
_DIFFERENTIABLE = ("query", "key", "value", "query_rope", "key_rope")


def _check(call: Any, largest_block: int) -> None:
    query, key, indices = call.query, call.key, call.sparse_indices
    checks.require_choice("layout_query", call.layout_query, ("BSND", "TND"))
    checks.require_choice("layout_kv", call.layout_kv, (call.layout_query, "PA_BSND"))
    checks.require_choice("sparse_mode", call.sparse_mode, (0, 3))
    checks.require_choice("pre_tokens", call.pre_tokens, [_NO_WINDOW])
    checks.require_choice("next_tokens", call.next_tokens, [_NO_WINDOW])
    checks.require_rank("query", query, len(call.layout_query))
    paged, packed = call.layout_kv == "PA_BSND", call.layout_query == "TND"
    rows = (None, None) if paged else (None,) if packed else (query.shape[0], None)
    checks.require_shape("key", key, (*rows, 1, None))
    checks.require_shape("value", call.value, (*key.shape[:-1], None))
    checks.require_shape("sparse_indices", indices, (*query.shape[:-2], 1, None))
    for name in ("query", "key", "sparse_indices"):
        checks.require(getattr(call, name).numel() > 0, f"{name} is empty.")
    checks.require(
        paged == (call.block_table is not None), "block_table goes with layout_kv 'PA_BSND'."
    )
    own, keys = call.actual_seq_lengths_query, call.actual_seq_lengths_kv
    checks.require(not packed or own is not None, "'TND' needs actual_seq_lengths_query.")
    checks.require(
        not (packed or paged) or keys is not None,
        f"{call.layout_kv!r} needs actual_seq_lengths_kv.",
    )
    checks.require_shape("actual_seq_lengths_query", own, (None if packed else query.shape[0],))
    batch = own.shape[0] if packed else query.shape[0]
    checks.require_shape("actual_seq_lengths_kv", keys, (batch,))
    checks.require_shape("sinks", call.sinks, query.shape[-2:-1])
    checks.require(call.sparse_block_size > 0, "sparse_block_size must be positive.")
    checks.limit(call.sinks is None, "sinks is not supported")
    checks.limit_dtype(
        [torch.int32],
        sparse_indices=indices,
        actual_seq_lengths_query=own,
        actual_seq_lengths_kv=keys,
    )
    checks.limit_choice("the number of query's heads", query.shape[-2], HEAD_COUNTS)
    sizes = [size for size in HEAD_COUNTS if size <= largest_block]
    checks.limit_choice("sparse_block_size", call.sparse_block_size, sizes)
    if paged:
        pages.check_table("block_table", call.block_table, batch)
        checks.limit_multiple("key's block size", key.shape[1], max(16, call.sparse_block_size))
        checks.limit_range("key's block size", key.shape[1], 16, 1024)


def _check_plain(call: Any) -> None:
    _check(call, largest_block=128)
    query, key, rope = call.query, call.key, call.query_rope
    checks.require_shape("key", key, (*key.shape[:-1], query.shape[-1]))
    checks.require_shape("value", call.value, key.shape)
    checks.require(
        (rope is None) == (call.key_rope is None), "query_rope and key_rope go together."
    )
    if rope is not None:
        checks.require_shape("query_rope", rope, (*query.shape[:-1], None))
        checks.require_shape("key_rope", call.key_rope, (*key.shape[:-1], rope.shape[-1]))
        checks.limit_choice("the last size of query_rope", rope.shape[-1], [64])
    checks.limit_choice("the last size of query", query.shape[-1], [512])
    checks.limit_same_dtype(checks.HALVES, **{n: getattr(call, n) for n in _DIFFERENTIABLE})


def _spans(name: str, lengths: Tensor | None, tensor: Tensor) -> list[slice]:
    """Where each sequence lies among the tensor's tokens, counted through the whole batch."""
    if tensor.dim() == 3:
        assert lengths is not None
        return core.spans_from_ends(name, lengths.tolist(), len(tensor))
    batch, room = tensor.shape[:2]
    if lengths is not None:
        checks.require_indices(name, lengths, 0, room + 1)
    counts = [room] * batch if lengths is None else lengths.tolist()
    return [slice(i * room, i * room + count) for i, count in enumerate(counts)]


def _selections(call: Any) -> Iterator[tuple[int, tuple[Tensor, ...]]]:
    """Each query's number, and an index into `key` that picks the tokens it sees, if any."""
    key, step, paged = call.key, call.sparse_block_size, call.block_table is not None
    queries = _spans("actual_seq_lengths_query", call.actual_seq_lengths_query, call.query)
    if paged:
        room = call.block_table.shape[1] * key.shape[1]
        checks.require_indices("actual_seq_lengths_kv", call.actual_seq_lengths_kv, 0, room + 1)
        keys = [slice(0, length) for length in call.actual_seq_lengths_kv.tolist()]
    else:
        keys = _spans("actual_seq_lengths_kv", call.actual_seq_lengths_kv, key)
    blocks = call.sparse_indices.flatten(0, -2).long()
    within = torch.arange(step, device=key.device)
    for i, (own, span) in enumerate(zip(queries, keys, strict=True)):
        for token in range(own.start, own.stop):
            visible = core.size(span) - (own.stop - 1 - token if call.sparse_mode == 3 else 0)
            positions = (blocks[token, :, None] * step + within).flatten()
            positions = positions[(positions >= 0) & (positions < visible)]
            if len(positions) == 0:
                continue
            if paged:
                numbers = call.block_table[i][positions // key.shape[1]].long()
                checks.require_indices("block_table", numbers, 0, len(key))
                yield token, (numbers, positions % key.shape[1])
            elif key.dim() == 4:
                yield token, (torch.full_like(positions, i), positions)
            else:
                yield token, (positions + span.start,)


def _with_rope(main: Tensor, rope: Tensor | None, index: Any = ...) -> Tensor:
    return wide(main[index] if rope is None else torch.cat([main[index], rope[index]], -1))


def _attend(call: Any, queries: Tensor, size: int, read: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each head's largest score and sum. `read(index)` gives keys and values."""
    flat = queries.flatten(0, -3)
    result = flat.new_zeros(*flat.shape[:2], size)
    peaks, totals = flat.new_zeros(flat.shape[:2]), flat.new_zeros(flat.shape[:2])
    for token, index in _selections(call) if checks.has_values(queries) else ():
        key, value = read(index)
        scores = flat[token] @ key[:, 0].T * call.scale_value
        if call.sinks is not None:
            scores = torch.cat([scores, call.sinks[:, None]], 1)
        peak, total = core.exponentiate_(scores)
        result[token] = scores[:, : len(value)] @ value[:, 0] / total
        peaks[token], totals[token] = peak[:, 0], total[:, 0]
    shape = _statistics_shape(call.query)
    result = result.view(*queries.shape[:-1], size).to(call.query.dtype)
    return result, peaks.view(shape), totals.view(shape)


def _statistics_shape(query: Tensor) -> tuple[int, ...]:
    return *query.shape[:-3], 1, *query.shape[-3:-1]


def _gradient(call: Call, grad: Tensor) -> dict[str, Tensor]:
    if not call.return_softmax_lse or call.sinks is not None:
        raise RuntimeError(
            "npu_sparse_flash_attention: the gradient needs return_softmax_lse=True, and no sinks."
        )
    found = torch.ops.npu.npu_sparse_flash_attention_grad(
        call.query, call.key, call.value, call.sparse_indices, grad, *call.results,
        call.scale_value, call.sparse_block_size, call.query_rope, call.key_rope,
        call.actual_seq_lengths_query, call.actual_seq_lengths_kv, call.layout_query,
        call.sparse_mode,
    )  # fmt: skip
    return dict(zip(_DIFFERENTIABLE, found, strict=True))


@operator(
    f"npu_sparse_flash_attention({_INPUTS}, float scale_value, *, {_LENGTHS}, "
    f"Tensor? query_rope=None, Tensor? key_rope=None, {_OPTIONS}, bool return_softmax_lse=False, "
    "Tensor? sinks=None) -> (Tensor, Tensor, Tensor)",
    gradient=Gradient(_gradient, saved_results=[0, 1, 2]),
)
def sparse_flash_attention(**given: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = SimpleNamespace(**given)
    _check_plain(call)
    checks.limit_choice("attention_mode", call.attention_mode, [2])
    checks.require(
        not call.return_softmax_lse or call.block_table is None,
        "return_softmax_lse cannot go with layout_kv 'PA_BSND'.",
    )
    result, peaks, totals = _attend(
        call,
        _with_rope(call.query, call.query_rope),
        call.value.shape[-1],
        lambda index: (_with_rope(call.key, call.key_rope, index), wide(call.value[index])),
    )
    if call.return_softmax_lse:
        return result, peaks, totals
    return result, peaks.new_empty(0), totals.new_empty(0)


@operator(
    f"npu_sparse_flash_attention_grad({_INPUTS}, Tensor d_out, Tensor out, Tensor softmax_max, "
    "Tensor softmax_sum, float scale_value, int sparse_block_size, Tensor? query_rope=None, "
    "Tensor? key_rope=None, Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None, "
    f'str? layout="BSND", int? sparse_mode=3, int? pre_tokens={_NO_WINDOW}, '
    f"int? next_tokens={_NO_WINDOW}, int? attention_mode=0) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def sparse_flash_attention_grad(**given: Any) -> tuple[Tensor, ...]:
    defaults = {
        "layout": "BSND",
        "sparse_mode": 3,
        "pre_tokens": _NO_WINDOW,
        "next_tokens": _NO_WINDOW,
    }
    call = SimpleNamespace(**given | {n: v for n, v in defaults.items() if given[n] is None})
    call.layout_query = call.layout_kv = call.layout
    call.actual_seq_lengths_query = call.actual_seq_qlen
    call.actual_seq_lengths_kv = call.actual_seq_kvlen
    call.block_table = call.sinks = None
    _check_plain(call)
    for name in ("d_out", "out"):
        checks.require_shape(name, given[name], call.query.shape)
    for name in ("softmax_max", "softmax_sum"):
        checks.require_shape(name, given[name], _statistics_shape(call.query))

    queries, keys = _with_rope(call.query, call.query_rope), _with_rope(call.key, call.key_rope)
    d_queries, d_keys, d_values = (
        x.new_zeros(x.shape, dtype=queries.dtype) for x in (queries, keys, call.value)
    )
    flat, grads, d_flat = (x.flatten(0, -3) for x in (queries, wide(call.d_out), d_queries))
    peaks, totals = (x.flatten(0, -2)[..., None] for x in (call.softmax_max, call.softmax_sum))
    for token, index in _selections(call) if checks.has_values(queries) else ():
        key, value = keys[index][:, 0], wide(call.value[index])[:, 0]
        weights = (flat[token] @ key.T * call.scale_value - peaks[token]).exp() / totals[token]
        pulls = grads[token] @ value.T
        d_scores = weights * (pulls - (weights * pulls).sum(1, keepdim=True)) * call.scale_value
        d_flat[token] = d_scores @ key
        d_keys.index_put_(index, (d_scores.T @ flat[token])[:, None], accumulate=True)
        d_values.index_put_(index, (weights.T @ grads[token])[:, None], accumulate=True)
    size, plain = call.query.shape[-1], call.query_rope is None
    ropes = [x.new_empty(0) if plain else x[..., size:] for x in (d_queries, d_keys)]
    found = d_queries[..., :size], d_keys[..., :size], d_values, *ropes
    return tuple(grad.to(call.query.dtype) for grad in found)


@operator(
    f"npu_kv_quant_sparse_flash_attention({_INPUTS}, float scale_value, int key_quant_mode, "
    "int value_quant_mode, *, Tensor? key_dequant_scale=None, Tensor? value_dequant_scale=None, "
    f"{_LENGTHS}, {_OPTIONS}, int quant_scale_repo_mode=1, int tile_size=128, "
    "int rope_head_dim=64, int? key_dtype=None, int? value_dtype=None, Tensor? sinks=None) "
    "-> Tensor"
)
def kv_quant_sparse_flash_attention(**given: Any) -> Tensor:
    """A key is int8 values, then the bytes of its rope part and of each tile's float32 scale."""
    call = SimpleNamespace(**given)
    dtype_codes.refuse_overrides(key_dtype=call.key_dtype, value_dtype=call.value_dtype)
    _check(call, largest_block=16)
    only = {
        "key_quant_mode": 2,
        "value_quant_mode": 2,
        "attention_mode": 2,
        "quant_scale_repo_mode": 1,
    }
    for name, value in only.items():
        checks.require_choice(name, given[name], [value])
    checks.require(
        call.key_dequant_scale is None and call.value_dequant_scale is None,
        "key_dequant_scale and value_dequant_scale must be None: the scales are inside key.",
    )
    query, tile, rope = call.query, call.tile_size, call.rope_head_dim
    size = query.shape[-1] - rope
    checks.limit_choice("tile_size", tile, [128])
    checks.limit_choice("rope_head_dim", rope, [64])
    checks.limit_choice("the last size of query", query.shape[-1], [576])
    checks.limit_dtype(checks.HALVES, query=query)
    checks.require(
        min(size, tile, rope) > 0 and size % tile == 0,
        "the last size of query must be rope_head_dim plus a multiple of tile_size.",
    )
    for name in ("key", "value"):
        checks.require_choice(f"the dtype of {name}", given[name].dtype, [torch.int8])
    widths = [size, rope * query.itemsize, size // tile * 4]
    checks.require_shape("key", call.key, (*call.key.shape[:-1], sum(widths)))

    def read(index: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """Keys double as values, as on the chip."""
        stored, ropes, scales = (part.contiguous() for part in call.key[index].split(widths, -1))
        real = (stored.unflatten(-1, (-1, tile)) * scales.view(torch.float32)[..., None]).flatten(
            -2
        )
        return torch.cat([real, ropes.view(query.dtype)], -1), real

    return _attend(call, wide(query), size, read)[0]
