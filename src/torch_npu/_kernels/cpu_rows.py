"""A CPU kernel that passes over each row several times, while the row is in the cache.

A node's stage counts the reductions that must finish before it. Nodes that are the same along the
row are computed once, between the passes.
"""

import math
from collections.abc import Sequence

from llvmlite import ir

from torch_npu._kernels.cpu_loops import CACHE_LINE, CpuLowering
from torch_npu._kernels.lowering import F32, I32, I64
from torch_npu._kernels.spec import Role, Step

_REDUCTIONS = ("row_sum", "row_max")


class RowLowering(CpuLowering):
    def run_row(self, addresses: Sequence[ir.Value], length: ir.Value) -> None:
        graph = self.spec.graph
        stages, varies = self.classify()
        outputs = list(zip(self.outputs(Role.OUTPUT), graph.results, strict=True))
        self.known: dict[int, ir.Value] = {}  # by node, with one lane
        for stage in range(max(stages) + 1):
            for position in range(len(graph.nodes)):
                if stages[position] == stage and not varies[position]:
                    self.value_of(position, self.known, addresses, I64(0), 1)
            stores = [(port, node) for port, node in outputs if stages[node] == stage]
            for port, node in stores:
                if not varies[node]:
                    self.store(port, addresses[port], self.known[node])
            stores = [(port, node) for port, node in stores if varies[node]]
            reductions = [
                position
                for position, node in enumerate(graph.nodes)
                if node.operation in _REDUCTIONS and stages[position] == stage + 1
            ]
            if stores or reductions:
                self.run_pass(addresses, length, stores, reductions, prefetches=stage == 1)

    def classify(self) -> tuple[list[int], list[bool]]:
        """Each node's stage, and whether it varies along the row."""
        stages: list[int] = []
        varies: list[bool] = []
        for node in self.spec.graph.nodes:
            reduces = node.operation in _REDUCTIONS
            stages.append(max((stages[i] for i in node.arguments), default=0) + reduces)
            if node.operation == "input":
                varies.append(self.spec.ports[int(node.literal or 0)].step != Step.NONE)
            else:
                moves = node.operation == "column" or any(varies[i] for i in node.arguments)
                varies.append(moves and not reduces)
            assert not (node.operation == "require" and varies[-1]), "require whole rows only"
        return stages, varies

    def value_of(
        self,
        position: int,
        values: dict[int, ir.Value],
        addresses: Sequence[ir.Value],
        column: ir.Value,
        lanes: int,
    ) -> ir.Value:
        if position in values:
            return values[position]
        nodes = self.spec.graph.nodes
        node = nodes[position]
        if position in self.known:
            value = self.shuffle(self.known[position], [0] * lanes)
        elif node.operation == "input":
            port = int(node.literal or 0)
            value = self.load(port, addresses[port], lanes)
        elif node.operation == "column":
            first = self.shuffle(self.gather([self.b.trunc(column, I32)]), [0] * lanes)
            value = self.b.add(first, ir.Constant(first.type, list(range(lanes))))
        else:
            arguments = [self.value_of(i, values, addresses, column, lanes) for i in node.arguments]
            operand = nodes[node.arguments[-1]].dtype if node.arguments else node.dtype
            value = self.lower(node, arguments, operand, lanes)
        values[position] = value
        return value

    def run_pass(
        self,
        first: Sequence[ir.Value],
        length: ir.Value,
        stores: Sequence[tuple[int, int]],
        reductions: Sequence[int],
        prefetches: bool,
    ) -> None:
        b, nodes, rank = self.b, self.spec.graph.nodes, self.spec.rank
        sums = {p: self.new_row_sum() for p in reductions if nodes[p].operation == "row_sum"}
        lowest = self.constant(ir.VectorType(F32, self.spec.lanes), -math.inf)
        maxima = {p: self.variable(lowest) for p in reductions if p not in sums}
        counter = self.variable(I64(0))
        for lanes in self.widths():
            with self.loop(counter, length, lanes) as column:
                addresses, values = self.moved(first, rank, column), dict[int, ir.Value]()
                if prefetches and rank and lanes == self.spec.lanes:
                    self.prefetch_row(self.moved(addresses, rank - 1, I64(1)), lanes)
                wanted = [
                    *(node for _, node in stores),
                    *(nodes[p].arguments[0] for p in reductions),
                ]
                for position in wanted:  # every load comes before any store
                    self.value_of(position, values, addresses, column, lanes)
                for port, position in stores:
                    self.store(port, addresses[port], values[position])
                for position, slot in sums.items():
                    self.add_to_row_sum(slot, values[nodes[position].arguments[0]])
                for position, slot in maxima.items():
                    repeats = [lane % lanes for lane in range(self.spec.lanes)]
                    candidates = self.shuffle(values[nodes[position].arguments[0]], repeats)
                    b.store(self.larger(candidates, b.load(slot)), slot)
        for position, slot in sums.items():
            self.known[position] = self.convert("fptrunc", self.fold(b.load(slot), 1), F32)
        for position, slot in maxima.items():
            self.known[position] = self.fold(b.load(slot), 1, self.larger)

    def larger(self, new: ir.Value, old: ir.Value) -> ir.Value:
        return self.b.select(self.b.fcmp_ordered(">", new, old), new, old)

    def prefetch_row(self, addresses: Sequence[ir.Value], lanes: int) -> None:
        """Memory would stand idle during the second pass, so the next row is fetched then."""
        for index in self.outputs(Role.INPUT):
            port = self.spec.ports[index]
            for offset in range(
                0, lanes * port.dtype.itemsize * (port.step == Step.UNIT), CACHE_LINE
            ):
                self.prefetch(self.b.add(addresses[index], I64(offset)))
