"""Attention of single queries to a cache, whose pages are read where they lie.

A task takes some heads that share their keys, a stretch of keys at a time, with a running softmax.
"""

import math
from typing import Any

import torch
from llvmlite import ir

from torch_npu._kernels.elementary import exp, log
from torch_npu._kernels.emitter import F32, I8, I64
from torch_npu._kernels.routines import LANES, WIDEST_PAGED_HEAD, PagedAttention
from torch_npu._kernels.routines.code import CACHE_LINE, VECTOR, Code, Int
from torch_npu._kernels.tracing import Value, where

_STRETCH = 128
_KEYS_AHEAD = 8
_LOWEST = torch.finfo(torch.float32).min


def build(
    code: Code, dtype: torch.dtype, mask: torch.dtype | None, is_paged: bool, heads: int, width: int
) -> None:
    """The sums of `heads` heads by `width` keys, or vectors of a value, stay in registers."""
    _Attention(code, dtype, is_paged, heads, width).build(mask)


def _log_total(total: Value) -> Value:
    return where(total > 0.0, log(total), total)


class _Attention:
    def __init__(
        self, code: Code, dtype: torch.dtype, is_paged: bool, heads: int, width: int
    ) -> None:
        self.code, self.dtype, self.heads, self.width = code, dtype, range(heads), width
        self.is_paged = is_paged
        self.words: Any = code.words(PagedAttention)
        self.keys, self.values = (code.stack(8 * _STRETCH) for _ in range(2))  # their addresses
        self.scores = [code.stack(4 * _STRETCH) for _ in self.heads]

    def build(self, mask: torch.dtype | None) -> None:
        code, words, b = self.code, self.words, self.code.b
        parts = words.heads // len(self.heads)
        queries, outs = ([code.stack(4 * WIDEST_PAGED_HEAD) for _ in self.heads] for _ in range(2))
        with code.tasks() as task:
            entry, head = task // parts, task % parts * len(self.heads)
            if self.is_paged:
                row, batch, length = (
                    code.integer(words.queries + entry * 24 + 8 * i) for i in range(3)
                )
            else:
                row, batch = entry % words.rows, entry // words.rows
                length = code.least(row + words.after + 1, words.block_size)
            places = [(batch, head + i, row) for i in self.heads]
            with code.count(0, words.size, LANES) as at:
                for query, place in zip(queries, places, strict=True):
                    found = code.floats(
                        words.query.at(*place) + at * self.dtype.itemsize, self.dtype
                    )
                    code.write(
                        query + at * 4, b.fmul(found, code.spread(code.as_float(words.scale)))
                    )
            maxima = [code.variable(F32(_LOWEST)) for _ in self.heads]
            totals = [code.variable(code.zeros) for _ in self.heads]
            with code.pieces(0, length, _STRETCH) as (first, count):
                self.locate(batch, head // words.group, first, count)
                self.score(queries, count)
                for scores, place in zip(self.scores, places, strict=True) if mask else ():
                    self.add_mask(scores, words.mask.at(*place), mask, first, count)
                fading = [
                    self.soften(*state, count)
                    for state in zip(self.scores, maxima, totals, strict=True)
                ]
                self.add_values(outs, fading, first, count)
            sums = code.sums([b.load(total) for total in totals])
            for state in zip(places, outs, maxima, sums, strict=True):
                self.finish(*state)

    def finish(
        self, place: tuple[Int, Int, Int], out: Int, maximum: ir.Value, total: ir.Value
    ) -> None:
        code, words, b = self.code, self.words, self.code.b
        is_unseen = b.fcmp_ordered("<", total, F32(1))
        divisor = code.spread(b.select(is_unseen, F32(1), total))
        with code.count(0, words.size, LANES) as at:
            found = b.fdiv(code.read(out + at * 4, VECTOR), divisor)
            code.put(words.out.at(*place) + at * self.dtype.itemsize, self.dtype, found)
        if not self.is_paged:
            (logarithm,) = code.scatter(code.apply(_log_total, code.gather([total])))
            log_total = b.select(is_unseen, F32(0), b.fadd(b.load(maximum), logarithm))
            code.write(words.log_total.at(*place), log_total)

    def add_mask(self, scores: Int, mask: Int, dtype: Any, first: Int, count: Int) -> None:
        code = self.code
        with code.count(0, count, LANES) as key:
            found = code.some_floats(mask + (first + key) * dtype.itemsize, dtype, count - key)
            code.write(scores + key * 4, code.b.fadd(code.read(scores + key * 4, VECTOR), found))

    def locate(self, sequence: Int, head: Int, first: Int, count: Int) -> None:
        code, words, b = self.code, self.words, self.code.b
        done = code.variable(I64(0))
        with code.loop(done, count.value, 0) as index:
            start = code.int(index)
            number, offset = (first + start) // words.block_size, (first + start) % words.block_size
            block = self.look_up(sequence, number) if self.is_paged else sequence
            end = code.least(start + words.block_size - offset, count)
            with code.count(start, end) as key:
                code.write(self.keys + key * 8, words.keys.at(block, head, offset + key - start))
                code.write(
                    self.values + key * 8, words.values.at(block, head, offset + key - start)
                )
            b.store(end.value, done)

    def look_up(self, sequence: Int, number: Int) -> Int:
        code, words, b = self.code, self.words, self.code.b
        place = words.table + sequence * words.table_row + number * words.table_column
        block = code.integer(place, torch.int32)
        exists = b.icmp_unsigned("<", block.value, words.blocks.value)
        with b.if_then(b.not_(exists), likely=False):
            code.write(words.fault, I8(1))
        return code.choose(exists, block, 0)

    def score(self, queries: list[Int], count: Int) -> None:
        """Past the last key, that one repeats."""
        code, itemsize = self.code, self.dtype.itemsize
        with code.count(0, count, self.width) as key:
            keys = [code.least(key + i, count - 1) for i in range(self.width)]
            lines = [code.integer(self.keys + each * 8) for each in keys]
            wanted = [code.integer(self.values + each * 8) for each in keys]
            wanted += [
                code.integer(self.keys + code.least(each + _KEYS_AHEAD, count - 1) * 8)
                for each in keys
            ]
            with code.count(0, self.words.size * itemsize, CACHE_LINE) as offset:
                for line in wanted:
                    code.prefetch(line + offset)
            totals = [[code.variable(code.zeros) for _ in keys] for _ in queries]
            with code.count(0, self.words.size, LANES) as at:
                parts = [code.floats(line + at * itemsize, self.dtype) for line in lines]
                for query, sums in zip(queries, totals, strict=True):
                    factors = code.read(query + at * 4, VECTOR)
                    for total, part in zip(sums, parts, strict=True):
                        code.add_product(total, factors, part)
            found = iter(code.sums([code.b.load(total) for sums in totals for total in sums]))
            for scores in self.scores:
                for each in keys:
                    code.write(scores + each * 4, next(found))

    def soften(self, scores: Int, maximum: ir.Value, total: ir.Value, count: Int) -> ir.Value:
        """Turns the scores into weights, and returns what the earlier ones are multiplied by."""
        code, b = self.code, self.code.b
        with code.count(count, (count + LANES - 1) // LANES * LANES) as key:
            code.write(scores + key * 4, F32(-math.inf))

        earlier = code.spread(b.load(maximum))
        largest = code.variable(earlier)
        with code.count(scores, scores + count * 4, LANES * 4) as place:
            b.store(code.larger(code.read(place, VECTOR), b.load(largest)), largest)
        (new,) = code.scatter(code.fold(b.load(largest), 1, code.larger))
        b.store(new, maximum)
        fading = code.apply(exp, b.fsub(earlier, code.spread(new)))
        b.store(b.fmul(b.load(total), fading), total)
        with code.count(scores, scores + count * 4, LANES * 4) as place:
            weights = code.apply(exp, b.fsub(code.read(place, VECTOR), code.spread(new)))
            code.write(place, weights)
            b.store(b.fadd(b.load(total), weights), total)
        return fading

    def add_values(self, outs: list[Int], fading: list[ir.Value], first: Int, count: Int) -> None:
        """Past a value's last vector, that one repeats."""
        code, b, size = self.code, self.code.b, self.words.size
        with code.count(0, size, self.width * LANES) as at:
            offsets = [code.least(at + i * LANES, size - LANES) for i in range(self.width)]
            totals = [[code.variable(code.zeros) for _ in offsets] for _ in outs]
            with code.count(0, count) as key:
                line = code.integer(self.values + key * 8)
                parts = [code.floats(line + o * self.dtype.itemsize, self.dtype) for o in offsets]
                for scores, sums in zip(self.scores, totals, strict=True):
                    weight = code.spread(code.read(scores + key * 4, F32))
                    for total, part in zip(sums, parts, strict=True):
                        code.add_product(total, weight, part)
            for out, factor, sums in zip(outs, fading, totals, strict=True):
                places = [out + offset * 4 for offset in offsets]
                before = [b.select(first > 0, code.read(p, VECTOR), code.zeros) for p in places]
                for place, earlier, total in zip(places, before, sums, strict=True):
                    code.add_product(total, earlier, factor)
                    code.write(place, b.load(total))
