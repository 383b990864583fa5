"""A CPU kernel that copies between operands that are dense along different loops."""

from collections.abc import Sequence

from llvmlite import ir

from torch_npu._kernels.cpu_loops import CpuLowering
from torch_npu._kernels.emitter import I64, SHUFFLED_BYTES


class TransposeLowering(CpuLowering):
    tail_lanes = (8, 4, 1)

    def process(self, addresses: Sequence[ir.Value], lanes: int) -> None:
        b, dim = self.b, self.spec.rank + 1
        side = min(lanes, SHUFFLED_BYTES // self.spec.ports[0].dtype.itemsize)
        counter = self.variable(I64(0))
        for levels in sorted({side, 1}, reverse=True):
            with self.loop(counter, self.words.sizes[dim], levels) as level:
                source, target = self.moved(addresses, dim, level)
                for vector in self.load_transposed(self.lane_pointers(0, source, lanes), levels):
                    self.store(1, target, vector)
                    target = b.add(target, self.words.strides[1][dim])
