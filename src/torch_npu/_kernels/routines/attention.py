"""Attention and its gradients, a block of keys at a time, with a running softmax."""

from typing import Any

import torch
from llvmlite import ir

from torch_npu._kernels.elementary import exp
from torch_npu._kernels.emitter import F32
from torch_npu._kernels.routines import LANES, MOST_QUERIES, AttentionTypes, Tile, tiles
from torch_npu._kernels.routines.attention_blocks import Pass, padded
from torch_npu._kernels.routines.code import Code, Int
from torch_npu._kernels.routines.tiles import Grid

_LOWEST = torch.finfo(torch.float32).min


def build(code: Code, is_backward: bool, types: AttentionTypes, tile: Tile) -> None:
    (_Backward if is_backward else _Forward)(code, types, tile).build()


class _Forward(Pass):
    def build(self) -> None:
        code, words = self.code, self.words
        parts = (words.rows + words.share - 1) // words.share
        with self.space(self.panels_shape(self.value_size)) as (outs,), code.tasks() as task:
            self.batch, self.head = task // parts // words.heads, task // parts % words.heads
            # Early and late queries take turns, so that a causal pass is shared out evenly.
            turn = task % parts
            first = (
                code.choose((turn & 1).equals(0), turn // 2, parts - 1 - turn // 2) * words.share
            )
            self.query_block = first, code.least(words.rows - first, words.share)
            self.run(outs)

    def run(self, outs: Grid) -> None:
        code, b, words, size = self.code, self.b, self.words, self.value_size
        self.load_panels(
            self.lines(words.query, self.types.operands, self.size), self.queries, self.size
        )
        self.fill(outs, self.panel_bytes(size), 0)
        self.fill(self.maxima, MOST_QUERIES * 4, _LOWEST)
        self.fill(self.totals, MOST_QUERIES * 4, 0)
        fading = code.stack(self.width * 4)
        with self.blocks() as (query, _, first, keys):
            code.write(
                fading, self.soften(self.maxima.at(0, query), self.totals.at(0, query), keys)
            )
            self.add_to_panel(
                self.values.moved(first),
                size,
                self.scores,
                keys,
                self.panel(outs, size, query),
                fading,
            )

        def share(query: Int) -> ir.Value:
            maximum, total = (
                code.read(grid.at(0, query), F32) for grid in (self.maxima, self.totals)
            )
            code.write(self.at(words.maximum, self.query_block[0] + query), maximum)
            code.write(self.at(words.total, self.query_block[0] + query), total)
            return b.fdiv(F32(1), b.select(b.fcmp_ordered("<", total, F32(1)), F32(1), total))

        self.store_panels(outs, size, words.out, share)

    def soften(self, maximum: Int, total: Int, keys: Int) -> ir.Value:
        """Turns the scores into weights, and returns what the earlier ones are multiplied by."""
        code, b = self.code, self.b
        earlier = code.read(maximum, self.wide)
        largest, added = code.variable(earlier), code.variable(code.constant(self.wide, 0))
        with code.count(0, keys) as key:
            b.store(
                code.larger(code.read(self.scores.at(key), self.wide), b.load(largest)), largest
            )
        new = b.load(largest)
        with code.count(0, keys) as key:
            weights = code.apply(exp, b.fsub(code.read(self.scores.at(key), self.wide), new))
            code.write(self.scores.at(key), weights)
            b.store(b.fadd(b.load(added), weights), added)
        fading = code.apply(exp, b.fsub(earlier, new))
        code.add_product(added, code.read(total, self.wide), fading)
        code.write(maximum, new)
        code.write(total, b.load(added))
        return fading


class _Backward(Pass):
    """A task has `share` heads of one group, and its own float32 sums for the keys and values."""

    def build(self) -> None:
        code, words = self.code, self.words
        shapes = (
            self.panels_shape(max(self.size, self.value_size)), self.panels_shape(self.value_size),
            *(self.rows_shape(MOST_QUERIES, size) for size in (self.size, self.value_size)),
            (1, MOST_QUERIES * 4),
        )  # fmt: skip
        with self.space(*shapes) as grids, code.tasks() as task:
            self.batch, first = task * words.share // words.heads, task * words.share % words.heads
            sums = []
            for start, size in (words.key_sums, self.size), (words.value_sums, self.value_size):
                nbytes = (words.columns + self.tile.rows) * (padded(size) * 4)
                sums.append(Grid(start + task * nbytes, padded(size) * 4, 4))
                self.fill(sums[-1], nbytes, 0)
            with (
                code.count(first, first + words.share) as self.head,
                code.pieces(0, words.rows, MOST_QUERIES) as self.query_block,
            ):
                self.run(*grids, *sums)

    def run(
        self, gradients: Grid, seeds: Grid, query_rows: Grid, seed_rows: Grid, expected: Grid,
        key_sums: Grid, value_sums: Grid,
    ) -> None:  # fmt: skip
        code, b, words, dtype = self.code, self.b, self.words, self.types.operands
        for tensor, size, panels, rows in (
            (words.query, self.size, self.queries, query_rows),
            (words.seed, self.value_size, seeds, seed_rows),
        ):
            self.load_rows(self.lines(tensor, dtype, size), rows)
            self.load_panels(self.lines(tensor, dtype, size), panels, size)
        self.load_statistics(seeds, gradients, expected)
        self.fill(gradients, self.panel_bytes(self.size), 0)
        slopes = self.mask
        with self.blocks() as (query, queries, first, keys):
            right = self.panel(seeds, self.value_size, query)
            self.times_panel(self.values.moved(first), right, self.value_size, keys, slopes)
            maximum, share, mean = (
                code.read(grid.at(0, query), self.wide)
                for grid in (self.maxima, self.totals, expected)
            )
            with code.count(0, keys) as key:
                score, slope = (
                    code.read(grid.at(key), self.wide) for grid in (self.scores, slopes)
                )
                weight = b.fmul(code.apply(exp, b.fsub(score, maximum)), share)
                slope = b.fmul(b.fsub(slope, mean), code.spread(self.scale, self.width))
                code.write(self.scores.at(key), weight)
                code.write(slopes.at(key), b.fmul(slope, weight))
            self.add_to_panel(
                self.keys.moved(first),
                self.size,
                slopes,
                keys,
                self.panel(gradients, self.size, query),
            )
            for left, rows, size, sums in (
                (self.scores, seed_rows, self.value_size, value_sums),
                (slopes, query_rows, self.size, key_sums),
            ):
                self.add_to_keys(
                    left,
                    rows.moved(query),
                    size,
                    queries,
                    keys,
                    sums.moved(self.key_block[0] + first),
                )
        self.store_panels(gradients, self.size, words.query_gradient, lambda query: F32(1))

    def load_statistics(self, seeds: Grid, outs: Grid, expected: Grid) -> None:
        """`totals` get their inverses, and `expected` each query's product of seed and result."""
        code, b, words, size, (first, count) = (
            self.code,
            self.b,
            self.words,
            self.value_size,
            self.query_block,
        )
        self.load_panels(self.lines(words.out, self.types.saved, size), outs, size)
        with code.count(0, count, self.width) as query:
            total = code.variable(code.constant(self.wide, 0))
            with code.count(0, size) as row:
                places = (self.panel(panels, size, query).at(row) for panels in (seeds, outs))
                code.add_product(total, *(code.read(place, self.wide) for place in places))
            code.write(expected.at(0, query), b.load(total))
            with code.count(query, query + self.width) as lane:
                row = first + code.least(lane, count - 1)
                code.write(self.maxima.at(0, lane), code.read(self.at(words.maximum, row), F32))
                code.write(
                    self.totals.at(0, lane),
                    b.fdiv(F32(1), code.read(self.at(words.total, row), F32)),
                )

    def add_to_keys(
        self, left: Grid, right: Grid, size: int, queries: Int, keys: Int, sums: Grid
    ) -> None:
        """`sums += left @ right`."""
        code, tile, size = self.code, self.tile, padded(size)

        def add(column: Any, vectors: int) -> None:
            with code.count(0, keys, tile.rows) as key:
                found = tiles.multiply(
                    code, left.moved(key), right.moved(0, column), queries, (tile.rows, vectors)
                )
                tiles.add(code, sums.moved(key, column), found)

        with code.count(0, size - size % self.width, self.width) as column:
            add(column, tile.vectors)
        if size % self.width:
            add(size - size % self.width, size % self.width // LANES)
