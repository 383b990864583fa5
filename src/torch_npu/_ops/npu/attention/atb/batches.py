"""What ATB's attention operators share: packed queries, paged keys and kinds of mask."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_npu._ops.define import checks, forms
from torch_npu._ops.define.precision import wide_dtype
from torch_npu._ops.npu import spans
from torch_npu._ops.npu.attention import core, layouts, ragged, sparse_modes
from torch_npu._ops.npu.attention.layouts import Span
from torch_npu._ops.npu.attention.sparse_modes import Mode
from torch_npu._ops.npu.cache import pages

# From a sequence's place. The span's batch is its number, and the columns start at 0.
Masking = Callable[[Span], core.Pattern]
Keys = Iterable[Sequence[Tensor]]  # each sequence's keys and values, by head
Lengths = Tensor | Sequence[int]

NORM, ALIBI, NORM_COMPRESS, ALIBI_COMPRESS, ALIBI_COMPRESS_SQRT = range(1, 6)
ALIBI_BY_HEAD = "a compressed ALiBi mask of shape (heads, length, 128)"


@dataclass(frozen=True, kw_only=True)
class Queries:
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


def unmasked(span: Span) -> core.Pattern:
    return core.Pattern()


def causal(span: Span) -> core.Pattern:
    return sparse_modes.pattern(Mode.BOTTOM_RIGHT_CAUSAL, span)


def attend(
    q: Tensor, counts: layouts.Lengths, keys: Keys, width: int, scale: float, masking: Masking
) -> core.Result:
    """The unrounded result, by head. Without counts, each sequence has one query."""

    def sequences() -> ragged.Keyed:
        (name, given), tokens = counts, q.shape[2]
        runs = spans.packed(name, [1] * tokens if given is None else given, tokens, totals=False)
        for number, (rows, (k, v)) in enumerate(zip(runs, keys, strict=True)):
            span = Span(slice(0, 1), rows, slice(0, k.shape[2]))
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

    def masking(span: Span) -> core.Pattern:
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
