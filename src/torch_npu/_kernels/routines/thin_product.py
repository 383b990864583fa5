"""A few rows times a weight that is read where it lies, and widened in registers.

The order of every sum depends on the depth alone, never on the tasks or the threads.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from torch_npu._kernels.emitter import F32, I8, I32, I64
from torch_npu._kernels.routines import LANES, THIN_LEVELS, Factor, ThinProduct
from torch_npu._kernels.routines.code import CACHE_LINE, VECTOR, Code, Int


def build(
    code: Code, weight: Factor, is_scaled: bool, is_exact: bool, tile: tuple[int, int]
) -> None:
    """`tile` is the rows and the columns, or vectors of columns, whose sums stay in registers."""
    _Thin(code, weight, is_scaled, is_exact, tile).build()


class _Thin:
    def __init__(
        self, code: Code, weight: Factor, is_scaled: bool, is_exact: bool, tile: tuple[int, int]
    ) -> None:
        self.code, self.weight, self.tile = code, weight, tile
        self.is_scaled, self.is_exact = is_scaled, is_exact

    def build(self) -> None:
        code, weight, b = self.code, self.weight, self.code.b
        words: Any = code.words(ThinProduct)
        parts = (words.columns + words.share - 1) // words.share
        alone = code.stack(24)
        for i, number in enumerate((0, words.rows, 0)):
            code.write(alone + 8 * i, number)
        if is_staged := weight.dense_in_depth and weight.runs:
            nbytes = words.share * (words.depth // LANES + weight.runs) * weight.run_bytes
            stage = code.call("malloc", I8.as_pointer(), nbytes.value)
        with code.tasks() as task:
            group = code.choose(words.groups.equals(0), alone, words.groups + task // parts * 24)
            first, rows, offset = (code.integer(group + 8 * i) for i in range(3))
            start = task % parts * words.share
            skipped = start * words.line
            if not weight.dense_in_depth:
                skipped = weight.offset(start // LANES, words.step)
            part = words._replace(
                left=words.left + first * words.depth * 4,
                weight=words.weight + offset + skipped,
                out=words.out + (first * words.columns + start) * 4,
                scales=words.scales + start * 4,
                rows=rows,
                share=code.least(words.share, words.columns - start),
            )
            if is_staged:
                part = self.staged(part, code.int(b.ptrtoint(stage, I64)))
            (self.take_dots if weight.dense_in_depth else self.add_scaled_rows)(part)
        if is_staged:
            code.call("free", ir.VoidType(), stage)

    def by_rows(self, rows: Int, body: Callable[[Int, int], None]) -> None:
        with self.code.pieces(0, rows, self.tile[0]) as (row, height):
            for count in range(self.tile[0], 0, -1):
                with self.code.b.if_then(height.equals(count)):
                    body(row, count)

    def staged(self, part: Any, stage: Int) -> Any:
        """FRACTAL_NZ's blocks of a column lie a power of two apart, so the cache could hold few."""
        code, runs, has_room = self.code, self.weight.runs, stage.differs(0)
        nbytes, blocks = (
            part.share * (runs * self.weight.run_bytes),
            (part.depth // LANES + runs - 1) // runs,
        )
        with code.b.if_then(has_room), code.count(0, blocks) as block:
            source = part.weight + block * part.step
            with code.count(0, nbytes, CACHE_LINE) as offset:
                code.prefetch(source + part.step * 2 + offset)
            code.copy(stage + block * nbytes, source, nbytes)
        return part._replace(
            weight=code.choose(has_room, stage, part.weight),
            step=code.choose(has_room, nbytes, part.step),
        )

    def result(self, total: ir.Value) -> ir.Value:
        """`total` is a variable."""
        found = self.code.b.load(total)
        return self.code.convert("fptosi", found, I32) if self.is_exact else found

    def take_dots(self, part: Any) -> None:
        """Past the last column, that one repeats."""
        code, weight, tile, steps = self.code, self.weight, self.tile, part.depth // LANES
        fetches = -(-tile[1] * weight.run_bytes // CACHE_LINE)
        passes = code.most((part.rows + tile[0] - 1) // tile[0], 1)
        pace = code.int(tile[1] * weight.run_bytes // fetches) // passes
        stretch = part.scaled_depth // LANES if self.is_scaled else steps
        with code.count(0, part.share, tile[1]) as column:
            columns = [code.least(column + i, part.share - 1) for i in range(tile[1])]
            lines = [part.weight + each * part.line for each in columns]

            def multiply(row: Int, count: int) -> None:
                totals = [[code.variable(code.zeros) for _ in lines] for _ in range(count)]
                # The passes over these columns share out the fetching of the next. Several streams
                # keep more lines in flight than one.
                ahead = lines[0] + part.line * tile[1] + row // tile[0] * steps * pace
                with (
                    code.pieces(0, steps, stretch) as (top, height),
                    code.count(top, top + height) as level,
                ):
                    for i in range(0 if weight.runs else fetches):  # blocks were staged
                        stream = ahead + part.line * (i * tile[1] // fetches)
                        code.prefetch(stream + level * pace, cache_level=1)
                    offset = weight.offset(level, part.step)
                    weights = [code.floats(line + offset, weight.dtype) for line in lines]
                    for i, each in enumerate(columns if self.is_scaled else ()):
                        scale = code.read(
                            part.scales + (top // stretch * part.columns + each) * 4, F32
                        )
                        weights[i] = code.b.fmul(weights[i], code.spread(scale))
                    for i, sums in enumerate(totals):
                        place = part.left + ((row + i) * part.depth + level * LANES) * 4
                        factors = code.read(place, VECTOR)
                        for total, vector in zip(sums, weights, strict=True):
                            code.add_product(total, factors, vector)
                found = iter(code.sums([self.result(total) for sums in totals for total in sums]))
                for i in range(count):
                    for each in columns:
                        code.write(part.out + ((row + i) * part.columns + each) * 4, next(found))

            self.by_rows(part.rows, multiply)

    def add_scaled_rows(self, part: Any) -> None:
        """Past the last vector of columns, that one repeats."""
        code, weight, b, across = self.code, self.weight, self.code.b, part.share // LANES
        with (
            code.pieces(0, part.depth, THIN_LEVELS) as (top, height),
            code.count(0, across, self.tile[1]) as at,
        ):
            vectors = [code.least(at + i, across - 1) for i in range(self.tile[1])]
            runs = [part.weight + weight.offset(vector, part.step) for vector in vectors]

            def multiply(row: Int, count: int) -> None:
                totals = [[code.variable(code.zeros) for _ in runs] for _ in range(count)]
                with code.count(top, top + height) as level:
                    for run in runs[:: weight.runs or CACHE_LINE // weight.run_bytes]:
                        code.prefetch(run + (level + THIN_LEVELS) * part.line)
                    weights = [code.floats(run + level * part.line, weight.dtype) for run in runs]
                    for i, sums in enumerate(totals):
                        factor = code.read(part.left + ((row + i) * part.depth + level) * 4, F32)
                        for total, vector in zip(sums, weights, strict=True):
                            code.add_product(total, code.spread(factor), vector)
                for i, sums in enumerate(totals):
                    found = [self.result(total) for total in sums]
                    for j, vector in enumerate(vectors if self.is_scaled else ()):
                        place = (
                            part.scales
                            + (top // part.scaled_depth * part.columns + vector * LANES) * 4
                        )
                        found[j] = b.fmul(found[j], code.read(place, VECTOR))
                    start, zeros = (
                        part.out + (row + i) * part.columns * 4,
                        code.constant(found[0].type, 0),
                    )
                    places = [start + vector * (LANES * 4) for vector in vectors]
                    before = [b.select(top > 0, code.read(p, zeros.type), zeros) for p in places]
                    for place, earlier, total in zip(places, before, found, strict=True):
                        code.write(place, (b.add if self.is_exact else b.fadd)(earlier, total))

            self.by_rows(part.rows, multiply)
