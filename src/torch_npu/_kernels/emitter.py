"""Writes one LLVM function: its loops, its vectors, and the steps of a traced formula."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from llvmlite import binding, ir

from torch_npu._kernels.tracing import Graph, Node

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
SHUFFLED_BYTES = 16  # the span within which every processor interleaves in one instruction
_INTEGER_OPERATIONS = {"+": "add", "-": "sub", "*": "mul", "<<": "shl", ">>": "ashr", "&": "and_"}
_FLOAT_OPERATIONS = {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv", "negate": "fneg"}


def element_type(dtype: torch.dtype) -> ir.Type:
    """Half-precision values are loaded as their bits."""
    if dtype in (torch.float32, torch.float64):
        return F32 if dtype == torch.float32 else F64
    return ir.IntType(1 if dtype == torch.bool else 8 * dtype.itemsize)


def optimised(
    module: ir.Module, machine: binding.TargetMachine, effort: int = 2
) -> binding.ModuleRef:
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=effort)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return parsed


def shaped_like(value: ir.Value, element: ir.Type) -> ir.Type:
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType(element, value.type.count) if is_vector else element


class Splat(ir.Constant):
    """A constant vector of equal lanes. llvmlite would make and print each."""

    def __init__(self, lane: ir.Constant, count: int) -> None:
        self.type, self.constant = ir.VectorType(lane.type, count), [lane] * count

    def _get_reference(self) -> str:
        return f"splat ({self.constant[0]})"


class Emitter:
    address_space = 0

    def __init__(self, function: ir.Function) -> None:
        self.module = function.module
        self.entry = ir.IRBuilder(function.append_basic_block())
        self.b = ir.IRBuilder(function.append_basic_block())
        self.entry.position_before(self.entry.branch(self.b.block))

    # What a target decides.

    def nans_have_low_bits(self) -> bool:
        return True

    def special(self, operation: str, arguments: Sequence[ir.Value]) -> ir.Value:
        raise NotImplementedError(operation)

    # Plumbing.

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        function = self.module.globals.get(name) or ir.Function(
            self.module, ir.FunctionType(result, [a.type for a in arguments]), name
        )
        return self.b.call(function, arguments)

    def variable(self, initial: ir.Value) -> ir.Value:
        slot = self.entry.alloca(initial.type)
        self.b.store(initial, slot)
        return slot

    @contextlib.contextmanager
    def loop(self, counter: ir.Value, end: ir.Value, step: int) -> Iterator[ir.Value]:
        """Run while a whole step fits before `end`. With step 0 the body moves the counter."""
        b = self.b
        test, body, done = (b.append_basic_block() for _ in range(3))
        b.branch(test)
        b.position_at_end(test)
        index = b.load(counter)
        b.cbranch(b.icmp_signed("<", index, b.sub(end, I64(max(step - 1, 0)))), body, done)
        b.position_at_end(body)
        yield index
        if step:
            b.store(b.add(index, I64(step)), counter)
        b.branch(test)
        b.position_at_end(done)

    def pointer(self, address: ir.Value, pointee: ir.Type) -> ir.Value:
        return self.b.inttoptr(address, pointee.as_pointer(self.address_space))

    @staticmethod
    def constant(like: ir.Type, value: Any) -> ir.Value:
        if isinstance(like, ir.VectorType):
            return Splat(like.element(value), like.count)
        return like(value)

    def gather(self, elements: Sequence[ir.Value]) -> ir.Value:
        vector = ir.VectorType(elements[0].type, len(elements))(ir.Undefined)
        for lane, element in enumerate(elements):
            vector = self.b.insert_element(vector, element, I32(lane))
        return vector

    def scatter(self, vector: ir.Value) -> list[ir.Value]:
        return [self.b.extract_element(vector, I32(lane)) for lane in range(vector.type.count)]

    def shuffle(
        self, vector: ir.Value, lanes: Sequence[int], second: ir.Value | None = None
    ) -> ir.Value:
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), [I32(lane) for lane in lanes])
        return self.b.shuffle_vector(vector, vector if second is None else second, mask)

    def padded(self, vector: ir.Value, lanes: int) -> ir.Value:
        """With zeros after it, up to `lanes`."""
        count = vector.type.count
        if count >= lanes:
            return vector
        zeros = self.constant(vector.type, 0)
        return self.shuffle(vector, [min(lane, count) for lane in range(lanes)], zeros)

    def fold(self, vector: ir.Value, lanes: int, combine: Any = None) -> ir.Value:
        """Add halves pairwise, or `combine` them, until `lanes` are left."""
        while (count := vector.type.count) > lanes:
            low, high = range(count // 2), range(count // 2, count)
            vector = (combine or self.b.fadd)(self.shuffle(vector, low), self.shuffle(vector, high))
        return vector

    def larger(self, new: ir.Value, old: ir.Value) -> ir.Value:
        """A new NaN is passed over."""
        return self.b.select(self.b.fcmp_ordered(">", new, old), new, old)

    def convert(self, how: str, vector: ir.Value, element: ir.Type) -> ir.Value:
        return getattr(self.b, how)(vector, shaped_like(vector, element))

    # Numbers.

    def widen(self, bits: ir.Value, dtype: torch.dtype) -> ir.Value:
        if dtype == torch.float16:
            return self.convert("fpext", self.convert("bitcast", bits, ir.HalfType()), F32)
        wide = self.convert("zext", bits, I32)
        return self.convert("bitcast", self.b.shl(wide, self.constant(wide.type, 16)), F32)

    def narrow(self, value: ir.Value, dtype: torch.dtype) -> ir.Value:
        """Round to nearest even, and return the bits."""
        b = self.b
        if dtype == torch.float16:
            return self.convert("bitcast", self.convert("fptrunc", value, ir.HalfType()), I16)
        bits = self.convert("bitcast", value, I32)
        one, sixteen, half, nan = (self.constant(bits.type, n) for n in (1, 16, 0x7FFF, 0x7FC0))
        rounded = b.lshr(b.add(bits, b.add(b.and_(b.lshr(bits, sixteen), one), half)), sixteen)
        if self.nans_have_low_bits():  # rounding could carry those into the sign
            rounded = b.select(b.fcmp_unordered("uno", value, value), nan, rounded)
        return self.convert("trunc", rounded, I16)

    def follow(self, graph: Graph, inputs: dict[int, ir.Value], lanes: int) -> list[ir.Value]:
        """The formula's results."""
        nodes, values = graph.nodes, list[ir.Value]()
        for node in nodes:
            if node.operation == "input":
                values.append(inputs[int(node.literal or 0)])
            else:
                operand = nodes[node.arguments[-1]].dtype if node.arguments else node.dtype
                values.append(self.lower(node, [values[i] for i in node.arguments], operand, lanes))
        return [values[position] for position in graph.results]

    def lower(
        self, node: Node, arguments: list[ir.Value], operand: torch.dtype, lanes: int
    ) -> ir.Value:
        b, operation = self.b, node.operation
        result = ir.VectorType(element_type(node.dtype), lanes)
        plain = _FLOAT_OPERATIONS if operand.is_floating_point else _INTEGER_OPERATIONS
        if operation in plain:
            return getattr(b, plain[operation])(*arguments)
        match operation:
            case "constant":
                return self.constant(result, node.literal)
            case "<" | "<=" | "==" if operand.is_floating_point:
                return b.fcmp_ordered(operation, *arguments)
            case "<" | "<=" | "==":
                compare = b.icmp_signed if operand.is_signed else b.icmp_unsigned
                return compare(operation, *arguments)
            case "where":
                return b.select(*arguments)
            case "view":
                return b.bitcast(arguments[0], result)
            case "to_float":
                return b.sitofp(arguments[0], result)
            case "extend":
                return b.sext(arguments[0], result)
            case "fmuladd" | "sqrt":
                return self.call(f"llvm.{operation}.v{lanes}f32", result, *arguments)
        return self.special(operation, arguments)


class CpuEmitter(Emitter):
    converts_float16 = True  # without F16C, LLVM would call routines that no library here provides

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

    def load_transposed(self, pointers: Sequence[ir.Value], levels: int) -> list[ir.Value]:
        """A vector with a lane for each pointer, for each of the next `levels` elements.

        Squares of that side are transposed next to each other, by repeated interleaving.
        """
        b, lanes = self.b, len(pointers)
        run = ir.VectorType(pointers[0].type.pointee, levels)
        runs = [b.load(b.bitcast(pointer, run.as_pointer()), align=1) for pointer in pointers]
        vectors = [self.joined(runs[first::levels]) for first in range(levels)]
        half = levels // 2
        low = [i // levels * levels + i % levels // 2 + i % 2 * lanes for i in range(lanes)]
        for _ in range(levels.bit_length() - 1):
            vectors = [
                self.shuffle(first, [lane + shift for lane in low], second)
                for first, second in zip(vectors[:half], vectors[half:], strict=True)
                for shift in (0, half)
            ]
        return vectors

    def joined(self, vectors: Sequence[ir.Value]) -> ir.Value:
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [self.shuffle(a, range(2 * a.type.count), b) for a, b in pairs]
        return vectors[0]
