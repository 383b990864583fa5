"""A CPU kernel that passes over each row several times, while the row is in the cache.

A node's stage counts the reductions that must finish before it. Nodes that are the same along the
row are computed once, between the passes.
"""

import math
from collections.abc import Sequence

from llvmlite import ir

from torch_npu._kernels.cpu_loops import CACHE_LINE, CpuLowering
from torch_npu._kernels.emitter import F32, I64
from torch_npu._kernels.spec import Role, Step

_REDUCTIONS = ("row_sum", "row_max")


class RowLowering(CpuLowering):
    def run_row(self, addresses: Sequence[ir.Value], length: ir.Value) -> None:
        graph, ports = self.spec.graph, self.spec.ports
        stages, varies = self.classify()
        outputs = list(zip(self.outputs(Role.OUTPUT, Role.SUM), graph.results, strict=True))
        self.known: dict[int, ir.Value] = {}  # by node, with one lane
        self.length = length
        fetching = int(any(stage and moves for stage, moves in zip(stages, varies, strict=True)))
        for stage in range(max(stages) + 1):
            for position in range(len(graph.nodes)):
                if stages[position] == stage and not varies[position]:
                    self.value_of(position, self.known, addresses, 1)
            due = [(port, node) for port, node in outputs if stages[node] == stage]
            stores = [(i, node) for i, node in due if varies[node] or ports[i].step != Step.NONE]
            reductions = [
                position
                for position, node in enumerate(graph.nodes)
                if node.operation in _REDUCTIONS and stages[position] == stage + 1
            ]
            if stores or reductions:
                self.run_pass(addresses, stores, reductions, prefetches=stage == fetching)
            for port, position in due:
                if (port, position) not in stores:
                    self.write(port, addresses[port], self.known[position])
                if graph.nodes[position].operation == "except_at":
                    _, index, special = graph.nodes[position].arguments
                    inside, moved = self.at_place(addresses, index)
                    with self.b.if_then(inside):
                        self.store(port, moved[port], self.known[special])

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
                collapses = reduces or node.operation == "row_at"
                varies.append(not collapses and any(varies[i] for i in node.arguments))
            assert not (node.operation == "require" and varies[-1]), "require whole rows only"
        return stages, varies

    def write(self, port: int, address: ir.Value, value: ir.Value) -> None:
        write = self.add_to_sum if self.spec.ports[port].role == Role.SUM else self.store
        write(port, address, value)

    def at_place(self, first: Sequence[ir.Value], index: int) -> tuple[ir.Value, list[ir.Value]]:
        """Whether the int64 node `index` lies inside the row, and addresses that always do."""
        (place,) = self.scatter(self.known[index])
        inside = self.b.icmp_unsigned("<", place, self.length)
        return inside, self.moved(first, self.spec.rank, self.b.select(inside, place, I64(0)))

    def value_of(
        self, position: int, values: dict[int, ir.Value], addresses: Sequence[ir.Value], lanes: int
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
        elif node.operation == "row_at":
            source, index = node.arguments
            value = self.value_of(source, {}, self.at_place(addresses, index)[1], 1)
        elif node.operation == "except_at":
            value = self.value_of(node.arguments[0], values, addresses, lanes)
        else:
            arguments = [self.value_of(i, values, addresses, lanes) for i in node.arguments]
            operand = nodes[node.arguments[-1]].dtype if node.arguments else node.dtype
            value = self.lower(node, arguments, operand, lanes)
        values[position] = value
        return value

    def run_pass(
        self,
        first: Sequence[ir.Value],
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
            with self.loop(counter, self.length, lanes) as column:
                addresses, values = self.moved(first, rank, column), dict[int, ir.Value]()
                if prefetches and rank and lanes == self.spec.lanes:
                    self.prefetch_row(self.moved(addresses, rank - 1, I64(1)), lanes)
                wanted = [
                    *(node for _, node in stores),
                    *(nodes[p].arguments[0] for p in reductions),
                ]
                for position in wanted:  # every load comes before any store
                    self.value_of(position, values, addresses, lanes)
                for port, position in stores:
                    self.write(port, addresses[port], values[position])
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

    def prefetch_row(self, addresses: Sequence[ir.Value], lanes: int) -> None:
        """The next row is fetched in the second pass, when memory is idle, or in the only one."""
        for index in self.outputs(Role.INPUT):
            port = self.spec.ports[index]
            for offset in range(
                0, lanes * port.dtype.itemsize * (port.step == Step.UNIT), CACHE_LINE
            ):
                self.prefetch(self.b.add(addresses[index], I64(offset)))
