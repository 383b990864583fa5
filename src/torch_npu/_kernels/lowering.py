"""Lowers a traced formula to LLVM vector instructions. The CPU and the GPU share this."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from llvmlite import binding, ir

from torch_npu._kernels.spec import Port, Role, Spec, Step, Words
from torch_npu._kernels.tracing import Node

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
_INTEGER_OPERATIONS = {"+": "add", "-": "sub", "*": "mul", "<<": "shl", ">>": "ashr", "&": "and_"}
_FLOAT_OPERATIONS = {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv", "negate": "fneg"}


def element_type(dtype: torch.dtype) -> ir.Type:
    """Half-precision values are loaded as their bits."""
    if dtype in (torch.float32, torch.float64):
        return F32 if dtype == torch.float32 else F64
    return ir.IntType(1 if dtype == torch.bool else 8 * dtype.itemsize)


def optimised(module: ir.Module, machine: binding.TargetMachine) -> binding.ModuleRef:
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return parsed


class Lowering:
    """Builds one kernel. Every value is a vector, and a vector of one lane serves the tails."""

    address_space = 0

    def __init__(self, spec: Spec, function: ir.Function) -> None:
        self.spec = spec
        self.module = function.module
        self.entry = ir.IRBuilder(function.append_basic_block())
        self.b = ir.IRBuilder(function.append_basic_block())
        self.entry.position_before(self.entry.branch(self.b.block))
        self.words: Words[ir.Value]

    # What a target decides.

    def alignment(self, port: Port, lanes: int) -> int:
        raise NotImplementedError

    def add_to_sum(self, index: int, address: ir.Value, value: ir.Value) -> None:
        raise NotImplementedError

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

    def moved(self, addresses: Sequence[ir.Value], dim: int, count: ir.Value) -> list[ir.Value]:
        """Each port's address, `count` steps along loop `dim`."""
        result = []
        for port, address, strides in zip(
            self.spec.ports, addresses, self.words.strides, strict=True
        ):
            stride = strides[dim]
            if dim == self.spec.rank and port.step != Step.ANY:
                stride = I64(port.dtype.itemsize if port.step == Step.UNIT else 0)
            scalar = port.role == Role.SCALAR
            result.append(address if scalar else self.b.add(address, self.b.mul(stride, count)))
        return result

    def at_row(self, addresses: Sequence[ir.Value], row: ir.Value) -> Sequence[ir.Value]:
        """Each port's address at the start of an inner loop, counting over all outer loops."""
        for dim in reversed(range(self.spec.rank)):
            size = self.words.sizes[dim]
            addresses = self.moved(addresses, dim, self.b.urem(row, size) if dim else row)
            row = self.b.udiv(row, size)
        return addresses

    @staticmethod
    def constant(like: ir.VectorType, value: Any) -> ir.Value:
        return ir.Constant(like, [like.element(value)] * like.count)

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

    def convert(self, how: str, vector: ir.Value, element: ir.Type) -> ir.Value:
        return getattr(self.b, how)(vector, ir.VectorType(element, vector.type.count))

    # Memory.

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

    def lane_pointers(self, index: int, address: ir.Value, lanes: int) -> list[ir.Value]:
        stride = self.words.strides[index][self.spec.rank]
        element = element_type(self.spec.ports[index].dtype)
        offsets = (self.b.mul(stride, I64(lane)) for lane in range(lanes))
        return [self.pointer(self.b.add(address, offset), element) for offset in offsets]

    def load(self, index: int, address: ir.Value, lanes: int) -> ir.Value:
        b, port = self.b, self.spec.ports[index]
        element = element_type(port.dtype)
        if port.role == Role.SCALAR:
            bits = b.trunc(address, ir.IntType(8 * port.dtype.itemsize))
            value = self.gather([b.bitcast(bits, element)])
        elif port.step == Step.UNIT:
            pointer = self.pointer(address, ir.VectorType(element, lanes))
            value = b.load(pointer, align=self.alignment(port, lanes))
        else:
            count = lanes if port.step == Step.ANY else 1
            value = self.gather([b.load(p) for p in self.lane_pointers(index, address, count)])
        if port.dtype in (torch.float16, torch.bfloat16):
            value = self.widen(value, port.dtype)
        return value if value.type.count == lanes else self.shuffle(value, [0] * lanes)

    def streams(self, port: Port, lanes: int) -> bool:
        return (
            self.spec.streaming and port.role == Role.OUTPUT and lanes * port.dtype.itemsize >= 16
        )

    def store(self, index: int, address: ir.Value, value: ir.Value) -> None:
        port = self.spec.ports[index]
        value = self.padded(value, port.padded_to)
        lanes = value.type.count
        if value.type.element == F64 and port.dtype != torch.float64:
            value = self.convert("fptrunc", value, F32)
        if port.dtype in (torch.float16, torch.bfloat16):
            value = self.narrow(value, port.dtype)
        if port.step == Step.UNIT:
            pointer = self.pointer(address, value.type)
            store = self.b.store(value, pointer, align=self.alignment(port, lanes))
            if self.streams(port, lanes):
                store.set_metadata("nontemporal", self.module.add_metadata([I32(1)]))
        else:
            pointers = self.lane_pointers(index, address, lanes)
            for element, pointer in zip(self.scatter(value), pointers, strict=True):
                self.b.store(element, pointer)

    # The formula.

    def outputs(self, *roles: Role) -> list[int]:
        return [index for index, port in enumerate(self.spec.ports) if port.role in roles]

    def load_inputs(self, addresses: Sequence[ir.Value], lanes: int) -> dict[int, ir.Value]:
        return {i: self.load(i, addresses[i], lanes) for i in self.outputs(Role.INPUT, Role.SCALAR)}

    def evaluate(self, inputs: dict[int, ir.Value], lanes: int) -> dict[int, ir.Value]:
        """The value for each output port."""
        nodes, values = self.spec.graph.nodes, list[ir.Value]()
        for node in nodes:
            if node.operation == "input":
                values.append(inputs[int(node.literal or 0)])
            else:
                operand = nodes[node.arguments[-1]].dtype if node.arguments else node.dtype
                values.append(self.lower(node, [values[i] for i in node.arguments], operand, lanes))
        results = self.spec.graph.results
        return {len(inputs) + i: values[position] for i, position in enumerate(results)}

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
            case "require":
                holds = self.call(f"llvm.vector.reduce.and.v{lanes}i1", result.element, *arguments)
                with b.if_then(b.not_(holds), likely=False):
                    flag = b.add(self.words.complaints, I64(node.literal))
                    b.store(I8(1), self.pointer(flag, I8))
                return arguments[0]
        return self.special(operation, arguments)

    def process(self, addresses: Sequence[ir.Value], lanes: int) -> None:
        """Compute `lanes` neighbours in the inner loop, through the whole depth."""
        summed = self.outputs(Role.SUM, Role.TOTAL)
        if self.spec.deep:
            results = self.sum_over_depth(addresses, lanes, summed)
        else:
            results = self.finish_step(addresses, self.load_inputs(addresses, lanes), lanes)
        for index in summed:
            add = self.add_to_sum if self.spec.ports[index].role == Role.SUM else self.store
            add(index, addresses[index], results[index])

    def finish_step(
        self, addresses: Sequence[ir.Value], inputs: dict[int, ir.Value], lanes: int
    ) -> dict[int, ir.Value]:
        results = self.evaluate(inputs, lanes)
        for index in self.outputs(Role.OUTPUT):
            self.store(index, addresses[index], results[index])
        return results

    depth_batches: tuple[int, ...] = (1,)  # how many steps have their loads issued together

    def sum_over_depth(
        self, addresses: Sequence[ir.Value], lanes: int, summed: list[int]
    ) -> dict[int, ir.Value]:
        b, graph, dim = self.b, self.spec.graph, self.spec.rank + 1
        first_output = len(self.spec.ports) - len(graph.results)
        totals = {}
        for index in summed:
            dtype = graph.nodes[graph.results[index - first_output]].dtype
            totals[index] = self.variable(
                self.constant(ir.VectorType(element_type(dtype), lanes), 0)
            )
        counter = self.variable(I64(0))
        for batch in self.depth_batches:
            with self.loop(counter, self.words.sizes[dim], batch) as level:
                steps = [self.moved(addresses, dim, b.add(level, I64(i))) for i in range(batch)]
                loaded = [self.load_inputs(step, lanes) for step in steps]
                for step, inputs in zip(steps, loaded, strict=True):
                    results = self.finish_step(step, inputs, lanes)
                    for index, total in totals.items():
                        b.store(b.fadd(b.load(total), results[index]), total)
        return {index: b.load(total) for index, total in totals.items()}
