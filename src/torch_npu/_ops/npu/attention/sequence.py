"""The attention of one sequence, which every inference attention operator comes down to."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.precision import wide

UNBOUNDED = 1 << 40
_SCORES_AT_ONCE = 1 << 22

# Given slices of queries and keys, returns what broadcasts to their scores, (heads, queries, keys):
# numbers to add, or bools that are True where a key is hidden.
Term = Callable[[slice, slice], Tensor]


class Visibility(NamedTuple):
    """Query i sees key j if `lowest <= j - i <= highest`, subject to the terms."""

    lowest: int = -UNBOUNDED
    highest: int = UNBOUNDED
    terms: Sequence[Term] = ()


EVERYTHING = Visibility()


def causal(queries: int, keys: int, *terms: Term) -> Visibility:
    """The queries are the last tokens of the sequence."""
    return Visibility(highest=keys - queries, terms=terms)


def term(table: Tensor) -> Term:
    return lambda queries, keys: table[..., queries, keys]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    visibility: Visibility = EVERYTHING,
    sink: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the unrounded result and the log-sum-exp of the scores, (tokens, heads).

    Tensors are (tokens, heads, size), and query heads share key heads in groups. `sink` is a
    further score for each head, with no value. A query that sees nothing gets 0 and -inf. Memory
    is linear in the length.
    """
    (tokens, heads, _), (length, groups, _) = query.shape, key.shape
    query, key, value = (wide(tensor).transpose(0, 1) for tensor in (query, key, value))
    result = query.new_zeros(heads, tokens, value.shape[-1])
    lse = query.new_full((heads, tokens), -math.inf)
    step = max(1, _SCORES_AT_ONCE // max(1, heads * length))
    for first in range(0, tokens, step):
        rows = slice(first, min(first + step, tokens))
        columns = slice(
            max(0, rows.start + visibility.lowest), min(length, rows.stop + visibility.highest)
        )
        if columns.start >= columns.stop:
            continue
        grouped = query[:, rows].unflatten(0, (groups, -1)).flatten(1, 2)
        scores = (grouped @ key[:, columns].mT).view(heads, rows.stop - first, -1).mul_(scale)
        _restrict(scores, rows, columns, visibility)
        peak, total = exponentiate_(scores)
        mixed = scores.view(groups, -1, scores.shape[-1]) @ value[:, columns]
        result[:, rows] = mixed.view(heads, -1, value.shape[-1]) / total.clamp(min=1)
        lse[:, rows] = (peak + total.log()).squeeze(-1)
    result, lse = result.transpose(0, 1), lse.T
    if sink is None:
        return result, lse
    return merge([result, torch.zeros_like(result)], [lse, sink.to(lse.dtype).expand_as(lse)])


def exponentiate_(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Turn scores into exp(score - peak). Return each row's peak and sum, which is 0 or >= 1."""
    peak = scores.amax(-1, keepdim=True)
    peak.masked_fill_(peak == -math.inf, 0)
    return peak, scores.sub_(peak).exp_().sum(-1, keepdim=True)


def merge(results: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Combine the attention of the same queries to separate sets of keys."""
    weights = torch.stack([wide(lse) for lse in lses], -1)
    peak, total = exponentiate_(weights)
    shares = (weights / total.clamp(min=1)).unsqueeze(-1).unbind(-2)
    # A part that saw no key may hold anything, NaN included.
    parts = [(s * wide(r)).masked_fill_(s == 0, 0) for s, r in zip(shares, results, strict=True)]
    return sum(parts[1:], parts[0]), (peak + total.log()).squeeze(-1)


def _restrict(scores: Tensor, rows: slice, columns: slice, visibility: Visibility) -> None:
    for part in (make(rows, columns) for make in visibility.terms):
        if part.dtype == torch.bool:
            scores.masked_fill_(part, -math.inf)
        else:
            scores.add_(part)
    lowest, highest = visibility.lowest, visibility.highest
    if columns.start - rows.stop + 1 < lowest or columns.stop - 1 - rows.start > highest:
        ahead = distances(rows, columns, scores.device)
        scores.masked_fill_((ahead < lowest) | (ahead > highest), -math.inf)


def distances(rows: slice, columns: slice, device: torch.device) -> Tensor:
    """Each key's position minus each query's."""
    queries, keys = (torch.arange(s.start, s.stop, device=device) for s in (rows, columns))
    return keys - queries[:, None]


def check_heads(heads: tuple[str, int], kv_heads: tuple[str, int]) -> int:
    """Take (name, count) pairs. Return the number of key heads, for which 0 means all."""
    (name, count), (kv_name, kv_count) = heads, kv_heads
    checks.require(count > 0, f"{name} is {count}, but it must be positive.")
    checks.require(
        kv_count >= 0 and count % (kv_count or count) == 0,
        f"{kv_name} is {kv_count}, but it must divide {name}, which is {count}.",
    )
    return kv_count or count


def check_triangle(name: str, mask: Tensor) -> None:
    """A compressed mask stands for a causal one, and the chip gives nonsense with any other."""
    if checks.has_values(mask) and mask.numel() > 1:
        own, later = mask[(0,) * (mask.dim() - 1)][:2].tolist()
        rule = f"{name} must be zero on and below its diagonal, and nonzero above it"
        checks.relies_on(later and not own, rule)


def spans(name: str, lengths: Sequence[int], tokens: int) -> list[slice]:
    """Where sequences of these lengths lie when they are packed into `tokens` rows."""
    checks.require(
        min(lengths, default=0) >= 0 and sum(lengths) <= tokens,
        f"{name} gives the lengths {list(lengths)}, but they must not be negative, and there are "
        f"only {tokens} tokens.",
    )
    return [slice(*pair) for pair in itertools.pairwise([0, *itertools.accumulate(lengths)])]


def spans_from_ends(name: str, ends: Sequence[int], tokens: int) -> list[slice]:
    pairs = list(itertools.pairwise([0, *ends]))
    checks.require(
        all(start <= stop <= tokens for start, stop in pairs),
        f"{name} is {list(ends)}, but it must hold running totals, from 0 to at most {tokens}.",
    )
    return [slice(*pair) for pair in pairs]


def size(span: slice) -> int:
    return span.stop - span.start
