"""Plans: the allocations and launches that make up one call of an operator.

A planner runs once for each combination of shapes, strides, dtypes and non-tensor arguments. The
core keeps its plan and replays it with no Python, so a planner may read nothing but those.
"""

import ctypes
import dataclasses
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from torch_npu._kernels import cpu, cuda, geometry
from torch_npu._kernels.calls import Call
from torch_npu._kernels.geometry import Loop, Nest, Operand
from torch_npu._kernels.spec import Kind, Port, Role, Spec, Words
from torch_npu._kernels.tracing import Formula, Graph, Number, Value, compute_dtype, trace

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_COMPLAINTS_SLOT, NO_SLOT = -1, -2
# Among a routine's words: a byte that it sets, before any write, to leave the call to others.
DECLINED = Operand(_COMPLAINTS_SLOT, torch.bool, (), ())


class Buffer(NamedTuple):
    """A result, scratch space or a constant. Slots number the arguments, then the buffers."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    zeroed: bool = False
    constant: torch.Tensor | None = None
    blocked: bool = False  # it has the private format of the call's arguments


class Launch(NamedTuple):
    function: int
    slots: list[int]  # the address of each is added to the word in the same position
    words: list[int]
    tasks: int  # on a GPU, blocks
    threads: int


class Sum(NamedTuple):
    """An output that is summed over the dimensions along which `target` is broadcast."""

    target: Operand
    scale: float = 1.0


def _scaled(partial: Value, scale: Value) -> Value:
    return partial * scale


def _shape_and_targets(
    inputs: Sequence[Operand], outputs: Sequence[Operand | Sum]
) -> tuple[tuple[int, ...], list[Operand]]:
    targets = [output.target if isinstance(output, Sum) else output for output in outputs]
    shape = geometry.broadcast_shape(*(operand.sizes for operand in (*inputs, *targets)))
    assert shape is not None and 0 not in shape, "planners leave such calls to ATen"
    return shape, targets


@dataclasses.dataclass
class Plan:
    device: torch.device  # the engine's
    argument_count: int
    buffers: list[Buffer] = dataclasses.field(default_factory=list)
    launches: list[Launch] = dataclasses.field(default_factory=list)
    results: list[int] = dataclasses.field(default_factory=list)
    complaints: list[str] = dataclasses.field(default_factory=list)
    blocking: Any = None  # for a planner that reads private formats itself: which, and their layout
    wants_contiguous: bool = False  # as on the chip: any other result is copied afterwards

    def _add(self, buffer: Buffer) -> Operand:
        self.buffers.append(buffer)
        slot = self.argument_count + len(self.buffers) - 1
        return Operand(slot, buffer.dtype, buffer.sizes, buffer.strides, fresh=True)

    def empty(self, shape: Sequence[int], dtype: torch.dtype, *models: Operand) -> Operand:
        """A new tensor, with its dimensions in the order that `models` have in memory."""
        strides = geometry.dense_strides(shape, geometry.memory_order(shape, models))
        return self.empty_strided(shape, strides, dtype)

    def empty_strided(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
    ) -> Operand:
        """The strides must be dense."""
        return self._add(Buffer(tuple(shape), tuple(strides), dtype))

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Operand:
        """Contiguous scratch space, which cannot be a result."""
        return self._add(Buffer(tuple(shape), geometry.dense_strides(shape), dtype, zeroed=True))

    def constant(self, values: Sequence[float], dtype: torch.dtype = torch.float32) -> Operand:
        table = torch.tensor(values, dtype=dtype, device=self.device)
        return self._add(Buffer((len(values),), (1,), table.dtype, constant=table))

    @staticmethod
    def scalar(value: Number, dtype: torch.dtype) -> Operand:
        """A number that the formula sees in the type in which it computes `dtype`."""
        dtype = compute_dtype(dtype)
        if dtype.is_floating_point:
            real = ctypes.c_float(value) if dtype == torch.float32 else ctypes.c_double(value)
            value = int.from_bytes(real, sys.byteorder, signed=True)
        return Operand(NO_SLOT, dtype, (), (), int(value), Role.SCALAR)

    def map(
        self,
        formula: Formula,
        inputs: Sequence[Operand],
        outputs: Sequence[Operand | Sum],
        walk: Operand | None = None,
    ) -> None:
        """Apply `formula` to every element. All operands broadcast together.

        Memory is visited in the order of `walk`, or else of the first operand with no broadcast.
        """
        shape, targets = _shape_and_targets(inputs, outputs)
        order = geometry.memory_order(shape, [walk] if walk else [*targets, *inputs])
        rounds = all(target.dtype in (torch.float16, torch.bfloat16) for target in targets)
        graph = trace(formula, tuple(o.dtype for o in inputs), rounds and self.on_gpu)
        written = self._written(outputs, shape, order)
        self._run(graph, self._nests(shape, order, [*inputs, *written]), outputs, written)

    def map_rows(
        self,
        formula: Formula,
        inputs: Sequence[Operand],
        outputs: Sequence[Operand | Sum],
        rank: int = 1,
    ) -> bool:
        """Like `map`, for a formula with reductions over the last `rank` dimensions.

        Each row is read from memory once. False if that cannot be done, and the plan is then of no
        use: on a GPU, or where those dimensions do not merge into one loop.
        """
        shape, _ = _shape_and_targets(inputs, outputs)
        dims = range(len(shape))
        written = self._written(outputs, shape, dims)
        row = geometry.nest_over(shape, dims[-rank:], [*inputs, *written])
        if self.on_gpu or row.outer:
            return False
        rows = tuple(geometry.merged_loops(shape, dims[:-rank], row.operands))
        graph = trace(formula, tuple(operand.dtype for operand in inputs), False)
        self._run(graph, [row._replace(outer=rows, kind=Kind.ROWS)], outputs, written)
        return True

    def _written(
        self, outputs: Sequence[Operand | Sum], shape: Sequence[int], order: Sequence[int]
    ) -> list[Operand]:
        return [
            self._partial_sums(output.target, shape, order)
            if isinstance(output, Sum)
            else replace(output, role=Role.OUTPUT)
            for output in outputs
        ]

    def _run(
        self,
        graph: Graph,
        nests: Sequence[Nest],
        outputs: Sequence[Operand | Sum],
        written: Sequence[Operand],
    ) -> None:
        self.complaints += graph.complaints
        copies = max(self._engine.copies_of_sums(part) for part in nests)
        for partial in written:
            if partial.role == Role.SUM:
                size = copies * partial.copy_stride
                self.buffers[partial.slot - self.argument_count] = Buffer(
                    (size,), (1,), torch.float64, zeroed=True
                )
        for part in nests:
            self.launch(graph, part, copies)
        for output, partial in zip(outputs, written, strict=True):
            if isinstance(output, Sum):
                self._finish_sum(output, partial, copies)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def _engine(self) -> Any:
        return cuda if self.on_gpu else cpu

    def _nests(
        self, shape: Sequence[int], order: Sequence[int], operands: Sequence[Operand]
    ) -> list[Nest]:
        return geometry.deepened(geometry.nest_over(shape, order, operands), self._engine.DEPTH)

    def _partial_sums(self, target: Operand, shape: Sequence[int], order: Sequence[int]) -> Operand:
        sizes = (1,) * (len(shape) - len(target.sizes)) + target.sizes
        partial = self._add(Buffer(sizes, geometry.dense_strides(sizes, order), torch.float64))
        return replace(partial, role=Role.SUM, copy_stride=math.prod(sizes))

    def _finish_sum(self, output: Sum, partial: Operand, copies: int) -> None:
        """Add the copies up in a fixed order, scale them and round once."""
        source = replace(partial, role=Role.INPUT, copy_stride=0)
        scale, total = (
            self.scalar(output.scale, source.dtype),
            replace(output.target, role=Role.TOTAL),
        )
        order = geometry.memory_order(source.sizes, [source])
        nest = geometry.nest_over(source.sizes, order, [source, scale, total])
        nest = nest._replace(depth=Loop(copies, (partial.copy_stride, 0, 0)))
        self.launch(trace(_scaled, (source.dtype, scale.dtype), False), nest)

    def call(self, call: Call) -> None:
        """Run a routine. If it can decline, the plan may have no other complaint."""
        operands = [word if isinstance(word, Operand) else None for word in call.words]
        self.complaints = [""] if DECLINED in operands else self.complaints
        words = [
            o.offset * o.dtype.itemsize if o else word
            for o, word in zip(operands, call.words, strict=True)
        ]
        slots = [operand.slot if operand else NO_SLOT for operand in operands]
        function = cpu.load(call.routine, self.device)
        self.launches.append(Launch(function, slots, words, call.tasks, call.threads))

    def launch(self, graph: Graph, whole: Nest, copies: int = 1) -> None:
        """Run `graph` in these loops. Its complaints must be the plan's last."""
        for nest in self._engine.split(whole):
            operands, schedule = nest.operands, self._engine.schedule(graph, nest, copies)
            depth = nest.depth or Loop(1, (0,) * len(operands))
            ports = tuple(
                Port(operand.role, operand.dtype, nest.inner.step(i), operand.padded_to)
                for i, operand in enumerate(operands)
            )
            rank, deep = len(nest.outer), bool(nest.depth)
            spec = Spec(graph, ports, rank, deep, schedule.lanes, schedule.streaming, nest.kind)
            loops = [*nest.outer, nest.inner, depth]
            between = Loop(copies, tuple(o.copy_stride * (copies > 1) for o in operands))
            words = Words(
                [o.offset * (1 if o.role == Role.SCALAR else o.dtype.itemsize) for o in operands],
                len(self.complaints) - len(graph.complaints),
                schedule.share,
                nest.elements,
                [loop.size for loop in loops],
                [
                    [loop.strides[i] * operand.dtype.itemsize for loop in (*loops, between)]
                    for i, operand in enumerate(operands)
                ],
            )
            slots = [*(operand.slot for operand in operands), _COMPLAINTS_SLOT]
            function = self._engine.load(spec, self.device)
            self.launches.append(
                Launch(function, slots, words.flatten(), schedule.tasks, schedule.threads)
            )


Results = Operand | tuple[Operand | None, ...] | None
Planner = Callable[..., Results]
