"""Reading sequences from a paged KV cache. These run on the npu tensors, to see their formats."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, Record, checks, operator
from torch_npu._ops.npu import spans
from torch_npu._ops.npu.cache import pages

_LOAD = (
    "Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor context_lens, *, "
    "Tensor? seq_starts=None, bool cumsum=False"
)
_ATB_NAMES = {
    "block_table": "block_tables",
    "context_lens": "seq_lens",
    "seq_starts": "seq_offset",
    "cumsum": "is_seq_lens_cumsum",
}


class _Read(Record):
    key_cache: Tensor
    value_cache: Tensor
    block_tables: Tensor
    seq_lens: Tensor
    seq_offset: Tensor | None
    is_seq_lens_cumsum: bool
    key: Tensor | None = None
    value: Tensor | None = None


def _check(call: _Read, stored: Sequence[torch.dtype], indices: Sequence[torch.dtype]) -> None:
    pages.require_one_device(**vars(call))
    checks.limit_dtype(stored, key_cache=call.key_cache, value_cache=call.value_cache)
    checks.limit_dtype(
        indices, block_tables=call.block_tables, seq_lens=call.seq_lens, seq_offset=call.seq_offset
    )


def _read(call: _Read) -> tuple[Tensor, ...]:
    """The keys and the values, packed. They go to the call's own tensors, if it has any."""
    checks.require_rank("seq_lens", call.seq_lens, 1)
    counts = call.seq_lens.tolist()
    if call.is_seq_lens_cumsum:
        checks.require(counts[:1] == [0], "seq_lens must start with 0 if it is cumulative.")
        runs = spans.packed("seq_lens", counts[1:], counts[-1], totals=True)
        counts = list(map(spans.size, runs))
    table = call.block_tables
    checks.require_shape("block_tables", table, (None, None))
    checks.require(len(table) >= len(counts), "block_tables needs a row for each sequence.")
    checks.require_shape("seq_offset", call.seq_offset, (len(counts),))
    firsts = [0] * len(counts) if call.seq_offset is None else call.seq_offset.tolist()
    checks.require(min(firsts, default=0) >= 0, "seq_offset must not be negative.")

    def packed(name: str, cache: Tensor, target: Tensor | None) -> Tensor:
        checks.require_rank(f"{name}_cache", cache, 4)
        view = pages.tokens_first(cache) if pages.is_nz(cache) else cache
        width = pages.token_width(view)
        parts = [
            pages.read(view, blocks[first // view.shape[1] :], count, "block_tables")
            for blocks, first, count in zip(table, firsts, counts, strict=False)
        ]
        tokens = torch.cat(parts) if parts else cache.new_empty(0, width)
        if target is None:
            return tokens.unflatten(1, cache.shape[2:])
        checks.require(
            target.dim() > 1 and len(target) >= len(tokens) and target.shape[1:].numel() == width,
            f"{name} has shape {tuple(target.shape)}, but it must have room for {len(tokens)} "
            f"tokens of {width} values.",
        )
        checks.limit_dtype([tokens.dtype], **{name: target})
        target[: len(tokens)] = tokens.unflatten(1, target.shape[1:])
        return target

    return packed("key", call.key_cache, call.key), packed("value", call.value_cache, call.value)


@operator(
    "npu_gather_pa_kv_cache(Tensor key_cache, Tensor value_cache, Tensor block_tables, "
    "Tensor seq_lens, Tensor(a!) key, Tensor(b!) value, *, Tensor? seq_offset=None, "
    "bool is_seq_lens_cumsum=False) -> ()",
    ALL_CHIPS,
    on_npu=True,
    functional=True,
)
def gather(call: _Read) -> None:
    """Copy sequences out of a paged cache, end to end.

        block = block_tables[n, seq_offset[n] // block size + t // block size]
        key[start of sequence n + t] = key_cache[block, t % block size]    and so for value

    Args:
        key_cache, value_cache: (blocks, block size, heads, size), floating or integer up to 32
            bits. One stored as FRACTAL_NZ is (blocks, heads * size / lanes, block size, lanes).
        block_tables: a row of block numbers for each sequence. Indices are int32 or int64.
        seq_lens: each sequence's number of tokens.
        key, value: (tokens, heads, size), in their caches' dtypes. The first rows are written.
        seq_offset: for each sequence, a position in the block at which to start.
        is_seq_lens_cumsum: `seq_lens` holds running totals, starting with 0.

    Returns:
        Nothing.

    Differences: a block number or a length out of range is an error. The vendor's reference, which
    is tested only on the Ascend 950, gives zeros for such a block and drops tokens that do not fit.

    Evidence: op-plugin's GatherPaKvCacheKernelNpuOpApi.cpp and test_npu_gather_pa_kv_cache.py.
    """
    _check(call, pages.DTYPES, checks.INDICES)
    if checks.has_values(call.key_cache):
        _read(call)


def _fake_load(call: _Read) -> tuple[Tensor, ...]:
    if call.key is not None and call.value is not None:
        return call.key, call.value
    tokens = torch.library.get_ctx().new_dynamic_size()
    return tuple(c.new_empty(tokens, *c.shape[2:]) for c in (call.key_cache, call.value_cache))


_load_operator = functools.partial(operator, on_npu=True, fake=_fake_load, aliases=_ATB_NAMES)


@_load_operator(
    f"atb::npu_paged_cache_load.out({_LOAD}, Tensor(a!) key, Tensor(b!) value) "
    "-> (Tensor(a!), Tensor(b!))",
    ALL_CHIPS,
)
@_load_operator(f"atb::npu_paged_cache_load({_LOAD}) -> (Tensor, Tensor)", ALL_CHIPS)
def paged_cache_load(call: _Read) -> tuple[Tensor, ...]:
    """ATB's copy of sequences out of a paged cache, end to end.

        block = block_table[n, seq_starts[n] // block size + t // block size]
        key[start of sequence n + t] = key_cache[block, t % block size]    and so for value

    Args:
        key_cache, value_cache: (blocks, block size, heads, size) in float16, bfloat16 or int8.
            One stored as FRACTAL_NZ is (blocks, heads * size / lanes, block size, lanes).
        block_table: a row of block numbers for each sequence. Indices are int32.
        context_lens: each sequence's number of tokens.
        seq_starts: for each sequence, a position in the block at which to start.
        cumsum: `context_lens` holds running totals, starting with 0.
        key, value: tensors whose first rows receive the tokens. FRACTAL_NZ caches need them.

    Returns:
        key and value, (tokens, heads, size).

    Differences: a block number or a length out of range is an error. The chip would read other
    memory.

    Evidence: op-plugin's PagedCacheLoadAtb.cpp and test_atb_paged_cache_load.py.
    """
    checks.require(
        call.key is not None or not (pages.is_nz(call.key_cache) or pages.is_nz(call.value_cache)),
        "a FRACTAL_NZ cache does not show its heads, so key and value must be given.",
    )
    _check(call, pages.ATB_DTYPES, [torch.int32])
    return _read(call)
