"""Views of the vendor's attention layouts as (batch, head, position, width).

In a layout's name, B is the batch, N the head, S the position and D the width. H is N and D merged,
and T is the positions of all sequences, one after another.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from torch_npu._ops.define import checks

COPIES = 8  # the chip repeats each softmax statistic to fill 32 bytes


class Span(NamedTuple):
    """Sequences that are treated alike: where they lie among the batches, queries and keys."""

    batches: slice
    rows: slice
    columns: slice

    @property
    def size(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    def queries(self, x: Tensor) -> Tensor:
        return x[self.batches, :, self.rows]

    def keys(self, x: Tensor) -> Tensor:
        return x[self.batches, :, self.columns]


def by_head(name: str, x: Tensor, layout: str, heads: int = 0) -> Tensor:
    """`heads` is needed for the layouts with an H."""
    checks.require(
        x.dim() == len(layout),
        f"{name} has shape {tuple(x.shape)}, but layout {layout} has {len(layout)} dimensions.",
    )
    if "H" in layout:
        checks.require(
            heads > 0 and x.shape[2] % heads == 0,
            f"{name} has shape {tuple(x.shape)}, but its last size must divide into {heads} heads.",
        )
        x, layout = x.unflatten(2, (heads, x.shape[2] // heads)), layout.replace("H", "ND")
    if "T" in layout:
        x, layout = x[None], "B" + layout.replace("T", "S")
    return x.permute([layout.index(axis) for axis in "BNSD"])


def all_by_head(layout: str, **tensors: Tensor) -> list[Tensor]:
    return [by_head(name, tensor, layout) for name, tensor in tensors.items()]


def from_heads(x: Tensor, layout: str) -> Tensor:
    """The inverse of `by_head`."""
    axes = layout.replace("H", "ND").replace("T", "BS")
    return x.permute(["BNSD".index(axis) for axis in axes]).reshape(shape_in(layout, x.shape))


def shape_in(layout: str, sizes: Sequence[int]) -> list[int]:
    """The shape that `from_heads` gives."""
    b, n, s, d = sizes
    return [{"B": b, "N": n, "S": s, "T": s, "D": d, "H": n * d}[axis] for axis in layout]


def check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    """The three, viewed by head, fit together."""
    sizes = f"As (B, N, S, D), they are {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}."
    checks.require(
        q.shape[0] == k.shape[0] and q.shape[3] == k.shape[3] and k.shape[:3] == v.shape[:3],
        f"query and key must agree in B and D, and key and value in B, N and S. {sizes}",
    )
    checks.require(
        k.shape[1] > 0 and q.shape[1] % k.shape[1] == 0,
        f"query's heads must be a multiple of those of key and value. {sizes}",
    )


def sequences(name: str, ends: Sequence[int] | None, tokens: int) -> list[slice]:
    """From running totals of lengths. Zeros at the end stand for sequences that are left out."""
    checks.require(ends, f"{name} is required in layout TND.")
    assert ends is not None
    totals = list(itertools.accumulate(ends, max))
    used = len(list(itertools.dropwhile(lambda end: end == 0, reversed(ends))))
    checks.require(
        list(ends[:used]) == totals[:used] and ends[0] >= 0 and totals[-1] <= tokens,
        f"{name} is {list(ends)}, but it must hold running totals of lengths, up to {tokens}.",
    )
    return [slice(start, end) for start, end in itertools.pairwise([0, *totals])]


def packed_spans(q: Tensor, k: Tensor, **ends: Sequence[int] | None) -> list[Span]:
    """A span for each sequence in layout TND. `ends` are the queries' and the keys', by name."""
    (q_name, q_ends), (k_name, k_ends) = ends.items()
    rows, columns = sequences(q_name, q_ends, q.shape[2]), sequences(k_name, k_ends, k.shape[2])
    checks.require(len(rows) == len(columns), f"{q_name} and {k_name} must be equally long.")
    return [Span(slice(0, 1), *pair) for pair in zip(rows, columns, strict=True)]


def padded_spans(q: Tensor, k: Tensor, **lengths: Sequence[int] | None) -> list[Span]:
    """A span for each batch. `lengths` are the queries' and the keys', and None means full."""
    used = []
    for (name, given), x in zip(lengths.items(), (q, k), strict=True):
        checks.require(
            not given or (len(given) == len(x) and all(0 <= n <= x.shape[2] for n in given)),
            f"{name} is {given}, but it must hold {len(x)} lengths from 0 to {x.shape[2]}.",
        )
        used.append([slice(0, length) for length in given or [x.shape[2]] * len(x)])
    return [Span(slice(b, b + 1), *pair) for b, pair in enumerate(zip(*used, strict=True))]


def statistics_of(span: Span, statistics: Tensor, heads_first: bool = True) -> Tensor:
    """A span's view of softmax statistics, which are (B, N, S, 8) or a contiguous (T, N, 8).

    Despite the second shape, the chip by default stores each sequence's part as (N, S, 8).
    """
    if statistics.dim() == 4:
        return span.queries(statistics)
    part = statistics[None, span.rows]
    _, rows, heads, copies = part.shape
    return part.view(1, heads, rows, copies) if heads_first else part.transpose(1, 2)
