"""A matrix product in float32, of factors that may be stored in narrower types.

Each thread widens blocks of both into its cache, and sums each tile of the result in registers. The
order of every sum depends on the depth alone, never on the tasks or the threads.
"""

from typing import Any

import torch

from torch_npu._kernels.routines import LANES, Factor, Product, Tile, tiles
from torch_npu._kernels.routines.code import CACHE_LINE, VECTOR, Code, Int
from torch_npu._kernels.routines.tiles import RUN, Grid, Lines, Rows

_BLOCKS_AHEAD = 3  # the last blocks of rows share out the fetching of the right factor's next block


def build(code: Code, left: Factor, right: Factor, dtype: torch.dtype, tile: Tile) -> None:
    pitch = tile.block_depth * 4 + CACHE_LINE  # rows a power of two apart would collide
    sizes = (
        tile.block_rows * pitch,
        LANES * pitch,
        tile.block_columns * tile.block_depth * 4,
        tiles.Wishes.nbytes(tile.block_depth),
    )
    with code.heap(*sizes) as spaces:
        _Product(code, left, right, dtype, tile, pitch, spaces).build()


class _Product:
    def __init__(
        self, code: Code, left: Factor, right: Factor, dtype: torch.dtype, tile: Tile, pitch: int,
        spaces: list[Int],
    ) -> None:  # fmt: skip
        self.code, self.left, self.right, self.dtype, self.tile = code, left, right, dtype, tile
        self.words: Any = code.words(Product)
        self.is_left_in_place = left.dtype == torch.float32 and left.dense_in_depth
        rows, stage, self.panels, wishes = spaces
        self.rows = Grid(rows, *((pitch, 4) if left.dense_in_depth else (4, tile.block_rows * 4)))
        self.stage, self.wishes = (
            Grid(stage, pitch, 4),
            tiles.Wishes(code, wishes, tile.block_depth),
        )
        self.spare = Grid(code.stack(tile.rows * tile.columns * 4), tile.columns * 4, 4)

    def build(self) -> None:
        """A strip of tasks goes to the thread that has its last one."""
        code, words, tile = self.code, self.words, self.tile
        first, last = map(code.int, code.b.function.args[1:])
        in_block = (words.rows + tile.rows - 1) // tile.rows * (words.share // LANES)
        with code.count(first // in_block, (last + in_block - 1) // in_block) as block:
            column = block * words.share
            across = (self.breadth(column) + LANES - 1) // LANES
            top, bottom = (
                code.least(code.most(task - block * in_block, 0) // across * tile.rows, words.rows)
                for task in (first, last)
            )
            beside = code.choose(last > (block + 1) * in_block, column + words.share, words.columns)
            with code.b.if_then(top < bottom), code.count(0, words.depth, words.levels) as level:
                self.run_block(top, bottom, column, level, beside)

    def run_block(self, top: Int, bottom: Int, column: Int, level: Int, beside: Int) -> None:
        """`beside` is this thread's next block of columns."""
        code, size, is_last = self.code, self.tile.block_rows, self.is_last(level)
        self.pack_right(self.right_block(column, level))
        deeper = code.choose(is_last, 0, level + self.words.levels)
        right = self.right_block(code.choose(is_last, beside, column), deeper)
        parts = code.least((bottom - top + size - 1) // size, _BLOCKS_AHEAD)
        with code.pieces(top, bottom, size) as (row, height):
            lines = self.left_block(row, bottom, level)
            if not self.is_left_in_place:
                self.pack_left(lines)
            with self.wishes.anew():
                self.wish_for_result(row, height, column, level)
                wraps = row + size >= bottom
                below = code.choose(wraps, code.choose(is_last, 0, top), row + size)
                self.wishes.add(self.left_block(below, bottom, code.choose(wraps, deeper, level)))
                part = parts - (bottom - row + size - 1) // size
                first, end = (right.height * code.most(part + i, 0) // parts for i in (0, 1))
                self.wishes.add(right.after(first)._replace(height=end - first))
            with (
                code.pieces(0, height, self.tile.rows) as (y, rows),
                code.pieces(0, self.breadth(column), self.tile.columns) as (x, columns),
            ):
                left: Grid | Rows = self.rows.moved(y)
                if self.is_left_in_place:  # past the last row, that one repeats
                    places = (y + code.least(i, rows - 1) for i in range(self.tile.rows))
                    left = Rows([lines.start_of(code, place) for place in places])
                factors = left, self.panel(x // LANES)
                self.run_tile(factors, (row + y, column + x), (rows, columns), level)

    def is_last(self, level: Int) -> Any:
        return level + self.words.levels >= self.words.depth

    def levels(self, level: Int) -> Int:
        return self.code.least(self.words.depth - level, self.words.levels)

    def breadth(self, column: Int) -> Int:
        return self.code.clamp(self.words.columns - column, 0, self.words.share)

    def block(
        self, factor: Factor, whole: tuple[Int, Int, Int | int], across: tuple[Int, Int], level: Int
    ) -> Lines:
        """`whole` is the factor's start, line and step, and `across` some rows or columns."""
        (start, line, step), down = whole, (level, self.levels(level))
        (first, height), (offset, length) = (
            (across, down) if factor.dense_in_depth else (down, across)
        )
        start += factor.offset(offset // LANES, step) + offset % LANES * factor.dtype.itemsize
        return Lines(start, factor, line, first + height, length, step).after(first)

    def left_block(self, row: Int, bottom: Int, level: Int) -> Lines:
        rows = row, self.code.clamp(bottom - row, 0, self.tile.block_rows)
        return self.block(self.left, (self.words.left, self.words.left_line, 0), rows, level)

    def right_block(self, column: Int, level: Int) -> Lines:
        whole = self.words.right, self.words.right_line, self.words.right_step
        return self.block(self.right, whole, (column, self.breadth(column)), level)

    def panel(self, vector: Int) -> Grid:
        """The right factor's block lies in panels, each as wide as a tile."""
        tile = self.tile
        start = vector // tile.vectors * (tile.block_depth * tile.columns * 4)
        return Grid(self.panels + start + vector % tile.vectors * RUN, tile.columns * 4, 4)

    def pack_left(self, lines: Lines) -> None:
        grid, multiple = self.rows.transposed, 1
        if self.left.dense_in_depth:
            grid, multiple = self.rows, self.tile.rows
        tiles.copy_lines(self.code, lines, lambda line, run: grid.at(line, run * LANES), multiple)

    def pack_right(self, lines: Lines) -> None:
        if self.right.dense_in_depth:
            tiles.copy_transposed(self.code, lines, self.stage, self.panel)
        else:
            tiles.copy_lines(self.code, lines, lambda line, run: self.panel(run).at(line))

    def wish_for_result(self, row: Int, height: Int, column: Int, level: Int) -> None:
        code, words, is_last = self.code, self.words, self.is_last(level)
        parts = [(words.out, self.dtype, height)]
        if self.dtype != torch.float32:
            parts = [
                (words.sums, torch.float32, code.choose(words.depth > words.levels, height, 0)),
                (words.out, self.dtype, code.choose(is_last, height, 0)),
            ]
        for start, dtype, count in parts:
            corner = start + (row * words.columns + column) * dtype.itemsize
            line = words.columns * dtype.itemsize
            self.wishes.add(tiles.plain(corner, dtype, line, count, self.breadth(column)))

    def run_tile(
        self,
        factors: tuple[Grid | Rows, Grid],
        corner: tuple[Int, Int],
        size: tuple[Int, Int],
        level: Int,
    ) -> None:
        code, tile, (rows, columns) = self.code, self.tile, size
        is_whole = (rows * columns).equals(tile.rows * tile.columns)
        for vectors in range(tile.vectors, 0, -1):
            with code.b.if_then(((columns + LANES - 1) // LANES).equals(vectors)):
                shape = tile.rows, vectors
                sums = tiles.multiply(code, *factors, self.levels(level), shape, self.wishes)
                if vectors < tile.vectors:
                    tiles.store(code, self.spare, sums)
                    continue
                with code.b.if_else(is_whole, likely=True) as (inside, at_edge):
                    with inside:
                        self.finish(corner, level, sums, None)
                    with at_edge:
                        tiles.store(code, self.spare, sums)
        with code.b.if_then(code.b.not_(is_whole)), code.count(0, rows) as row:

            def finish(run: Int, count: Int | None) -> None:
                sums = [[code.read(self.spare.at(row, run * LANES), VECTOR)]]
                self.finish((corner[0] + row, corner[1] + run * LANES), level, sums, count)

            tiles.each_run(code, columns, finish)

    def finish(
        self, corner: tuple[Int, Int], level: Int, sums: tiles.Sums, count: Int | None
    ) -> None:
        """Add to the earlier blocks' sums, or to the bias. After the last block, round."""
        code, words, b = self.code, self.words, self.code.b
        first = corner[0] * words.columns + corner[1]
        cells = [(y, x, code.variable(vector)) for y, x, vector in tiles.cells(sums)]
        with b.if_then(b.or_(level > 0, words.bias.differs(0))):
            start = code.choose(level > 0, words.sums + first * 4, words.bias + corner[1] * 4)
            line = code.choose(level > 0, words.columns * 4, 0)
            for y, x, total in cells:
                earlier = tiles.read_run(code, start + line * y + x * 4, torch.float32, count)
                b.store(b.fadd(earlier, b.load(total)), total)

        def put(start: Int, dtype: torch.dtype) -> None:
            for y, x, total in cells:
                place = start + (first + words.columns * y + x) * dtype.itemsize
                code.put(place, dtype, b.load(total), count)

        if self.dtype == torch.float32:
            return put(words.out, self.dtype)
        with b.if_else(self.is_last(level)) as (is_last, goes_on):
            with is_last:
                put(words.out, self.dtype)
            with goes_on:
                put(words.sums, torch.float32)
