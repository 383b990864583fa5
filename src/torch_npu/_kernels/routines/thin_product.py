"""A few rows times a weight that is read where it lies, and widened in registers.

The order of every sum depends on the depth alone, never on the tasks or the threads.
"""

from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir

from torch_npu._kernels.emitter import F32, I8, I64
from torch_npu._kernels.routines import LANES, ThinProduct
from torch_npu._kernels.routines.code import CACHE_LINE, VECTOR, Code, Int

_LEVELS = 32  # rows of the weight that are added up before the result is touched


def build(
    code: Code, dtype: torch.dtype, dense_in_depth: bool, in_blocks: bool, tile: tuple[int, int]
) -> None:
    """`tile` is the rows and the columns, or vectors of columns, whose sums stay in registers."""
    words: Any = code.words(ThinProduct)
    parts = (words.columns + words.share - 1) // words.share
    alone = code.stack(24)
    for i, number in enumerate((0, words.rows, 0)):
        code.write(alone + 8 * i, number)
    stage = code.int(0)
    if dense_in_depth and in_blocks:
        nbytes = words.share * words.depth * dtype.itemsize
        stage = code.int(code.b.ptrtoint(code.call("malloc", I8.as_pointer(), nbytes.value), I64))
    with code.tasks() as task:
        group = code.choose(words.groups.equals(0), alone, words.groups + task // parts * 24)
        first, rows, offset = (code.integer(group + 8 * i) for i in range(3))
        start = task % parts * words.share
        skipped = start * words.line if dense_in_depth else start // LANES * words.step
        part = words._replace(
            left=words.left + first * words.depth * 4,
            weight=words.weight + offset + skipped,
            out=words.out + (first * words.columns + start) * 4,
            rows=rows,
            share=code.least(words.share, words.columns - start),
        )
        if not dense_in_depth:
            _add_scaled_rows(code, part, dtype, tile)
        else:
            _take_dots(code, _staged(code, part, dtype, stage) if in_blocks else part, dtype, tile)
    if dense_in_depth and in_blocks:
        code.call("free", ir.VoidType(), code.pointer(stage.value, I8))


def _by_rows(code: Code, rows: Int, most: int, body: Callable[[Int, int], None]) -> None:
    with code.count(0, rows, most) as row:
        height = code.least(rows - row, most)
        for count in range(most, 0, -1):
            with code.b.if_then(height.equals(count)):
                body(row, count)


def _staged(code: Code, part: Any, dtype: torch.dtype, stage: Int) -> Any:
    """FRACTAL_NZ's runs of a column lie a power of two apart, so the cache could hold few."""
    run, has_room = LANES * dtype.itemsize, stage.differs(0)
    with code.b.if_then(has_room), code.count(0, part.depth // LANES) as level:
        source = part.weight + level * part.step
        with code.count(0, part.share * run, CACHE_LINE) as offset:
            code.prefetch(source + part.step * 2 + offset)
        code.copy(stage + level * part.share * run, source, part.share * run)
    return part._replace(
        weight=code.choose(has_room, stage, part.weight),
        step=code.choose(has_room, part.share * run, part.step),
    )


def _take_dots(code: Code, part: Any, dtype: torch.dtype, tile: tuple[int, int]) -> None:
    """Past the last column, that one repeats."""
    b, steps, nbytes = code.b, part.depth // LANES, tile[1] * LANES * dtype.itemsize
    fetches = -(-nbytes // CACHE_LINE)
    pace = code.int(nbytes // fetches) // code.most((part.rows + tile[0] - 1) // tile[0], 1)
    with code.count(0, part.share, tile[1]) as column:
        columns = [code.least(column + i, part.share - 1) for i in range(tile[1])]
        lines = [part.weight + each * part.line for each in columns]

        def multiply(row: Int, count: int) -> None:
            totals = [[code.variable(code.zeros) for _ in lines] for _ in range(count)]
            # The passes over these columns share out the fetching of the next. Several streams
            # keep more lines in flight than one.
            ahead = lines[0] + part.line * tile[1] + row // tile[0] * steps * pace
            with code.count(0, steps) as level:
                for i in range(fetches):
                    stream = ahead + part.line * (i * tile[1] // fetches)
                    code.prefetch(stream + level * pace, cache_level=1)
                weights = [code.floats(line + level * part.step, dtype) for line in lines]
                for i, sums in enumerate(totals):
                    place = part.left + ((row + i) * part.depth + level * LANES) * 4
                    factors = code.read(place, VECTOR)
                    for total, weight in zip(sums, weights, strict=True):
                        code.add_product(total, factors, weight)
            found = iter(code.sums([b.load(total) for sums in totals for total in sums]))
            for i in range(count):
                for each in columns:
                    code.write(part.out + ((row + i) * part.columns + each) * 4, next(found))

        _by_rows(code, part.rows, tile[0], multiply)


def _add_scaled_rows(code: Code, part: Any, dtype: torch.dtype, tile: tuple[int, int]) -> None:
    """Past the last vector of columns, that one repeats."""
    b, count_of_vectors = code.b, part.share // LANES
    with code.count(0, part.depth, _LEVELS) as top, code.count(0, count_of_vectors, tile[1]) as at:
        vectors = [code.least(at + i, count_of_vectors - 1) for i in range(tile[1])]
        runs = [part.weight + vector * part.step for vector in vectors]

        def multiply(row: Int, count: int) -> None:
            totals = [[code.variable(code.zeros) for _ in runs] for _ in range(count)]
            with code.count(top, code.least(top + _LEVELS, part.depth)) as level:
                for run in runs[:: CACHE_LINE // (LANES * dtype.itemsize)]:
                    code.prefetch(run + (level + _LEVELS) * part.line)
                weights = [code.floats(run + level * part.line, dtype) for run in runs]
                for i, sums in enumerate(totals):
                    factor = code.read(part.left + ((row + i) * part.depth + level) * 4, F32)
                    for total, weight in zip(sums, weights, strict=True):
                        code.add_product(total, code.spread(factor), weight)
            for i, sums in enumerate(totals):
                start = part.out + (row + i) * part.columns * 4
                places = [start + vector * (LANES * 4) for vector in vectors]
                before = [b.select(top > 0, code.read(p, VECTOR), code.zeros) for p in places]
                for place, earlier, total in zip(places, before, sums, strict=True):
                    code.write(place, b.fadd(earlier, b.load(total)))

        _by_rows(code, part.rows, tile[0], multiply)
