"""Latent attention in which each query sees only the blocks of keys that it names."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torch_npu._ops.define import A2_A3, checks, operator, wide_dtype
from torch_npu._ops.define.forms import Refuses
from torch_npu._ops.define.gradients import Call, through
from torch_npu._ops.npu.attention import core, layouts, ragged, sparse_modes
from torch_npu._ops.npu.attention.sparse.sequences import WINDOW, Sequences
from torch_npu._ops.npu.cache.latent import HEAD_COUNTS

_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor sparse_indices"
_LENGTHS = (
    "Tensor? block_table=None, Tensor? actual_seq_lengths_query=None, "
    "Tensor? actual_seq_lengths_kv=None"
)
_OPTIONS = (
    'int sparse_block_size=1, str layout_query="BSND", str layout_kv="BSND", '
    f"{WINDOW.replace('?', '')}, int attention_mode=0"
)
_NAMES = {"actual_seq_lengths_kv": "actual_seq_lengths_key", "layout_kv": "layout_key"}
_BACKWARD_NAMES = {"layout": "layout_query", "actual_seq_qlen": "actual_seq_lengths_query"}
_OUTER_SCALES = "key_dequant_scale value_dequant_scale"
Index = tuple[Tensor, ...]  # picks tokens from `key`


class Sparse(Sequences):
    default_mode = 3

    value: Tensor
    sparse_indices: Tensor
    scale_value: float
    sparse_block_size: int
    query_rope: Tensor | None = None
    key_rope: Tensor | None = None
    sinks: Tensor | None = None
    attention_mode: int = 2
    return_softmax_lse: bool = False


class Backward(Sparse):
    d_out: Tensor
    out: Tensor
    softmax_max: Tensor
    softmax_sum: Tensor


class Quantised(Sparse):
    key_quant_mode: int
    value_quant_mode: int
    quant_scale_repo_mode: int
    tile_size: int
    rope_head_dim: int


def _check(call: Sparse, largest_block: int) -> None:
    query, key, indices, step = call.query, call.key, call.sparse_indices, call.sparse_block_size
    checks.require_shape("value", call.value, (*key.shape[:-1], None))
    checks.require_shape("sparse_indices", indices, (*query.shape[:-2], 1, None))
    for name, tensor in ("query", query), ("key", key), ("sparse_indices", indices):
        checks.require(tensor.numel() > 0, f"{name} is empty.")
    checks.require_shape("sinks", call.sinks, query.shape[-2:-1])
    checks.require(step > 0, "sparse_block_size must be positive.")
    checks.limit(call.sinks is None, "sinks is not supported")
    checks.limit_dtype([torch.int32], sparse_indices=indices)
    checks.limit_choice("the number of query's heads", query.shape[-2], HEAD_COUNTS)
    checks.limit_choice("sparse_block_size", step, [n for n in HEAD_COUNTS if n <= largest_block])
    if call.block_table is not None:
        checks.limit_multiple("key's block size", key.shape[1], step)
        checks.limit_range("key's block size", key.shape[1], 16, 1024)


def _check_plain(call: Sparse) -> None:
    _check(call, largest_block=128)
    query, key = call.query, call.key
    checks.require_shape("key", key, (*key.shape[:-1], query.shape[-1]))
    checks.require_shape("value", call.value, key.shape)
    checks.limit_choice("the last size of query", query.shape[-1], [512])
    checks.limit_same_dtype(checks.HALVES, query=query, key=key, value=call.value)
    layouts.check_ropes(query, key, call.query_rope, call.key_rope)


def _selections(call: Sparse) -> Iterator[tuple[layouts.Span, Index]]:
    """Each query that sees anything, with an index of the tokens that it sees."""
    key, table, step = call.key, call.block_table, call.sparse_block_size
    if table is not None and (lengths := call.actual_seq_lengths_key) is not None:
        room = table.shape[1] * key.shape[1]
        checks.require_indices("actual_seq_lengths_kv", lengths, 0, room + 1)
    blocks = layouts.by_head("sparse_indices", call.sparse_indices.long(), call.layout)
    within = torch.arange(step, device=key.device)
    for i, span in enumerate(call.spans()):
        after = sparse_modes.pattern(call.mode, span).after
        for row, token in enumerate(range(span.rows.start, span.rows.stop)):
            one = span._replace(rows=slice(token, token + 1))
            seen = (one.queries(blocks)[..., None] * step + within).flatten()
            seen = seen[(seen >= 0) & (seen < min(row + after + 1, span.size[1]))]
            if len(seen) == 0:
                continue
            if table is not None:
                numbers = table[i][seen // key.shape[1]].long()
                checks.require_indices("block_table", numbers, 0, len(key))
                yield one, (numbers, seen % key.shape[1])
            else:
                batch = [torch.full_like(seen, i)] if key.dim() == 4 else []
                yield one, (*batch, seen + span.columns.start)


def _read(call: Sparse, index: Index) -> tuple[Tensor, Tensor]:
    """Keys and values, by head."""
    rope = None if call.key_rope is None else call.key_rope[index]
    key = layouts.with_rope(call.key[index], rope)
    return layouts.by_head("key", key, "TND"), layouts.by_head("value", call.value[index], "TND")


def _queries(call: Sparse) -> Tensor:
    return layouts.by_head("query", layouts.with_rope(call.query, call.query_rope), call.layout)


def _attend(call: Sparse, width: int, read: Callable[..., tuple[Tensor, Tensor]]) -> core.Result:
    """In the layouts of the results."""
    q, pattern = _queries(call), core.Pattern(call.scale_value, sink=call.sinks)
    sequences = ((span, *read(call, index), pattern) for span, index in _selections(call))
    found = ragged.each(q, sequences, width, q.dtype)
    out, *statistics = (layouts.from_heads(x, call.layout) for x in found)
    return core.Result(out, *(x.reshape(_statistics_shape(call.query)) for x in statistics))


def _statistics_shape(query: Tensor) -> tuple[int, ...]:
    return *query.shape[:-3], 1, *query.shape[-3:-1]


def _check_differentiable(call: Call) -> None:
    saved = call.return_softmax_lse and call.sinks is None
    checks.require(saved, "the gradient needs return_softmax_lse=True, and no sinks.")


@operator(
    f"npu_sparse_flash_attention({_INPUTS}, float scale_value, *, {_LENGTHS}, "
    f"Tensor? query_rope=None, Tensor? key_rope=None, {_OPTIONS}, bool return_softmax_lse=False, "
    "Tensor? sinks=None) -> (Tensor, Tensor, Tensor)",
    A2_A3,
    gradient=through(
        "npu_sparse_flash_attention_grad", "query key value query_rope key_rope", out=0,
        softmax_max=1, softmax_sum=2, check=_check_differentiable,
        renamed=_BACKWARD_NAMES | {"actual_seq_kvlen": "actual_seq_lengths_kv"},
    ),
    aliases=_NAMES,
)  # fmt: skip
def sparse_flash_attention(call: Sparse) -> tuple[Tensor, Tensor, Tensor]:
    """Latent attention in which each query sees only the blocks of keys that it names.

        scores = (query @ key^T + query_rope @ key_rope^T) * scale_value, over the named keys
        out = softmax(scores) @ value

    Args:
        query: float16 or bfloat16, 512 wide. Its heads number a power of two, up to 128.
        key, value: 512 wide, with one head.
        query_rope, key_rope: their rotary parts, 64 wide.
        sparse_indices, sparse_block_size: each query's blocks in int32, where -1 is none, and the
            tokens in a block, a power of two up to 128.
        scale_value: multiplies the scores.
        layout_query, layout_kv: "BSND" or "TND". The keys' may be "PA_BSND", with block_table.
        actual_seq_lengths_query, actual_seq_lengths_kv: int32 lengths, or running totals in TND.
        sparse_mode: 0 sees all keys, and 3 is causal from the bottom right.
        pre_tokens, next_tokens: must keep their defaults.
        attention_mode: must be 2.
        return_softmax_lse: whether to give the statistics, which a gradient needs. Not if paged.
        sinks: a further score for each head. Only the `generic` chip takes it.

    Returns:
        out, and softmax_max and softmax_sum, as (B, 1, S, N) or (1, T, N), or else empty.

    Evidence: op-plugin's torch_npu-npu_sparse_flash_attention.md.
    """
    _check_plain(call)
    checks.limit_choice("attention_mode", call.attention_mode, [2])
    checks.require(
        not call.return_softmax_lse or call.block_table is None,
        "return_softmax_lse cannot go with layout_kv 'PA_BSND'.",
    )
    found = _attend(call, call.value.shape[-1], _read)
    if call.return_softmax_lse:
        return found
    return found.out, found.maximum.new_empty(0), found.total.new_empty(0)


@operator(
    f"npu_sparse_flash_attention_grad({_INPUTS}, Tensor d_out, Tensor out, Tensor softmax_max, "
    "Tensor softmax_sum, float scale_value, int sparse_block_size, Tensor? query_rope=None, "
    "Tensor? key_rope=None, Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None, "
    f'str? layout="BSND", {WINDOW}, int? attention_mode=0) '
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    A2_A3,
    aliases=_BACKWARD_NAMES | {"actual_seq_kvlen": "actual_seq_lengths_key"},
    no_effect="attention_mode",
)
def sparse_flash_attention_grad(call: Backward) -> tuple[Tensor, ...]:
    """The backward pass of `npu_sparse_flash_attention`, for keys that are not paged.

        dscores = exp(scores - softmax_max) / softmax_sum * (d_out @ value^T - sum(d_out * out))

    Args:
        d_out, out, softmax_max, softmax_sum: the gradient of its result, and its results.
        query, key, value, sparse_indices, scale_value, sparse_block_size, query_rope, key_rope,
            sparse_mode, pre_tokens, next_tokens: its arguments.
        actual_seq_qlen, actual_seq_kvlen, layout: its lengths, and the layout of all the tensors.

    Returns:
        The gradients of query, key, value, query_rope and key_rope. The last two may be empty.

    Differences: only the shape of out is read. Its values are computed again, unrounded.

    Evidence: op-plugin's SparseFlashAttentionGradKernelNpuOpApi.cpp.
    """
    _check_plain(call)
    checks.require_shapes(call.query.shape, d_out=call.d_out, out=call.out)
    statistics = {"softmax_max": call.softmax_max, "softmax_sum": call.softmax_sum}
    for name, tensor in statistics.items():
        checks.require_shape(name, tensor, _statistics_shape(call.query))
        statistics[name] = tensor.reshape(*call.query.shape[:-1], 1)

    q, pattern = _queries(call), core.Pattern(call.scale_value)
    dout, *saved = layouts.all_by_head(call.layout, d_out=call.d_out, **statistics)
    dq, d_keys, d_values = (
        q.new_zeros(shape, dtype=wide_dtype(q))
        for shape in (q.shape, (*call.key.shape[:-1], q.shape[3]), call.value.shape)
    )
    for span, index in _selections(call):
        k, v = _read(call, index)
        unrounded = core.forward(span.queries(q), k, v, pattern).out
        result = core.Result(unrounded, *map(span.queries, saved))
        own, dk, dv = core.backward(span.queries(dout), span.queries(q), k, v, result, pattern)
        span.queries(dq).copy_(own)
        d_keys.index_put_(index, layouts.from_heads(dk, "TND"), accumulate=True)
        d_values.index_put_(index, layouts.from_heads(dv, "TND"), accumulate=True)
    d_queries = layouts.from_heads(dq, call.layout)
    size, plain = call.query.shape[-1], call.query_rope is None
    ropes = [x.new_empty(0) if plain else x[..., size:] for x in (d_queries, d_keys)]
    found = d_queries[..., :size], d_keys[..., :size], d_values, *ropes
    return tuple(grad.to(call.query.dtype) for grad in found)


@operator(
    f"npu_kv_quant_sparse_flash_attention({_INPUTS}, float scale_value, int key_quant_mode, "
    "int value_quant_mode, *, Tensor? key_dequant_scale=None, Tensor? value_dequant_scale=None, "
    f"{_LENGTHS}, {_OPTIONS}, int quant_scale_repo_mode=1, int tile_size=128, "
    "int rope_head_dim=64, int? key_dtype=None, int? value_dtype=None, Tensor? sinks=None) "
    "-> Tensor",
    A2_A3,
    form=Refuses(reserved=_OUTER_SCALES, overrides="key_dtype value_dtype"),
    aliases=_NAMES,
)
def kv_quant_sparse_flash_attention(call: Quantised) -> Tensor:
    """`npu_sparse_flash_attention` to int8 keys, which double as the values.

        latent = a key's int8 values * the scale of their tile
        out = softmax(query @ [latent, rope]^T * scale_value, over the named keys) @ latent

    Args:
        query: float16 or bfloat16, 576 wide with its rotary part last.
        key: int8. A token has its values, then the bytes of its rotary part and of each tile's
            float32 scale.
        value: int8, with the same tokens. Only its shape is read.
        tile_size, rope_head_dim: 128 and 64.
        key_quant_mode, value_quant_mode, attention_mode, quant_scale_repo_mode: 2, 2, 2 and 1.
        sparse_indices, scale_value, block_table, actual_seq_lengths_query, actual_seq_lengths_kv,
            sparse_block_size, layout_query, layout_kv, sparse_mode, pre_tokens, next_tokens, sinks:
            as in `npu_sparse_flash_attention`, with up to 16 tokens in a block.

    Returns:
        out, 512 wide.

    Evidence: op-plugin's torch_npu-npu_kv_quant_sparse_flash_attention.md, and vllm-ascend's
    device_op.py, which passes one tensor as key and value to its own build of the operator.
    """
    _check(call, largest_block=16)
    checks.require_choice("key_quant_mode", call.key_quant_mode, [2])
    checks.require_choice("value_quant_mode", call.value_quant_mode, [2])
    checks.require_choice("attention_mode", call.attention_mode, [2])
    checks.require_choice("quant_scale_repo_mode", call.quant_scale_repo_mode, [1])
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
    for name, tensor in ("key", call.key), ("value", call.value):
        checks.require_choice(f"the dtype of {name}", tensor.dtype, [torch.int8])
    widths = [size, rope * query.itemsize, size // tile * 4]
    checks.require_shape("key", call.key, (*call.key.shape[:-1], sum(widths)))

    def read(call: Sparse, index: Index) -> tuple[Tensor, Tensor]:
        stored, ropes, scales = (part.contiguous() for part in call.key[index].split(widths, -1))
        tiles = stored.unflatten(-1, (-1, tile)) * scales.view(torch.float32)[..., None]
        key = layouts.with_rope(tiles.flatten(-2), ropes.view(query.dtype)).transpose(0, 1)[None]
        return key, key[..., :size]

    return _attend(call, size, read).out
