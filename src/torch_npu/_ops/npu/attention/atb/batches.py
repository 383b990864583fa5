"""What ATB's attention operators share: packed queries, paged keys and kinds of mask."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence

import torch
from torch import Tensor

from torch_npu._ops.define import Record, checks, forms, wide_dtype
from torch_npu._ops.npu import spans
from torch_npu._ops.npu.attention import core, layouts, ragged, sparse_modes
from torch_npu._ops.npu.cache import pages

# From a sequence's place. The span's batch is its number, and the columns start at 0.
Masking = Callable[[layouts.Span], core.Pattern]
Keys = Iterable[Sequence[Tensor]]  # each sequence's keys and values, by head
Lengths = Tensor | Sequence[int]

NORM, ALIBI, NORM_COMPRESS, ALIBI_COMPRESS, ALIBI_COMPRESS_SQRT = range(1, 6)
ALIBI_BY_HEAD = "a compressed ALiBi mask of shape (heads, length, 128)"
CACHED = "Tensor query, Tensor key_cache, Tensor value_cache"
HEADS = "int num_kv_heads, int num_heads, float scale_value"
TABLE = "Tensor block_table, Tensor context_lens"


class Queries(Record):
    query: Tensor
    num_heads: int
    num_kv_heads: int
    scale_value: float
    mask: Tensor | None = None
    slopes: Tensor | None = None
    mask_type: int | str | None = None

    def by_head(self) -> tuple[Tensor, int]:
        """The query, and the number of key heads."""
        counts = self.num_heads, self.num_kv_heads
        kv_heads = layouts.count_kv_heads(*counts, "num_heads", "num_kv_heads")
        return by_head("query", self.query, self.num_heads), kv_heads


def by_head(name: str, tensor: Tensor, heads: int) -> Tensor:
    """From (tokens, heads, size) or (tokens, heads * size)."""
    return layouts.by_head(name, tensor, "TH" if tensor.dim() == 2 else "TND", heads)


def unmasked(span: layouts.Span) -> core.Pattern:
    return core.Pattern()


def causal(span: layouts.Span) -> core.Pattern:
    return sparse_modes.pattern(sparse_modes.Mode.BOTTOM_RIGHT_CAUSAL, span)


def attend(
    q: Tensor, counts: layouts.Lengths, keys: Keys, width: int, scale: float, masking: Masking
) -> core.Result:
    """The unrounded result, by head. Without counts, each sequence has one query."""

    def sequences() -> ragged.Keyed:
        (name, given), tokens = counts, q.shape[2]
        runs = spans.packed(name, [1] * tokens if given is None else given, tokens, totals=False)
        for number, (rows, (k, v)) in enumerate(zip(runs, keys, strict=True)):
            span = layouts.Span(slice(0, 1), rows, slice(0, k.shape[2]))
            pattern = masking(span._replace(batches=slice(number, number + 1)))
            yield span, k, v, pattern._replace(scale=scale)

    return ragged.each(q, sequences(), width, wide_dtype(q))


def lengths_of(name: str, lengths: Lengths, batch: int | None = None) -> list[int]:
    """Lengths come as a list or as an int32 tensor, usually on the CPU. Fake ones read as 0."""
    if isinstance(lengths, Tensor):
        checks.require_rank(name, lengths, 1)
        checks.limit_dtype([torch.int32], **{name: lengths})
        lengths = lengths.tolist() if checks.has_values(lengths) else [0] * lengths.shape[0]
    checks.require(
        batch in (None, len(lengths)),
        f"{name} has {len(lengths)} entries, but there are {batch} sequences.",
    )
    return list(lengths)


def packed(name: str, lengths: Sequence[int], k: Tensor, v: Tensor) -> Keys:
    for run in spans.packed(name, lengths, k.shape[2], totals=False):
        yield k[:, :, run], v[:, :, run]


def paged(
    caches: Sequence[Tensor], heads: int, table: tuple[str, Tensor], lengths: Sequence[int]
) -> Keys:
    """Each sequence's part of each of the caches' pages."""
    pages.check_table(*table, len(lengths))
    checks.require(
        all(cache.shape[:2] == caches[0].shape[:2] for cache in caches),
        "the caches must have the same number and size of blocks.",
    )
    return (
        [layouts.from_pages(cache, table[1][i], length, heads, table[0]) for cache in caches]
        for i, length in enumerate(lengths)
    )


def fill(out: Tensor, result: Tensor, dtype: torch.dtype) -> Tensor:
    forms.fill("out", out, layouts.from_heads(result, "TH" if out.dim() == 2 else "TND").to(dtype))
    return out


def added(mask: Tensor, rows_are_packed: bool = False) -> Masking:
    """`mask` is (batch or 1, heads or 1, queries, keys), or lacks the first of those."""
    table = mask[(None,) * (4 - mask.dim())]

    def masking(span: layouts.Span) -> core.Pattern:
        window = span if rows_are_packed else span._replace(rows=slice(0, span.size[0]))
        term = window.part_of("mask", table)
        return core.Pattern(hidden=term) if mask.dtype == torch.bool else core.Pattern(bias=term)

    return masking


def by_query(mask: Tensor | None) -> Masking:
    """The mask has a row for each of the packed queries."""
    checks.require_rank("mask", mask, 2)
    return unmasked if mask is None else added(mask, rows_are_packed=True)


def compressed(call: Queries, kind: object) -> Masking:
    """The chip tiles a small mask over all the scores. Here the pattern is computed."""
    mask, slopes = call.mask, call.slopes
    if mask is None:
        checks.refuse(f"mask_type {kind} needs mask.")
    if kind == NORM_COMPRESS:
        checks.require(slopes is None, "slopes is only for the compressed ALiBi masks.")
        sparse_modes.check_compressed("mask", mask)
        return causal
    if mask.dim() == 3:
        checks.absent(ALIBI_BY_HEAD)
    checks.require_rank("mask", mask, 2)
    if slopes is None:
        checks.refuse(f"mask_type {kind} needs slopes.")
    checks.require_shape("slopes", slopes, (call.num_heads,))

    def alibi(shift: int, block: core.Block) -> Tensor:
        i, j = block.positions(slopes.device)
        behind = (i + shift - j).clamp(min=0).to(wide_dtype(slopes))
        behind = behind.sqrt() if kind == ALIBI_COMPRESS_SQRT else behind
        return slopes[block.heads, None, None] * behind

    return lambda span: causal(span)._replace(bias=functools.partial(alibi, causal(span).after))


class Paged(Queries):
    key_cache: Tensor
    block_table: Tensor
    context_lens: Lengths
    value_cache: Tensor | None = None
    seq_len: Lengths | None = None  # None means one query a sequence

    def attend(
        self,
        masking: Masking = unmasked,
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

        counts = None if self.seq_len is None else lengths_of("seq_len", self.seq_len)
        batch = q.shape[2] if counts is None else len(counts)
        lengths = lengths_of("context_lens", self.context_lens, batch)
        keys = paged(views, heads, ("block_table", self.block_table), lengths)
        if channel_scales:
            key_scale, value_scale = (scale.view(heads, 1, -1) for scale in channel_scales)
            keys = ((k * key_scale, v * value_scale) for k, v in keys)
        if query_scales is not None:
            q = q * query_scales[:, None, None]
        found = attend(q, ("seq_len", counts), keys, value_size, self.scale_value, masking)
        return found.out


class PagedInto(Paged):
    out: Tensor

    def fill(self, masking: Masking = unmasked) -> Tensor:
        return fill(self.out, self.attend(masking), self.query.dtype)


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
