"""What both passes of attention do: hold blocks of queries and keys, and score them.

Queries lie across the lanes, so scores are held as keys by queries, and no reduction crosses lanes.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from llvmlite import ir

from torch_npu._kernels.emitter import F32
from torch_npu._kernels.routines import LANES, MOST_QUERIES, Attention, AttentionTypes, Tile, tiles
from torch_npu._kernels.routines.code import CACHE_LINE, VECTOR, Code, Int
from torch_npu._kernels.routines.tiles import Grid, Lines

_KEYS = 96  # in a block: whole vectors, and whole tiles


def padded(size: int) -> int:
    return -(-size // LANES) * LANES


class Pass:
    """A *panel* is as many queries as a tile is wide."""

    batch: Int
    head: Int
    query_block: tuple[Int, Int]  # the first, and how many
    key_block: tuple[Int, Int]

    def __init__(self, code: Code, types: AttentionTypes, tile: Tile) -> None:
        self.code, self.b, self.types, self.tile = code, code.b, types, tile
        self.words: Any = code.words(Attention)
        self.width, self.wide = tile.columns, ir.VectorType(F32, tile.columns)
        self.scale = code.as_float(self.words.scale)
        self.size, self.value_size = types.size, types.value_size

    def rows_shape(self, count: int, size: int) -> tuple[int, int]:
        return count, padded(size) * 4 + CACHE_LINE

    def panels_shape(self, size: int) -> tuple[int, int]:
        return MOST_QUERIES // self.width * padded(size), self.width * 4

    def panel(self, panels: Grid, size: int, query: Int) -> Grid:
        return panels.moved(query // self.width * padded(size), query % self.width)

    @contextlib.contextmanager
    def space(self, *shapes: tuple[int, int]) -> Iterator[list[Grid]]:
        """Grids of these rows and pitches, after those that both passes have."""
        shapes = (
            self.rows_shape(_KEYS, self.size), self.rows_shape(_KEYS, self.value_size),
            self.rows_shape(LANES, max(self.size, self.value_size, _KEYS)),
            self.panels_shape(self.size), *[(_KEYS, self.width * 4)] * 2,
            *[(1, MOST_QUERIES * 4)] * 2, *shapes,
        )  # fmt: skip
        with self.code.heap(*map(math.prod, shapes)) as starts:
            grids = [
                Grid(start, pitch, 4) for start, (_, pitch) in zip(starts, shapes, strict=True)
            ]
            self.keys, self.values, self.stage, self.queries, self.scores, self.mask = grids[:6]
            self.maxima, self.totals = grids[6:8]
            yield grids[8:]

    def at(self, tensor: Any, row: Int, is_shared: bool = False) -> Int:
        head = self.head // self.words.group if is_shared else self.head
        return tensor.at(self.batch, head, row)

    def lines(self, tensor: Any, dtype: torch.dtype, size: int, is_shared: bool = False) -> Lines:
        """Of this block's queries, or of its keys."""
        first, count = self.key_block if is_shared else self.query_block
        start = self.at(tensor, first, is_shared)
        return tiles.plain(start, dtype, tensor.row, count, self.code.int(size))

    def load_rows(self, lines: Lines, grid: Grid, multiple: int = 1) -> None:
        tiles.copy_lines(self.code, lines, lambda row, run: grid.at(row, run * LANES), multiple)

    def load_panels(self, lines: Lines, panels: Grid, size: int) -> None:
        def target(vector: Int) -> Grid:
            return self.panel(panels, size, vector * LANES)

        tiles.copy_transposed(self.code, lines, self.stage, target, self.width)

    def store_panels(
        self, panels: Grid, size: int, tensor: Any, factors: Callable[[Int], ir.Value]
    ) -> None:
        code, dtype, (first, count) = self.code, self.types.result, self.query_block
        with code.pieces(0, count, LANES) as (query, queries):
            with code.count(0, size, LANES) as column:
                source = self.panel(panels, size, query).moved(column)
                tiles.transpose(code, source, LANES, self.stage.moved(0, column))
            with code.count(0, queries) as row:
                start, factor = self.at(tensor, first + query + row), factors(query + row)

                def put(run: Int, lanes: Int | None) -> None:
                    found = self.b.fmul(
                        code.read(self.stage.at(row, run * LANES), VECTOR), code.spread(factor)
                    )
                    code.put(start + run * (LANES * dtype.itemsize), dtype, found, lanes)

                tiles.each_run(code, code.int(size), put)

    def fill(self, grid: Grid, nbytes: Any, number: float) -> None:
        with self.code.count(grid.start, grid.start + nbytes, LANES * 4) as place:
            self.code.write(place, self.code.constant(VECTOR, number))

    def panel_bytes(self, size: int) -> Int:
        return (
            (self.query_block[1] + self.width - 1) // self.width * (self.width * padded(size) * 4)
        )

    def seen(self, first: Int, count: Int) -> tuple[Int, Int]:
        """The first and the end of the keys that these queries may see."""
        words, clamp = self.words, self.code.clamp
        return clamp(first - words.before, 0, words.columns), clamp(
            first + count + words.after, 0, words.columns
        )

    @contextlib.contextmanager
    def blocks(self) -> Iterator[tuple[Int, Int, Int, Int]]:
        """For each block of keys and panel of queries, with `scores` ready.

        It gives the panel's first query and their number, and the same of keys, within the blocks.
        """
        code, words, rows, dtype = self.code, self.words, self.tile.rows, self.types.operands
        with code.pieces(*self.seen(*self.query_block), _KEYS) as self.key_block:
            self.load_rows(self.lines(words.key, dtype, self.size, True), self.keys, rows)
            self.load_rows(self.lines(words.value, dtype, self.value_size, True), self.values, rows)
            with code.pieces(0, self.query_block[1], self.width) as (query, queries):
                first, end = (
                    code.clamp(key - self.key_block[0], 0, self.key_block[1])
                    for key in self.seen(self.query_block[0] + query, queries)
                )
                with self.b.if_then(first < end):
                    first = first // rows * rows
                    keys = (end - first + rows - 1) // rows * rows
                    right = self.panel(self.queries, self.size, query)
                    self.times_panel(
                        self.keys.moved(first), right, self.size, keys, self.scores, self.scale
                    )
                    self.hide(
                        self.query_block[0] + query,
                        queries,
                        self.key_block[0] + first,
                        keys,
                        end - first,
                    )
                    yield query, queries, first, keys

    def times_panel(
        self,
        left: Grid,
        panel: Grid,
        size: int,
        keys: Int,
        out: Grid,
        scale: ir.Value | None = None,
    ) -> None:
        code, tile = self.code, self.tile
        with code.count(0, keys, tile.rows) as key:
            sums = tiles.multiply(code, left.moved(key), panel, code.int(size), tile[:2])
            if scale is not None:
                sums = [[self.b.fmul(vector, code.spread(scale)) for vector in row] for row in sums]
            tiles.store(code, out.moved(key), sums)

    def hide(self, row: Int, rows: Int, column: Int, keys: Int, real_keys: Int) -> None:
        code, b, words, dtype = self.code, self.b, self.words, self.types.mask
        nothing = code.constant(self.wide, -math.inf)
        if dtype is not None:
            start = self.at(words.mask, row) + column * dtype.itemsize
            stored = torch.int8 if dtype == torch.bool else dtype
            lines = tiles.plain(start, stored, words.mask.row, rows, real_keys)
            tiles.copy_transposed(
                code, lines, self.stage, lambda i: self.mask.moved(0, i * LANES), self.width
            )
            with code.count(0, real_keys) as key:
                score, mask = (
                    code.read(grid.at(key), self.wide) for grid in (self.scores, self.mask)
                )
                if dtype == torch.bool:
                    score = b.select(
                        b.fcmp_ordered("==", mask, code.constant(self.wide, 0)), score, nothing
                    )
                code.write(
                    self.scores.at(key), score if dtype == torch.bool else b.fadd(score, mask)
                )
        # Only the keys at either end can lie outside the band.
        inner = code.clamp(row + rows - 1 - words.before - column, 0, real_keys)
        outer = code.clamp(row + 1 + words.after - column, inner, real_keys)
        with code.count(0, inner + keys - outer) as index:
            key = code.choose(index < inner, index, index - inner + outer)
            end = code.choose(key < real_keys, column + key + words.before + 1 - row, 0)
            sees = b.and_(
                code.first(end, self.width),
                b.not_(code.first(column + key - words.after - row, self.width)),
            )
            place = self.scores.at(key)
            code.write(place, b.select(sees, code.read(place, self.wide), nothing))

    def add_to_panel(
        self, left: Grid, size: int, right: Grid, keys: Int, panel: Grid, fading: Int | None = None
    ) -> None:
        """`panel = panel * fading + left.T @ right`."""
        code, rows = self.code, self.tile.rows

        def add(first: Any, count: int) -> None:
            sums = tiles.multiply(
                code, left.transposed.moved(first), right, keys, (count, self.tile.vectors)
            )
            tiles.add(code, panel.moved(first), sums, fading)

        with code.count(0, size - size % rows, rows) as first:
            add(first, rows)
        if size % rows:
            add(size - size % rows, size % rows)
