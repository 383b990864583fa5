"""Writing tokens to a paged KV cache and reading them back. These run on the npu tensors."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks, variants
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.cache import pages

_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32)
_STORED = (*checks.FLOATS, *_INTEGERS)
_COMPRESSION = "head-wise compression (4-dimensional key, compress_lens)"


def store(name: str, tokens: Tensor, cache: Tensor, slots: tuple[str, Tensor], nz: bool) -> None:
    """Write (tokens, heads, size) to the cache that goes with the argument `name`."""
    checks.require_rank(name, tokens, 3)
    checks.require_shape(*slots, tokens.shape[:1])
    if nz:
        lanes = 32 if cache.itemsize == 1 else 16
        width = pages.token_width(tokens[None])
        allowed = [(None, width // n, None, n) for n in (lanes, 32 // cache.itemsize)]
        checks.require_shape(f"{name}_cache, in NZ order,", cache, *allowed)
    else:
        checks.require_shape(f"{name}_cache", cache, (None, None, *tokens.shape[1:]))
    pages.write(f"{name}_cache", pages.tokens_first(cache) if nz else cache, slots, tokens)


_SCATTER_OPTIONS = (
    "Tensor slot_mapping, *, Tensor? compress_lens=None, Tensor? compress_seq_offsets=None, "
    "Tensor? seq_lens=None, str? cache_mode='PA_NZ')"
)


@operator(
    "npu_scatter_pa_kv_cache(Tensor key, Tensor value, Tensor(a!) key_cache, "
    f"Tensor(b!) value_cache, {_SCATTER_OPTIONS} -> ()",
    on_npu=True,
    missing=_COMPRESSION,
)
def scatter(*, slot_mapping: Tensor, cache_mode: str | None, **given: Any) -> None:
    pages.require_one_device(**given, slot_mapping=slot_mapping)
    compression = [
        given.pop(name) for name in ("compress_lens", "compress_seq_offsets", "seq_lens")
    ]
    if given["key"].dim() == 4 or any(tensor is not None for tensor in compression):
        checks.absent(_COMPRESSION)
    checks.require_choice("cache_mode", cache_mode, ("PA_NZ", "Norm", None))
    checks.limit_same_dtype(_STORED, **given)
    checks.limit_dtype(checks.INDICES, slot_mapping=slot_mapping)
    slots = "slot_mapping", slot_mapping
    for name in ("key", "value"):
        store(name, given[name], given[f"{name}_cache"], slots, nz=cache_mode == "PA_NZ")


operator(
    "npu_scatter_pa_kv_cache_functional(Tensor key, Tensor value, Tensor key_cache, "
    f"Tensor value_cache, {_SCATTER_OPTIONS} -> (Tensor, Tensor)",
    on_npu=True,
    missing=_COMPRESSION,
)(variants.on_copies(scatter, "key_cache", "value_cache"))


def fill_with_tokens(name: str, target: Tensor, tokens: Tensor) -> None:
    """Write (tokens, values) to the first rows of `target`."""
    checks.require(
        target.dim() > 1
        and len(target) >= len(tokens)
        and pages.token_width(target[None]) == tokens.shape[1],
        f"{name} has shape {tuple(target.shape)}, but it must have room for {len(tokens)} tokens "
        f"of {tokens.shape[1]} values.",
    )
    checks.limit_dtype([tokens.dtype], **{name: target})
    target[: len(tokens)] = tokens.unflatten(1, target.shape[1:])


_GATHER = (
    "(Tensor key_cache, Tensor value_cache, Tensor block_tables, Tensor seq_lens, {} key, "
    "{} value, *, Tensor? seq_offset=None, bool is_seq_lens_cumsum=False)"
)


@operator(f"npu_gather_pa_kv_cache{_GATHER.format('Tensor(a!)', 'Tensor(b!)')} -> ()", on_npu=True)
def gather(*, is_seq_lens_cumsum: bool, **given: Any) -> None:
    pages.require_one_device(**given)
    caches = {name: given[name] for name in ("key_cache", "value_cache")}
    indices = {name: given[name] for name in ("block_tables", "seq_lens", "seq_offset")}
    checks.limit_dtype(_STORED, **caches)
    checks.limit_dtype(checks.INDICES, **indices)
    if checks.has_values(given["key"]):
        table, lengths, starts = indices.items()
        found = pages.gather(caches, table, lengths, starts, is_seq_lens_cumsum)
        for name, tokens in zip(("key", "value"), found, strict=True):
            fill_with_tokens(name, given[name], tokens)


operator(
    f"npu_gather_pa_kv_cache_functional{_GATHER.format('Tensor', 'Tensor')} -> (Tensor, Tensor)",
    on_npu=True,
)(variants.on_copies(gather, "key", "value"))
