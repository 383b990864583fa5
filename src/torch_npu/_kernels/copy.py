"""The strided copy that packs and unpacks private formats."""

import itertools
from dataclasses import replace

from torch_npu._kernels import geometry
from torch_npu._kernels.geometry import Loop, Nest, Operand
from torch_npu._kernels.plan import Plan
from torch_npu._kernels.spec import LONGEST_SHORT_ROW, Kind, Role
from torch_npu._kernels.tracing import Value, trace

_SOURCE, _TARGET = 0, 1
_DEEPEST = 4096
# For each side, the bytes in one run of a tile. The packed side comes last, and so is walked
# innermost: its long strides are often powers of two, which collide in the cache.
_PACKING_RUNS = {_SOURCE: 16384, _TARGET: 256}
_UNPACKING_RUNS = {_TARGET: 4096, _SOURCE: 1024}


def same(element: Value) -> Value:
    return element


def plan_copy(plan: Plan, target: Operand, source: Operand, packs: bool) -> tuple[()] | None:
    """The last dimension holds a block's lanes, which are neighbours on the packed side."""
    if target.dtype.is_complex:
        return None
    nests = [] if plan.on_gpu else _tiles((source, replace(target, role=Role.OUTPUT)), packs)
    for nest in nests:
        plan.launch(trace(same, (source.dtype,), False), nest)
    if not nests:
        # Step through whichever dimension is nearest on either side, so that both reuse the cache.
        nearest = map(min, target.strides[:-1], source.strides[:-1])
        walk = target.view(target.sizes, [*(2 * stride for stride in nearest), 1])
        plan.map(same, [source], [target], walk)
    return ()


def _tiles(operands: tuple[Operand, Operand], packs: bool) -> list[Nest]:
    """Loops that read and write long runs on both sides. None are made if a plain map does that."""
    shape = operands[_TARGET].sizes
    order = geometry.memory_order(shape, operands[_TARGET:])
    loops = geometry.merged_loops(shape, order, operands)
    dense = [[loop for loop in loops if loop.strides[side] == 1] for side in (_SOURCE, _TARGET)]
    if len(loops) < 2 or not all(dense):
        return []
    (along,), (inner,) = dense
    if along == inner and inner.size > LONGEST_SHORT_ROW:
        return []
    rest = [loop for loop in loops if loop not in (along, inner)]
    itemsize = operands[_TARGET].dtype.itemsize

    # On each side, the loop that continues the dense one is cut so that together they make a run.
    run_bytes = _PACKING_RUNS if packs else _UNPACKING_RUNS
    cuts: dict[Loop, int] = {}
    for side, nbytes in run_bytes.items():
        longest = nbytes // (dense[side][0].size * itemsize)
        following = min(rest, key=lambda loop: loop.strides[side], default=None)
        if following and longest > 1:
            cuts.setdefault(following, longest)
    if along != inner:
        cuts[along] = _DEEPEST
    elif not cuts:
        return []
    kind = Kind.SHORT if along == inner else Kind.TRANSPOSE
    nests = []
    for runs in itertools.product(*(loop.runs(longest) for loop, longest in cuts.items())):
        *within, depth = (run.within for run in runs)
        between = [*(loop for loop in rest if loop not in cuts), *(run.between for run in runs)]
        between.sort(key=lambda loop: -loop.strides[next(iter(run_bytes))])
        nest = Nest(operands, (*between, *within), inner, depth, kind)
        for run in runs:
            nest = nest.advanced(run.within, run.start)
        nests.append(nest)
    return nests
