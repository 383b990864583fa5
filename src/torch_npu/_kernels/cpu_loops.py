"""The loops of a CPU kernel that maps a formula over its operands."""

from collections.abc import Sequence

import torch
from llvmlite import ir

from torch_npu._kernels.emitter import F64, I16, I32, I64, CpuEmitter
from torch_npu._kernels.lowering import Lowering
from torch_npu._kernels.spec import Kind, Port, Role, Spec, Step, Words

CACHE_LINE = 64  # bytes
_SUM_LANES = 8
_BYTES_AHEAD = 2048


class CpuLowering(Lowering, CpuEmitter):
    tail_lanes: tuple[int, ...] = (8, 1)

    def __init__(self, spec: Spec, function: ir.Function, converts_float16: bool) -> None:
        super().__init__(spec, function)
        self.converts_float16 = converts_float16
        self.row_sums: dict[int, ir.Value] = {}

    def build(self) -> None:
        b, spec = self.b, self.spec
        array, first_task, end_task = b.function.args
        words = (b.load(b.gep(array, [I64(i)])) for i in range(spec.word_count))
        self.words = Words.parse(spec, words)
        self.run_tasks(first_task, end_task)
        if spec.streaming:
            b.fence("seq_cst")
        b.ret_void()

    def run_tasks(self, first: ir.Value, last: ir.Value) -> None:
        b, words = self.b, self.words
        with self.loop(self.variable(first), last, 1) as task:
            start = b.mul(task, words.share)
            end = self.smaller(b.add(start, words.share), words.count)
            self.run_task(self.moved(words.addresses, self.spec.rank + 2, task), start, end)

    def smaller(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.call("llvm.smin.i64", I64, a, b)

    def run_task(self, addresses: Sequence[ir.Value], start: ir.Value, end: ir.Value) -> None:
        """Take runs of whole rows where there are any, so that a short row costs no division."""
        b, rank, sizes = self.b, self.spec.rank, self.words.sizes
        position = self.variable(start)
        with self.loop(position, end, 0) as index:
            row, column = b.udiv(index, sizes[rank]), b.urem(index, sizes[rank])
            length = self.smaller(b.sub(sizes[rank], column), b.sub(end, index))
            first = self.moved(self.at_row(addresses, row), rank, column)
            rows = I64(1)
            if rank:
                before_wrap = b.sub(sizes[rank - 1], b.urem(row, sizes[rank - 1]))
                run = self.smaller(b.udiv(b.sub(end, index), sizes[rank]), before_wrap)
                rows = b.select(b.icmp_signed("==", length, sizes[rank]), run, rows)
            with self.loop(self.variable(I64(0)), rows, 1) as offset:
                self.run_row(self.moved(first, rank - 1, offset) if rank else first, length)
            b.store(b.add(index, b.mul(rows, length)), position)

    def run_row(self, addresses: Sequence[ir.Value], length: ir.Value) -> None:
        b, spec = self.b, self.spec
        still = [i for i in self.outputs(Role.SUM) if spec.ports[i].step == Step.NONE]
        self.row_sums = {index: self.new_row_sum() for index in still}
        if spec.kind == Kind.SHORT:
            self.process(addresses, spec.lanes)
        else:
            column = self.variable(I64(0))
            for lanes in self.widths():
                with self.loop(column, length, lanes) as index:
                    self.process(self.moved(addresses, spec.rank, index), lanes)
        for index, partial in self.row_sums.items():
            self.accumulate(index, addresses[index], self.fold(b.load(partial), 1))

    def load_inputs(self, addresses: Sequence[ir.Value], lanes: int) -> dict[int, ir.Value]:
        """The processor's own prefetcher stops at each page, and lags behind a long formula."""
        b, spec, depth = self.b, self.spec, self.spec.rank + 1
        for index in (
            self.outputs(Role.INPUT) if (spec.kind, lanes) == (Kind.MAP, spec.lanes) else ()
        ):
            port, ahead = spec.ports[index], I64(_BYTES_AHEAD)
            if spec.deep:
                ahead = b.mul(self.words.sizes[depth], self.words.strides[index][depth])
            for offset in range(
                0, lanes * port.dtype.itemsize * (port.step == Step.UNIT), CACHE_LINE
            ):
                self.prefetch(b.add(b.add(addresses[index], ahead), I64(offset)))
        return super().load_inputs(addresses, lanes)

    def prefetch(self, address: ir.Value) -> None:
        """Fetch a line into the cache. An address outside any buffer does no harm."""
        read, keep, data = I32(0), I32(3), I32(1)
        self.call("llvm.prefetch.p0", ir.VoidType(), self.pointer(address, I16), read, keep, data)

    def widths(self) -> list[int]:
        """The vectors with which a row is covered, from the widest down."""
        return sorted({self.spec.lanes, *self.tail_lanes}, reverse=True)

    def add_to_sum(self, index: int, address: ir.Value, value: ir.Value) -> None:
        if index in self.row_sums:
            self.add_to_row_sum(self.row_sums[index], value)
        else:
            self.accumulate(index, address, self.convert("fpext", value, F64))

    def new_row_sum(self) -> ir.Value:
        return self.variable(self.constant(ir.VectorType(F64, _SUM_LANES), 0))

    def add_to_row_sum(self, slot: ir.Value, value: ir.Value) -> None:
        lanes = max(_SUM_LANES, 1 << (value.type.count - 1).bit_length())
        wide = self.convert("fpext", self.fold(self.padded(value, lanes), _SUM_LANES), F64)
        self.b.store(self.b.fadd(self.b.load(slot), wide), slot)

    def accumulate(self, index: int, address: ir.Value, value: ir.Value) -> None:
        self.store(index, address, self.b.fadd(self.load(index, address, value.type.count), value))

    def alignment(self, port: Port, lanes: int) -> int:
        if self.streams(port, lanes):
            return min(CACHE_LINE, lanes * port.dtype.itemsize)
        return port.dtype.itemsize

    def nans_have_low_bits(self) -> bool:
        """A CPU passes an input's NaN on, or makes one with an empty payload."""
        inputs = (self.spec.ports[index] for index in self.outputs(Role.INPUT, Role.SCALAR))
        return any(port.dtype.is_floating_point and port.dtype != torch.bfloat16 for port in inputs)
