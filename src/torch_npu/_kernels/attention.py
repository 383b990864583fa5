"""Decides which calls suit the blocked attention kernel, and shares them out among the threads.

Tensors are (batch, head, position, width). A mask is added to the scores, or hides where True.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_npu._kernels.calls import Call, Strided, float32_bits, threads_for
from torch_npu._kernels.plan import FLOATS
from torch_npu._kernels.processor import processor
from torch_npu._kernels.routines import (
    LANES,
    MOST_QUERIES,
    NO_HEADS,
    WIDEST_PAGED_HEAD,
    Address,
    Attention,
    AttentionTypes,
    Heads,
    PagedAttention,
    Routine,
)

_FEWEST_QUERIES = 24  # they lie across the lanes
_FEWEST_SCORES = 1 << 16  # below this, compiling costs more than it will save
_WIDEST = 1024
_WORK_FOR_A_THREAD = 1 << 19  # multiplications
_TASKS_WANTED = 32
_BACKWARD_TASKS_WANTED = 8  # each needs sums of its own
_WORK_FOR_A_DECODING_THREAD = 1 << 16


def heads_of(tensor: Strided | None) -> Heads:
    if tensor is None:
        return NO_HEADS
    moves = zip(tensor.sizes[:3], tensor.strides, strict=False)
    strides = [step * tensor.dtype.itemsize * (n > 1) for n, step in moves]
    return Heads(tensor.start, *strides, *[0] * (3 - len(strides)))


def is_dense(tensor: Strided) -> bool:
    return tensor.sizes[3] == 1 or tensor.strides[3] == 1


def _flat(words: Sequence[Any]) -> list[Any]:
    return [word for part in words for word in (part if isinstance(part, Heads) else [part])]


def can_decode(size: int) -> bool:
    return size % LANES == 0 < size <= WIDEST_PAGED_HEAD


def decode(
    words: PagedAttention,
    dtype: torch.dtype,
    queries: int,
    keys: int,
    mask: torch.dtype | None = None,
) -> Call:
    """For so many queries, which together see so many keys."""
    heads = max(count for count in (1, 2, 3, 4) if words.group % count == 0)
    rows, columns = processor().thin_tile
    width = max(min(rows * columns // heads, 4), 1)
    routine = Routine("paged_attention", (dtype, mask, not words.rows, heads, width))
    tasks, work = queries * words.heads // heads, keys * words.heads * words.size
    threads = threads_for(work, _WORK_FOR_A_DECODING_THREAD, tasks)
    return Call(routine, _flat(words), tasks, threads)


class Problem(NamedTuple):
    """Query i sees the keys from `i - before` to `i + after`."""

    query: Strided
    key: Strided
    value: Strided
    mask: Strided | None
    scale: float
    before: int
    after: int

    def suits(self) -> bool:
        """`forward` and `backward`."""
        if not (processor().runs_tiles and self._is_sound()):
            return False
        scores = math.prod(self.query.sizes[:3]) * self.key.sizes[2]
        return self.query.sizes[2] >= _FEWEST_QUERIES and scores >= _FEWEST_SCORES

    def suits_decoding(self) -> bool:
        return (
            self._is_sound()
            and self.query.sizes[2] < _FEWEST_QUERIES
            and can_decode(self.query.sizes[3])
            and self.query.sizes[3] == self.value.sizes[3]
            and self.before >= self.query.sizes[2] - 1
            and self.after >= 0
            and not (self.mask and self.mask.dtype == torch.bool)
        )

    def decode(self, out: Strided, log_total: Strided) -> Call:
        """A query at a time. One that sees nothing gets zeros in both."""
        (batches, heads, rows, size), columns = self.query.sizes, self.key.sizes[2]
        words = PagedAttention(
            heads_of(self.query), heads_of(self.key), heads_of(self.value), heads_of(out), heads,
            self._group, size, float32_bits(self.scale), columns, heads_of(self.mask),
            heads_of(log_total), rows, self.after,
        )  # fmt: skip
        mask = self.mask.dtype if self.mask else None
        return decode(words, out.dtype, batches * rows, batches * rows * columns, mask)

    def _is_sound(self) -> bool:
        query, key, value, mask = self[:4]
        if not all(len(t.sizes) == 4 and is_dense(t) for t in (query, key, value, mask or key)):
            return False
        (batches, heads, rows, size), (_, key_heads, columns, _) = query.sizes, key.sizes
        scores = batches, heads, rows, columns
        return (
            query.dtype == key.dtype == value.dtype in FLOATS
            and key.sizes == (batches, key_heads, columns, size)
            and value.sizes[:3] == key.sizes[:3]
            and all(0 < width <= _WIDEST for width in (size, value.sizes[3]))
            and key_heads > 0 == heads % key_heads
            and (
                mask is None
                or (
                    mask.dtype in (*FLOATS, torch.bool)
                    and mask.sizes[3] == columns
                    and all(n in (1, full) for n, full in zip(mask.sizes, scores, strict=True))
                )
            )
        )

    def forward(self, out: Strided, maximum: Strided, total: Strided) -> Call:
        """A row that sees nothing gets zeros, the lowest float32, and a total of 0."""
        batches, heads, rows, _ = self.query.sizes
        width = processor().tile.columns
        parts = max(-(-rows // MOST_QUERIES), -(-_TASKS_WANTED // (batches * heads)))
        share = -(-rows // (parts * width)) * width
        words = self._words((out, maximum, total), share)
        return self._call(False, out.dtype, out.dtype, words, batches * heads * -(-rows // share))

    @property
    def parts(self) -> int:
        """Among how many tasks a group of heads is split, in the backward pass."""
        groups, group = self.key.sizes[0] * self.key.sizes[1], self._group
        most = max(_BACKWARD_TASKS_WANTED // groups, 1)
        return max(count for count in range(1, most + 1) if group % count == 0)

    def sums_shape(self, tensor: Strided) -> tuple[int, ...]:
        """Of the float32 sums for the keys or the values. The last two sizes have padding."""
        batches, heads, columns, size = tensor.sizes
        return (
            batches,
            heads,
            self.parts,
            columns + processor().tile.rows,
            -(-size // LANES) * LANES,
        )

    def backward(
        self, seed: Strided, saved: Sequence[Strided], query_gradient: Strided,
        key_sums: Address, value_sums: Address,
    ) -> Call:  # fmt: skip
        """`saved` is as `forward` wrote it, but with no total of 0."""
        words = self._words(saved, self._group // self.parts)._replace(
            seed=heads_of(seed), query_gradient=heads_of(query_gradient), key_sums=key_sums,
            value_sums=value_sums,
        )  # fmt: skip
        tasks = self.key.sizes[0] * self.key.sizes[1] * self.parts
        return self._call(True, saved[0].dtype, query_gradient.dtype, words, tasks)

    @property
    def _group(self) -> int:
        return self.query.sizes[1] // self.key.sizes[1]

    def _words(self, results: Sequence[Strided], share: int) -> Attention:
        query, key, value, mask, out, maximum, total = map(heads_of, (*self[:4], *results))
        return Attention(
            query, key, value, mask, out, maximum, total, NO_HEADS, NO_HEADS, 0, 0,
            self.query.sizes[1], self._group, self.query.sizes[2], self.key.sizes[2], self.before,
            self.after, float32_bits(self.scale), share,
        )  # fmt: skip

    def _call(
        self,
        is_backward: bool,
        saved: torch.dtype,
        result: torch.dtype,
        words: Attention,
        tasks: int,
    ) -> Call:
        query, mask = self.query, self.mask
        sizes = query.sizes[3], self.value.sizes[3]
        types = AttentionTypes(query.dtype, mask.dtype if mask else None, saved, result, *sizes)
        work = query.sizes[0] * words.heads * words.rows * words.columns * sum(sizes)
        routine = Routine("attention", (is_backward, types, processor().tile))
        return Call(routine, _flat(words), tasks, threads_for(work, _WORK_FOR_A_THREAD, tasks))
