"""What products and attention are made of: float32 copies in the cache, and tiles of sums."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from llvmlite import ir

from torch_npu._kernels.emitter import F32, I64, SHUFFLED_BYTES
from torch_npu._kernels.routines import LANES, Factor
from torch_npu._kernels.routines.code import CACHE_LINE, VECTOR, Code, Int

RUN = LANES * 4  # the bytes in a vector
_STEPS = 2  # of a tile's depth, in one pass of its loop
_MOST_WISHES, _AT_ONCE = 1 << 13, 8
Sums = list[list[ir.Value]]  # rows of vectors


class Lines(NamedTuple):
    """`height` lines of `length` elements. `line` and `step` are as in `ThinProduct`."""

    start: Int
    kind: Factor
    line: Int
    height: Int
    length: Int
    step: Int | int = 0

    def after(self, count: Int) -> "Lines":
        """Without its first lines."""
        rest = self._replace(height=self.height - count)
        if self.kind.is_listed:
            return rest._replace(line=self.line + count * 8)
        return rest._replace(start=self.start + count * self.line)

    def start_of(self, code: Code, line: Int) -> Int:
        if self.kind.is_listed:
            return self.start + code.integer(self.line + line * 8)
        return self.start + line * self.line


def plain(start: Int, dtype: torch.dtype, line: Int, height: Int, length: Int) -> Lines:
    return Lines(start, Factor(dtype, False), line, height, length)


class Grid(NamedTuple):
    """A float32 matrix with fixed strides, in bytes."""

    start: Int
    down: int
    across: int

    def at(self, row: Int | int, column: Int | int = 0) -> Int:
        return self.start + row * self.down + column * self.across

    def moved(self, row: Int | int, column: Int | int = 0) -> "Grid":
        return self._replace(start=self.at(row, column))

    @property
    def transposed(self) -> "Grid":
        return Grid(self.start, self.across, self.down)


class Rows(NamedTuple):
    """A few float32 rows that may lie anywhere."""

    starts: Sequence[Int]

    def at(self, row: int, column: Int | int = 0) -> Int:
        return self.starts[row] + column * 4


def each_run(code: Code, length: Int, body: Callable[[Int, Int | None], None]) -> None:
    """Call `body` with each run's number, and with the length of a short last one."""
    with code.count(0, length // LANES) as run:
        body(run, None)
    with code.b.if_then((length % LANES).differs(0)):
        body(length // LANES, length % LANES)


def read_run(code: Code, address: Int, dtype: torch.dtype, count: Int | None) -> ir.Value:
    if count is None or dtype == torch.int32:  # int4 comes in whole runs
        return code.floats(address, dtype)
    return code.some_floats(address, dtype, count)


def copy_lines(
    code: Code, lines: Lines, place: Callable[[Int, Int], Int], multiple: int = 1
) -> None:
    """Widen each run to `place(line, run)`. The last line repeats, up to a `multiple` of lines."""
    with code.count(0, (lines.height + (multiple - 1)) // multiple * multiple) as line:
        start = lines.start_of(code, code.least(line, lines.height - 1))

        def copy(run: Int, count: Int | None) -> None:
            found = read_run(
                code, start + lines.kind.offset(run, lines.step), lines.kind.dtype, count
            )
            code.write(place(line, run), found)

        each_run(code, lines.length, copy)


def transpose(code: Code, source: Grid, length: Int | int, target: Grid) -> None:
    """From LANES rows to as many columns. It may move up to three more than `length`."""
    side = SHUFFLED_BYTES // 4
    with code.count(0, length, side) as first:
        pointers = [code.pointer(source.at(row, first).value, F32) for row in range(LANES)]
        for i, vector in enumerate(code.load_transposed(pointers, side)):
            code.write(target.at(first + i), vector)


def copy_transposed(
    code: Code, lines: Lines, stage: Grid, target: Callable[[Int], Grid], multiple: int = LANES
) -> None:
    """Each LANES lines become the columns of `target(their number // LANES)`."""
    with code.count(0, (lines.height + (multiple - 1)) // multiple * multiple, LANES) as first:
        some = lines.after(code.least(first, lines.height - 1))
        some = some._replace(height=code.least(some.height, LANES))
        copy_lines(code, some, lambda line, run: stage.at(line, run * LANES), LANES)
        transpose(code, stage, lines.length, target(first // LANES))


class Wishes:
    """Addresses that tiles fetch into the cache as they go, so that no copy waits for memory."""

    def __init__(self, code: Code, space: Int, depth: int) -> None:
        self.code, self.space, self.slack = code, space, depth // _STEPS
        self.next, self.end = code.variable(space.value), code.variable(space.value)

    @staticmethod
    def nbytes(depth: int) -> int:
        return 8 * (_MOST_WISHES + depth // _STEPS + _AT_ONCE)

    @contextlib.contextmanager
    def anew(self) -> Iterator[None]:
        code = self.code
        code.b.store(self.space.value, self.next)
        code.b.store(self.space.value, self.end)
        yield
        end = code.int(code.b.load(self.end))
        with code.count(0, self.slack, _AT_ONCE) as i:  # tiles go on past the end
            code.write(end + i * 8, code.spread(self.space.value, _AT_ONCE))

    def add(self, lines: Lines) -> None:
        code, b, kind, runs = (
            self.code,
            self.code.b,
            lines.kind,
            (lines.length + LANES - 1) // LANES,
        )
        if kind.runs:
            step, each = code.int(lines.step), (runs + kind.runs - 1) // kind.runs
        else:
            skew = code.choose(((lines.start | lines.line) % CACHE_LINE).equals(0), 0, 1)
            each = (runs * kind.run_bytes + CACHE_LINE - 1) // CACHE_LINE + skew
            step = code.int(CACHE_LINE)
        end = code.int(b.load(self.end))
        count = code.least(lines.height, (self.space + 8 * _MOST_WISHES - end) // (each * 8 + 8))
        offsets = code.gather([(step * i).value for i in range(_AT_ONCE)])
        with code.count(0, count) as line, code.count(0, each, _AT_ONCE) as i:
            first = code.spread((lines.start_of(code, line) + i * step).value, _AT_ONCE)
            code.write(end + (line * each + i) * 8, b.add(first, offsets))
        b.store((end + count * each * 8).value, self.end)

    def take(self, depth: Int) -> Int:
        first, end = (self.code.int(self.code.b.load(slot)) for slot in (self.next, self.end))
        self.code.b.store(self.code.least(first + depth // _STEPS * 8, end).value, self.next)
        return first


def multiply(
    code: Code, left: Grid | Rows, right: Grid, depth: Int, shape: tuple[int, int],
    wishes: Wishes | None = None,
) -> Sums:  # fmt: skip
    """The first `shape` rows and vectors of `left @ right`. `right` must be dense across."""
    sums = [[code.variable(code.zeros) for _ in range(shape[1])] for _ in range(shape[0])]
    counter, wanted = code.variable(I64(0)), wishes.take(depth) if wishes else None
    for steps in (_STEPS, 1):
        with code.loop(counter, depth.value, steps) as index:
            first = code.int(index)
            if wanted is not None and steps > 1:
                code.prefetch(code.integer(wanted + first * (8 // _STEPS)))
            terms = right.moved(first)
            for step in range(steps):
                line = [code.read(terms.at(step, i * LANES), VECTOR) for i in range(shape[1])]
                for row, totals in enumerate(sums):
                    factor = code.spread(code.read(left.at(row, first + step), F32))
                    for total, term in zip(totals, line, strict=True):
                        code.add_product(total, factor, term)
    return [[code.b.load(total) for total in totals] for totals in sums]


def cells(sums: Sums) -> Iterator[tuple[int, int, ir.Value]]:
    """Each vector, after its row and its first column."""
    for row, vectors in enumerate(sums):
        for i, vector in enumerate(vectors):
            yield row, i * LANES, vector


def store(code: Code, grid: Grid, sums: Sums) -> None:
    for row, column, vector in cells(sums):
        code.write(grid.at(row, column), vector)


def add(code: Code, grid: Grid, sums: Sums, factors: Int | None = None) -> None:
    """What the grid holds may first be multiplied by a row of `factors`."""
    for row, column, vector in cells(sums):
        total, earlier = code.variable(vector), code.read(grid.at(row, column), VECTOR)
        if factors is None:
            code.b.store(code.b.fadd(earlier, vector), total)
        else:
            code.add_product(total, earlier, code.read(factors + column * 4, VECTOR))
        code.write(grid.at(row, column), code.b.load(total))
