"""Views of the vendor's attention layouts as (batch, head, position, width).

In a layout's name, B is the batch, N the head, S the position and D the width. H is N and D merged,
and T is the positions of all sequences, one after another.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.npu import spans
from torch_npu._ops.npu.attention import core
from torch_npu._ops.npu.cache import pages

COPIES = 8  # the chip repeats each softmax statistic to fill 32 bytes
Lengths = tuple[str, Sequence[int] | None]  # an argument's name and value


class Span(NamedTuple):
    """Sequences that are treated alike: where they lie among the batches, queries and keys."""

    batches: slice
    rows: slice
    columns: slice

    @property
    def size(self) -> tuple[int, int]:
        return spans.size(self.rows), spans.size(self.columns)

    def queries(self, x: Tensor) -> Tensor:
        return x[self.batches, :, self.rows]

    def keys(self, x: Tensor) -> Tensor:
        return x[self.batches, :, self.columns]

    def part_of(self, name: str, table: Tensor) -> core.Term:
        """From a mask or a bias of shape (batch or 1, heads or 1, queries, keys)."""
        checks.require(
            table.shape[2] >= self.rows.stop and table.shape[3] >= self.columns.stop,
            f"{name} covers {table.shape[2]} queries and {table.shape[3]} keys, but it must cover "
            f"{self.rows.stop} and {self.columns.stop}.",
        )
        batches = self.batches if len(table) > 1 else slice(None)
        return core.Table(table[batches, :, self.rows, self.columns])


def by_head(name: str, x: Tensor, layout: str, heads: int = 0) -> Tensor:
    """`heads` is needed for the layouts with an H. Those with no B get a batch of one."""
    its, rank = f"{name} has shape {tuple(x.shape)}", len(layout)
    checks.require(x.dim() == rank, f"{its}, but layout {layout} has {rank} dimensions.")
    if "H" in layout and heads > 0 and x.shape[-1] % heads == 0:
        x = x.unflatten(-1, (heads, x.shape[-1] // heads))
    elif "H" in layout or heads not in (0, x.shape[layout.index("N")]):
        checks.refuse(f"{its}, which is not {layout} with {heads} heads.")
    return (x if "B" in layout else x[None]).permute([_axes(layout).index(a) for a in "BNSD"])


def all_by_head(layout: str, **tensors: Tensor) -> list[Tensor]:
    return [by_head(name, tensor, layout) for name, tensor in tensors.items()]


def from_heads(x: Tensor, layout: str) -> Tensor:
    """The inverse of `by_head`."""
    return x.permute(["BNSD".index(a) for a in _axes(layout)]).reshape(shape_in(layout, x.shape))


def shape_in(layout: str, sizes: Sequence[int]) -> list[int]:
    """The shape that `from_heads` gives."""
    b, n, s, d = sizes
    return [{"B": b, "N": n, "S": s, "T": s, "D": d, "H": n * d}[axis] for axis in layout]


def _axes(layout: str) -> str:
    return ("" if "B" in layout else "B") + layout.replace("H", "ND").replace("T", "S")


def from_pages(
    cache: Tensor, blocks: Tensor, length: int, heads: int, table_name: str = "block_table"
) -> Tensor:
    """One sequence of a paged cache, by head, given its row of the table."""
    tokens = pages.read(cache, blocks, length, table_name)
    return tokens.reshape(1, length, heads, tokens.shape[1] // heads).transpose(1, 2)


def with_rope(main: Tensor, rope: Tensor | None) -> Tensor:
    """The rotary part of a query or a key only adds to its width."""
    return main if rope is None else torch.cat([main, rope], -1)


def check_ropes(query: Tensor, key: Tensor, q_rope: Tensor | None, k_rope: Tensor | None) -> None:
    """For latent attention, in a layout that ends with D."""
    checks.require_together(query_rope=q_rope, key_rope=k_rope)
    if q_rope is not None:
        checks.require_shape("query_rope", q_rope, (*query.shape[:-1], None))
        checks.require_shape("key_rope", k_rope, (*key.shape[:-1], q_rope.shape[-1]))
        checks.limit_choice("the last size of query_rope", q_rope.shape[-1], [64])
        checks.limit_same_dtype([query.dtype], query=query, query_rope=q_rope, key_rope=k_rope)


def count_kv_heads(count: int, kv_count: int, name: str, kv_name: str) -> int:
    """The number of key heads, for which 0 means as many as the query has."""
    checks.require(count > 0, f"{name} is {count}, but it must be positive.")
    checks.require_divides(kv_name, kv_count or count, count, name + ", which is {}")
    return kv_count or count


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
    """Those of layout TND, from running totals. Zeros at the end stand for empty sequences."""
    if not ends:
        checks.refuse(f"{name} is required in layout TND.")
    used = max((i + 1 for i, end in enumerate(ends) if end), default=1)
    totals = [*ends[:used], *[ends[used - 1]] * (len(ends) - used)]
    return spans.packed(name, totals, tokens, totals=True)


def find_spans(
    q: Tensor, k: Tensor | None, packed: bool, queries: Lengths, keys: Lengths
) -> list[Span]:
    """A span for each sequence. `k` is None if the keys are paged, and then `keys` are lengths.

    If `packed`, the lengths are running totals. Otherwise None stands for full rows.
    """

    def find(x: Tensor, name: str, given: Sequence[int] | None) -> list[slice]:
        if packed:
            return sequences(name, given, x.shape[2])
        return spans.padded(name, given or [x.shape[2]] * x.shape[0], x.shape[0], x.shape[2])

    rows = find(q, *queries)
    if k is None:
        return paired(rows, spans.padded(keys[0], keys[1] or (), len(rows), math.inf), packed)
    columns = find(k, *keys)
    checks.require(len(rows) == len(columns), f"{queries[0]} and {keys[0]} must be equally long.")
    return paired(rows, columns, packed)


def paired(rows: Sequence[slice], columns: Sequence[slice], packed: bool) -> list[Span]:
    pairs = enumerate(zip(rows, columns, strict=True))
    return [Span(slice(0, 1) if packed else slice(b, b + 1), *pair) for b, pair in pairs]


def reorder(x: Tensor, runs: Sequence[slice], back: bool = False) -> Tensor:
    """Softmax statistics are shaped (T, N, 8), but the chip stores each sequence's as (N, S, 8).

    This puts a TND tensor in that order, or takes it `back`.
    """
    ordered = x.clone(memory_format=torch.contiguous_format)
    for run in runs if checks.has_values(x) else ():
        part = x[run].reshape(x.shape[1], spans.size(run), x.shape[2]) if back else x[run]
        ordered[run] = part.transpose(0, 1).reshape(x[run].shape)
    return ordered
