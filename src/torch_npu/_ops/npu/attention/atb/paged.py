"""The arguments of ATB's attention to a paged cache, and the computation that they all share."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.npu.attention.atb import batches
from torch_npu._ops.npu.cache import pages

CACHED = "Tensor query, Tensor key_cache, Tensor value_cache"
HEADS = "int num_kv_heads, int num_heads, float scale_value"
TABLE = "Tensor block_table, Tensor context_lens"


@dataclass(frozen=True, kw_only=True)
class Paged(batches.Queries):
    key_cache: Tensor
    block_table: Tensor
    context_lens: batches.Lengths
    value_cache: Tensor | None = None
    seq_len: batches.Lengths | None = None  # None means one query a sequence

    def attend(
        self,
        masking: batches.Masking = batches.unmasked,
        dtypes: Collection[torch.dtype] = checks.HALVES,
        query_scales: Tensor | None = None,
        channel_scales: Sequence[Tensor] = (),
    ) -> Tensor:
        """The unrounded result, by head."""
        if self.value_cache is None:
            checks.refuse("value_cache is required.")
        q, heads = self.by_head()
        caches = {"key_cache": self.key_cache, "value_cache": self.value_cache}
        views = [_pages(name, cache, heads) for name, cache in caches.items()]
        key_size, value_size = (pages.token_width(view) // heads for view in views)
        problem = f"key_cache has heads of size {key_size}, but query has {q.shape[3]}."
        checks.require(q.shape[3] == key_size, problem)
        checks.limit_same_dtype(dtypes, query=q, mask=self.mask)
        checks.limit_dtype([torch.int8 if channel_scales else q.dtype], **caches)

        counts = None if self.seq_len is None else batches.lengths_of("seq_len", self.seq_len)
        batch = q.shape[2] if counts is None else len(counts)
        lengths = batches.lengths_of("context_lens", self.context_lens, batch)
        keys = batches.paged(views, heads, ("block_table", self.block_table), lengths)
        if channel_scales:
            key_scale, value_scale = (scale.view(heads, 1, -1) for scale in channel_scales)
            keys = ((k * key_scale, v * value_scale) for k, v in keys)
        if query_scales is not None:
            q = q * query_scales[:, None, None]
        found = batches.attend(q, ("seq_len", counts), keys, value_size, self.scale_value, masking)
        return found.out


@dataclass(frozen=True, kw_only=True)
class PagedInto(Paged):
    out: Tensor

    def fill(self, masking: batches.Masking = batches.unmasked) -> Tensor:
        return batches.fill(self.out, self.attend(masking), self.query.dtype)


def _pages(name: str, cache: Tensor, heads: int) -> Tensor:
    """A cache is (blocks, block size, heads, size), the same with heads merged, or in NZ order."""
    checks.require_rank(name, cache, 3, 4)
    lanes = 32 // cache.itemsize
    if cache.dim() == 4 and cache.shape[2] != heads and cache.shape[3] == lanes:
        cache = pages.tokens_first(cache)
    elif cache.dim() == 4:
        checks.require_shape(name, cache, (None, None, heads, None))
    checks.require(
        pages.token_width(cache) % heads == 0, f"{name} cannot be split into {heads} heads."
    )
    return cache
