"""What a routine is written with: integers that compute, loops, and float32 vectors."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from llvmlite import ir

from torch_npu._kernels.cpu_loops import CACHE_LINE as CACHE_LINE
from torch_npu._kernels.emitter import F32, I8, I32, I64, CpuEmitter, element_type
from torch_npu._kernels.routines import LANES
from torch_npu._kernels.tracing import Formula, trace

VECTOR = ir.VectorType(F32, LANES)


def _suffix(kind: ir.VectorType) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}.p0"


def _raw(number: "Int | int") -> ir.Value:
    return number.value if isinstance(number, Int) else I64(number)


def _operation(name: str, *first: str) -> Callable[["Int", "Int | int"], Any]:
    def method(self: "Int", other: "Int | int") -> Any:
        result = getattr(self.b, name)(*first, self.value, _raw(other))
        return result if first else Int(self.b, result)

    return method


class Int:
    """An int64 in the kernel. Division is unsigned."""

    def __init__(self, b: ir.IRBuilder, value: ir.Value) -> None:
        self.b, self.value = b, value

    __add__, __sub__, __mul__ = map(_operation, ("add", "sub", "mul"))
    __floordiv__, __mod__, __and__, __rshift__ = map(_operation, ("udiv", "urem", "and_", "lshr"))
    __or__ = _operation("or_")
    __lt__, __gt__, __ge__, equals, differs = (
        _operation("icmp_signed", sign) for sign in ("<", ">", ">=", "==", "!=")
    )


class Code(CpuEmitter):
    def __init__(self, function: ir.Function, converts_float16: bool) -> None:
        super().__init__(function)
        self.converts_float16 = converts_float16
        self.zeros = self.constant(VECTOR, 0)

    def words(self, kind: Any) -> Any:
        array, indices = self.b.function.args[0], itertools.count()

        def take(kind: Any) -> Any:
            if hasattr(kind, "_fields"):
                return kind(*map(take, kind.__annotations__.values()))
            return self.int(self.b.load(self.b.gep(array, [I64(next(indices))])))

        return take(kind)

    def int(self, value: Any) -> Int:
        return Int(self.b, value if isinstance(value, ir.Value) else _raw(value))

    def tasks(self) -> contextlib.AbstractContextManager[Int]:
        return self.count(*map(self.int, self.b.function.args[1:]))

    @contextlib.contextmanager
    def count(self, start: Any, end: Any, step: Any = 1) -> Iterator[Int]:
        """As `range` does."""
        counter = self.variable(_raw(start))
        with self.loop(counter, _raw(end), 0) as index:
            yield self.int(index)
            self.b.store(self.b.add(index, _raw(step)), counter)

    def least(self, a: Any, b: Any) -> Int:
        return self.int(self.call("llvm.smin.i64", I64, _raw(a), _raw(b)))

    def most(self, a: Any, b: Any) -> Int:
        return self.int(self.call("llvm.smax.i64", I64, _raw(a), _raw(b)))

    def clamp(self, number: Any, low: Any, high: Any) -> Int:
        return self.least(self.most(number, low), high)

    @contextlib.contextmanager
    def pieces(self, start: Any, end: Any, size: Any) -> Iterator[tuple[Int, Int]]:
        """The start and the length of each."""
        with self.count(start, end, size) as index:
            yield index, self.least(self.int(end) - index, size)

    def choose(self, condition: ir.Value, yes: Any, no: Any) -> Int:
        return self.int(self.b.select(condition, _raw(yes), _raw(no)))

    def stack(self, nbytes: Any) -> Int:
        space = self.entry.alloca(I8, nbytes)
        space.align = 64
        return self.int(self.b.ptrtoint(space, I64))

    @contextlib.contextmanager
    def heap(self, *sizes: Any) -> Iterator[list[Int]]:
        """A thread's whole stack may be smaller than these, so it is only the last resort."""
        b, ends = self.b, list(itertools.accumulate(-(-n // 64) * 64 for n in sizes))
        on_heap = self.call("aligned_alloc", I8.as_pointer(), I64(64), I64(ends[-1]))
        start = self.variable(on_heap)
        with b.if_then(b.icmp_unsigned("==", on_heap, on_heap.type(None)), likely=False):
            on_stack = b.alloca(I8, ends[-1])
            on_stack.align = 64
            b.store(on_stack, start)
        yield [self.int(b.ptrtoint(b.load(start), I64)) + end for end in (0, *ends[:-1])]
        self.call("free", ir.VoidType(), on_heap)

    def read(self, address: Int, kind: ir.Type) -> ir.Value:
        return self.b.load(self.pointer(address.value, kind), align=1)

    def write(self, address: Int, value: Any) -> None:
        value = value if isinstance(value, ir.Value) else _raw(value)
        self.b.store(value, self.pointer(address.value, value.type), align=1)

    def integer(self, address: Int, dtype: torch.dtype = torch.int64) -> Int:
        return self.int(self.b.sext(self.read(address, element_type(dtype)), I64))

    def floats(self, address: Int, dtype: torch.dtype, lanes: Any = LANES) -> ir.Value:
        """int32 holds eight int4 values."""
        if dtype != torch.int32:
            bits = self.read(address, ir.VectorType(element_type(dtype), lanes))
            return self._as_floats(bits, dtype)
        packed = self.read(address, ir.VectorType(I32, lanes // 8))
        spread = self.shuffle(packed, [lane // 8 for lane in range(lanes)])
        leading = self.b.shl(
            spread, ir.Constant(spread.type, [28 - i % 8 * 4 for i in range(lanes)])
        )
        return self.convert("sitofp", self.b.ashr(leading, self.constant(spread.type, 28)), F32)

    def some_floats(self, address: Int, dtype: torch.dtype, count: Int) -> ir.Value:
        """`count` of them, and zeros after those. Nothing further is read."""
        kind = ir.VectorType(element_type(dtype), LANES)
        place, name = self.pointer(address.value, I8), f"llvm.masked.load.{_suffix(kind)}"
        bits = self.call(name, kind, place, I32(1), self.first(count), self.constant(kind, 0))
        return self._as_floats(bits, dtype)

    def put(self, address: Int, dtype: torch.dtype, vector: ir.Value, count: Any = None) -> None:
        """Round and write a vector, or only its first `count` lanes."""
        bits = vector if dtype == torch.float32 else self.narrow(vector, dtype)
        if count is None:
            return self.write(address, bits)
        place, name = self.pointer(address.value, I8), f"llvm.masked.store.{_suffix(bits.type)}"
        self.call(name, ir.VoidType(), bits, place, I32(1), self.first(count))

    def first(self, count: Int, lanes: Any = LANES) -> ir.Value:
        """A mask of the lanes below `count`."""
        places = ir.Constant(ir.VectorType(I32, lanes), list(range(lanes)))
        end = self.b.trunc(self.clamp(count, 0, lanes).value, I32)
        return self.b.icmp_signed("<", places, self.spread(end, lanes))

    def _as_floats(self, bits: ir.Value, dtype: torch.dtype) -> ir.Value:
        if dtype == torch.int8:
            return self.convert("sitofp", bits, F32)
        return bits if dtype == torch.float32 else self.widen(bits, dtype)

    def as_float(self, bits: Int) -> ir.Value:
        return self.b.bitcast(self.b.trunc(bits.value, I32), F32)

    def spread(self, number: ir.Value, lanes: Any = LANES) -> ir.Value:
        return self.shuffle(self.gather([number]), [0] * lanes)

    def add_product(self, total: ir.Value, a: ir.Value, b: ir.Value) -> None:
        """`total` is a variable."""
        name = f"llvm.fmuladd.v{a.type.count}f32"
        self.b.store(self.call(name, a.type, a, b, self.b.load(total)), total)

    def sums(self, vectors: Sequence[ir.Value]) -> list[ir.Value]:
        """Each vector's sum. Pairs are halved together, which takes few shuffles."""
        evens, odds = range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)
        parts, zeros = list(vectors), self.constant(vectors[0].type, 0)
        add = self.b.fadd if zeros.type == VECTOR else self.b.add
        for _ in range(LANES.bit_length() - 1):
            pairs = itertools.zip_longest(parts[::2], parts[1::2], fillvalue=zeros)
            parts = [add(self.shuffle(a, evens, b), self.shuffle(a, odds, b)) for a, b in pairs]
        places = (divmod(i, LANES) for i in range(len(vectors)))
        return [self.b.extract_element(parts[part], I32(lane)) for part, lane in places]

    def apply(self, formula: Formula, vector: ir.Value) -> ir.Value:
        graph = trace(formula, (torch.float32,), False)
        return self.follow(graph, {0: vector}, vector.type.count)[0]

    def prefetch(self, address: Int, cache_level: Any = 2) -> None:
        place, keep = self.pointer(address.value, I8), I32(4 - cache_level)
        self.call("llvm.prefetch.p0", ir.VoidType(), place, I32(0), keep, I32(1))

    def copy(self, to: Int, source: Int, nbytes: Any) -> None:
        places = (self.pointer(address.value, I8) for address in (to, source))
        self.call("llvm.memmove.p0.p0.i64", ir.VoidType(), *places, _raw(nbytes), ir.IntType(1)(0))
