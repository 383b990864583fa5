"""ATB's writes to and reads from a paged KV cache. A cache's storage format tells its layout."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.atb import top_level_operator
from torch_npu._ops.npu.cache import kv_cache, pages

_STORED = (*checks.HALVES, torch.int8)
_LOAD = (
    "Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor context_lens, *, "
    "Tensor? seq_starts=None, bool cumsum=False"
)


@top_level_operator(
    "_npu_reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache, "
    "Tensor(b!) value_cache, Tensor slot_indices) -> ()",
    on_npu=True,
)
@top_level_operator(
    "_npu_reshape_and_cache_siso(Tensor key, Tensor(a!) key_cache, Tensor slot_indices) -> ()",
    on_npu=True,
)
def reshape_and_cache(**given: Tensor) -> None:
    pages.require_one_device(**given)
    slots = given["slot_indices"]
    checks.limit_dtype([torch.int32], slot_indices=slots)
    for name in filter(given.__contains__, ("key", "value")):
        tokens, cache = given[name], given[f"{name}_cache"]
        checks.limit_same_dtype(_STORED, **{name: tokens, f"{name}_cache": cache})
        if checks.has_values(cache):  # a fake tensor has no format
            kv_cache.store(name, tokens, cache, ("slot_indices", slots), pages.is_nz(cache))


def _load(*, cumsum: bool, **given: Any) -> list[Tensor]:
    pages.require_one_device(**given)
    caches = {name: given[name] for name in ("key_cache", "value_cache")}
    indices = {name: given[name] for name in ("block_table", "context_lens", "seq_starts")}
    checks.limit_dtype(_STORED, **caches)
    checks.limit_dtype([torch.int32], **indices)
    table, lengths, starts = indices.items()
    found = pages.gather(caches, table, lengths, starts, cumsum)
    for name, tokens in zip(caches, found, strict=True):
        checks.limit_multiple(f"a token's bytes in {name}", tokens.shape[1] * tokens.itemsize, 32)
    return found


def _fake_load(key_cache: Tensor, value_cache: Tensor, **others: Any) -> tuple[Tensor, ...]:
    tokens = torch.library.get_ctx().new_dynamic_size()
    return tuple(cache.new_empty(tokens, *cache.shape[2:]) for cache in (key_cache, value_cache))


@operator(f"atb::npu_paged_cache_load({_LOAD}) -> (Tensor, Tensor)", on_npu=True, fake=_fake_load)
def paged_cache_load(**given: Any) -> tuple[Tensor, ...]:
    caches = given["key_cache"], given["value_cache"]
    checks.require(
        not any(map(pages.is_nz, caches)),
        "a FRACTAL_NZ cache does not show its heads, so key and value must be given.",
    )
    pairs = zip(_load(**given), caches, strict=True)
    return tuple(tokens.unflatten(1, cache.shape[2:]) for tokens, cache in pairs)


@operator(
    f"atb::npu_paged_cache_load.out({_LOAD}, Tensor(a!) key, Tensor(b!) value) "
    "-> (Tensor(a!), Tensor(b!))",
    on_npu=True,
    fake=lambda *, key, value, **others: (key, value),
)
def paged_cache_load_into(**given: Any) -> tuple[Tensor, Tensor]:
    for name, tokens in zip(("key", "value"), _load(**given), strict=True):
        kv_cache.fill_with_tokens(name, given[name], tokens)
    return given["key"], given["value"]
