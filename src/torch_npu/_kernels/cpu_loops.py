"""The loops of a CPU kernel: `void kernel(int64 *words, int64 first_task, int64 end_task)`."""

from collections.abc import Sequence

import torch
from llvmlite import binding, ir

from torch_npu._kernels.lowering import F32, F64, I16, I32, I64, Lowering, optimised
from torch_npu._kernels.spec import Port, Role, Spec, Step, Words

_SUM_LANES = 8


def object_code(spec: Spec, processor: str | None = None) -> bytes:
    """Compile for this machine, or for the processor with that LLVM name."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = "" if processor else binding.get_host_cpu_features().flatten()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        processor or binding.get_host_cpu_name(), features, opt=3, reloc="pic", codemodel="small"
    )
    x86 = machine.triple.startswith("x86")
    signature = ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64, I64])
    function = ir.Function(ir.Module(), signature, "kernel")
    _CpuLowering(spec, function, converts_float16=not x86 or "+f16c" in features).build()
    return machine.emit_object(optimised(function.module, machine))


class _CpuLowering(Lowering):
    def __init__(self, spec: Spec, function: ir.Function, converts_float16: bool) -> None:
        super().__init__(spec, function)
        self.converts_float16 = converts_float16
        self.row_sums: dict[int, ir.Value] = {}

    def build(self) -> None:
        b, spec = self.b, self.spec
        array, first_task, end_task = b.function.args
        words = (b.load(b.gep(array, [I64(i)])) for i in range(spec.word_count))
        self.words = Words.parse(spec, words)
        with self.loop(self.variable(first_task), end_task, 1) as task:
            start = b.mul(task, self.words.share)
            end = self.smaller(b.add(start, self.words.share), self.words.count)
            self.run_task(self.moved(self.words.addresses, spec.rank + 2, task), start, end)
        if spec.streaming:
            b.fence("seq_cst")
        b.ret_void()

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
        zeros = self.constant(ir.VectorType(F64, _SUM_LANES), 0)
        still = [i for i in self.outputs(Role.SUM) if spec.ports[i].step == Step.NONE]
        self.row_sums = {index: self.variable(zeros) for index in still}
        column = self.variable(I64(0))
        for lanes in sorted({spec.lanes, 8, 1}, reverse=True):
            with self.loop(column, length, lanes) as index:
                self.process(self.moved(addresses, spec.rank, index), lanes)
        for index, partial in self.row_sums.items():
            self.accumulate(index, addresses[index], self.fold(b.load(partial), 1))

    def add_to_sum(self, index: int, address: ir.Value, value: ir.Value) -> None:
        if index not in self.row_sums:
            self.accumulate(index, address, self.convert("fpext", value, F64))
            return
        b, slot = self.b, self.row_sums[index]
        wide = self.convert("fpext", self.fold(value, _SUM_LANES), F64)
        if wide.type.count == 1:
            wide = self.gather([*self.scatter(wide), *[F64(0)] * (_SUM_LANES - 1)])
        b.store(b.fadd(b.load(slot), wide), slot)

    def accumulate(self, index: int, address: ir.Value, value: ir.Value) -> None:
        self.store(index, address, self.b.fadd(self.load(index, address, value.type.count), value))

    def alignment(self, port: Port, lanes: int) -> int:
        if self.spec.streaming and port.role == Role.OUTPUT:
            return min(32, lanes * port.dtype.itemsize)
        return port.dtype.itemsize

    # Without F16C, LLVM would call conversion routines that no library here provides.

    def widen(self, bits: ir.Value, dtype: torch.dtype) -> ir.Value:
        if self.converts_float16 or dtype != torch.float16:
            return super().widen(bits, dtype)
        b, wide = self.b, self.convert("zext", bits, I32)

        def number(value: int) -> ir.Value:
            return self.constant(wide.type, value)

        magnitude = b.shl(b.and_(wide, number(0x7FFF)), number(13))
        unscaled = self.convert("bitcast", magnitude, F32)
        finite = b.fmul(unscaled, self.constant(unscaled.type, 2.0**112))
        is_special = b.icmp_unsigned(">=", magnitude, number(0x7C00 << 13))
        unsigned = b.select(
            is_special, b.or_(magnitude, number(0x7F800000)), self.convert("bitcast", finite, I32)
        )
        sign = b.shl(b.and_(wide, number(0x8000)), number(16))
        return self.convert("bitcast", b.or_(unsigned, sign), F32)

    def narrow(self, value: ir.Value, dtype: torch.dtype) -> ir.Value:
        if self.converts_float16 or dtype != torch.float16:
            return super().narrow(value, dtype)
        b, bits = self.b, self.convert("bitcast", value, I32)

        def number(value: int) -> ir.Value:
            return self.constant(bits.type, value)

        def below(limit: int) -> ir.Value:
            return b.icmp_unsigned("<", magnitude, number(limit))

        magnitude = b.and_(bits, number(0x7FFFFFFF))
        # Adding 0.5 makes the floating-point unit round to a multiple of the least subnormal.
        aligned = b.fadd(self.convert("bitcast", magnitude, F32), self.constant(value.type, 0.5))
        subnormal = b.sub(self.convert("bitcast", aligned, I32), number(126 << 23))
        odd = b.and_(b.lshr(magnitude, number(13)), number(1))
        normal = b.lshr(b.add(b.add(magnitude, number(0xFFF - (112 << 23))), odd), number(13))
        special = b.select(below(0x7F800001), number(0x7C00), number(0x7E00))
        unsigned = b.select(
            below(113 << 23), subnormal, b.select(below(143 << 23), normal, special)
        )
        sign = b.and_(b.lshr(bits, number(16)), number(0x8000))
        return self.convert("trunc", b.or_(unsigned, sign), I16)
