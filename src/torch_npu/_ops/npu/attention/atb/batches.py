"""What ATB's attention operators share: packed queries, paged keys and kinds of mask."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from torch_npu._ops.define import checks, variants
from torch_npu._ops.define.precision import wide
from torch_npu._ops.npu.attention import sequence as core
from torch_npu._ops.npu.cache import pages

# From a sequence's number and its counts of queries and keys.
Masking = Callable[[int, int, int], core.Visibility]
Keys = Iterable[tuple[Tensor, Tensor]]  # each sequence's keys and values

NORM, ALIBI, NORM_COMPRESS, ALIBI_COMPRESS, ALIBI_COMPRESS_SQRT = range(1, 6)
ALIBI_BY_HEAD = "a compressed ALiBi mask of shape (heads, length, 128)"


def unmasked(number: int, queries: int, keys: int) -> core.Visibility:
    return core.EVERYTHING


def causal(number: int, queries: int, keys: int) -> core.Visibility:
    return core.causal(queries, keys)


def attend(
    query: Tensor,
    lengths: tuple[str, Sequence[int] | None],
    keys: Keys,
    value_size: int,
    scale: float,
    masking: Masking = unmasked,
) -> tuple[Tensor, Tensor]:
    """The unrounded result and log-sum-exp. Without lengths, each sequence has one query."""
    tokens, heads, _ = query.shape
    query = wide(query)
    result = query.new_zeros(tokens, heads, value_size)
    lse = query.new_full((tokens, heads), -torch.inf)
    if not checks.has_values(query):
        return result, lse
    name, counts = lengths
    spans = core.spans(name, [1] * tokens if counts is None else counts, tokens)
    for number, (span, (key, value)) in enumerate(zip(spans, keys, strict=True)):
        visibility = masking(number, core.size(span), len(key))
        result[span], lse[span] = core.attend(query[span], key, value, scale, visibility)
    return result, lse


def lengths_of(name: str, lengths: Tensor | Sequence[int], batch: int | None = None) -> list[int]:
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


def by_head(name: str, tensor: Tensor, heads: int) -> Tensor:
    """(tokens, heads, size), which may come as (tokens, heads * size)."""
    if tensor.dim() == 2 and tensor.shape[1] % heads == 0:
        return tensor.unflatten(1, (heads, tensor.shape[1] // heads))
    checks.require_shape(name, tensor, (None, heads, None))
    return tensor


def cache_pages(name: str, cache: Tensor, heads: int) -> Tensor:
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


def paged(
    caches: Sequence[Tensor], heads: int, table: tuple[str, Tensor], lengths: Sequence[int]
) -> Iterator[list[Tensor]]:
    """Each sequence's (tokens, heads, size) from each of the caches' pages."""
    pages.check_table(*table, len(lengths))
    checks.require(
        all(cache.shape[:2] == caches[0].shape[:2] for cache in caches),
        "the caches must have the same number and size of blocks.",
    )
    return (
        [pages.read(c, table[1][i], length, table[0]).unflatten(1, (heads, -1)) for c in caches]
        for i, length in enumerate(lengths)
    )


def head_size(cache: Tensor, heads: int) -> int:
    return pages.token_width(cache) // heads


def require_query_size(query: Tensor, name: str, size: int) -> None:
    checks.require(
        query.shape[-1] == size,
        f"{name} has heads of size {size}, but query has {query.shape[-1]}.",
    )


def fill(name: str, out: Tensor, result: Tensor, dtype: torch.dtype) -> Tensor:
    variants.fill(name, out, (result.flatten(1) if out.dim() == 2 else result).to(dtype))
    return out


def bias(part: Tensor, queries: int, keys: int) -> core.Visibility:
    """`part` is a sequence's piece of a mask, and broadcasts over heads."""
    checks.require(
        part.shape[-2] >= queries and part.shape[-1] >= keys,
        f"mask covers {part.shape[-2]} queries and {part.shape[-1]} keys of a sequence that has "
        f"{queries} and {keys}.",
    )
    return core.Visibility(terms=[core.term(part)])


def compressed(kind: int, mask: Tensor | None, slopes: Tensor | None, heads: int) -> Masking:
    """The chip tiles a small mask over all the scores. Here the pattern is computed."""
    checks.require(mask is not None, f"mask_type {kind} needs mask.")
    assert mask is not None
    if kind == NORM_COMPRESS:
        checks.require(slopes is None, "slopes is only for the compressed ALiBi masks.")
        core.check_triangle("mask", mask)
        return causal
    if mask.dim() == 3:
        checks.absent(ALIBI_BY_HEAD)
    checks.require_shape("mask", mask, (256, 256))
    checks.require(slopes is not None, f"mask_type {kind} needs slopes.")
    assert slopes is not None
    checks.require_shape("slopes", slopes, (heads,))
    checks.limit_dtype([torch.float32], slopes=slopes)

    def masking(number: int, queries: int, keys: int) -> core.Visibility:
        def alibi(rows: slice, columns: slice) -> Tensor:
            behind = (keys - queries - core.distances(rows, columns, slopes.device)).clamp(min=0)
            return slopes[:, None, None] * (behind if kind == ALIBI_COMPRESS else behind.sqrt())

        return core.causal(queries, keys, alibi)

    return masking
