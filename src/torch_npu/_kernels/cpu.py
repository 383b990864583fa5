"""Schedules and loads CPU kernels. Tasks depend on shapes alone, so threads never change a bit."""

import ctypes
import functools
import platform
import re
from pathlib import Path

import torch

from torch_npu._build.cache import cached, cannot_load
from torch_npu._build.compiler import NoCompiler, find_compiler, run_compiler
from torch_npu._kernels.geometry import Nest, Operand
from torch_npu._kernels.processor import processor
from torch_npu._kernels.spec import Kind, Role, Routine, Schedule, Spec, Step
from torch_npu._kernels.tracing import Graph

DEPTH = 8  # more rows at a time than this defeat the prefetcher
_SMALLEST_TASK = 1 << 15  # elements
_MOST_TASKS = 256
_LONG_FORMULA = 25  # nodes; its chains of dependent steps need more vectors in flight
_SMALLEST_STREAMED = 16 << 20  # bytes; a smaller output is worth keeping in the cache


def split(nest: Nest) -> list[Nest]:
    """Vectorise along the longest loop if the innermost is too short for a vector."""
    longest = max(nest.outer, key=lambda loop: loop.size, default=nest.inner)
    fixed = nest.kind != Kind.MAP or nest.depth or _sum_sizes(nest)
    if nest.inner.size >= 8 or longest.size < 32 or fixed:
        return [nest]
    outer = list(nest.outer)
    outer.remove(longest)
    return [nest._replace(outer=(*outer, nest.inner), inner=longest)]


def _sum_sizes(nest: Nest) -> list[int]:
    return [operand.copy_stride for operand in nest.operands if operand.role == Role.SUM]


def _work(nest: Nest) -> int:
    return nest.elements * (nest.depth.size if nest.depth else 1)


def _tasks_wanted(nest: Nest) -> int:
    return max(1, min(_work(nest) // _SMALLEST_TASK, _MOST_TASKS))


def _sums_are_disjoint(nest: Nest) -> bool:
    """Whether tasks that take whole steps of the outermost loop never add to the same sum."""
    if not nest.outer or nest.outer[0].size < 8:
        return False
    moves = zip(nest.operands, nest.outer[0].strides, strict=True)
    return all(stride for operand, stride in moves if operand.role == Role.SUM)


def copies_of_sums(nest: Nest) -> int:
    """Each task adds to a copy of its own, as long as the copies stay small beside the work."""
    sizes = _sum_sizes(nest)
    if not sizes or _sums_are_disjoint(nest):
        return 1
    return max(1, min(_tasks_wanted(nest), _work(nest) // (32 * sum(sizes))))


def schedule(graph: Graph, nest: Nest, copies: int) -> Schedule:
    whole_rows = nest.kind in (Kind.SHORT, Kind.ROWS)
    tasks = threads = _tasks_wanted(nest)
    granule = nest.inner.size if whole_rows else 64
    if not _sum_sizes(nest):
        tasks = _MOST_TASKS if threads > 1 else 1  # so that any number of threads gets even shares
    elif _sums_are_disjoint(nest) and copies == 1:
        granule = nest.elements // nest.outer[0].size
    else:
        tasks = min(tasks, copies)
    share = -(-nest.elements // (tasks * granule)) * granule
    tasks = -(-nest.elements // share)
    lanes = _lanes(graph, nest)
    return Schedule(lanes, share, tasks, min(threads, tasks), _streams(nest, lanes))


def _lanes(graph: Graph, nest: Nest) -> int:
    if nest.kind == Kind.SHORT:
        return nest.inner.size
    if nest.kind == Kind.TRANSPOSE:
        return 16
    gathers = any(nest.inner.step(i) == Step.ANY for i in range(len(nest.operands)))
    return 8 if gathers else 64 if len(graph.nodes) > _LONG_FORMULA else 32


def _streams(nest: Nest, lanes: int) -> bool:
    """Writing around the cache saves reading the old contents, but needs aligned vectors."""
    loops = [*nest.outer, *([nest.depth] if nest.depth else [])]
    outputs = [(i, o) for i, o in enumerate(nest.operands) if o.role == Role.OUTPUT]
    if nest.kind == Kind.ROWS:
        outputs = [(i, o) for i, o in outputs if nest.inner.strides[i]]

    def is_aligned(index: int, output: Operand) -> bool:
        unit = 32 if lanes >= 32 and output.dtype.itemsize == 2 else 16  # elements
        steps = [n for loop in loops for n in (loop.strides[index], nest.inner.size)]
        return all(n % unit == 0 for n in (output.offset, *steps))

    return bool(outputs) and all(
        output.fresh
        and output.dtype.itemsize >= 2
        and _work(nest) * output.dtype.itemsize >= _SMALLEST_STREAMED
        and nest.inner.step(i) == Step.UNIT
        and is_aligned(i, output)
        for i, output in outputs
    )


@functools.cache
def host() -> tuple[str, ...]:
    """What decides the instructions that we may use. A cache may be shared between machines."""
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    lines = re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", first, re.MULTILINE)
    return (platform.machine(), *lines)


@functools.cache
def load(spec: Spec | Routine, device: torch.device, target: str | None = None) -> int:
    """The address of the kernel, compiled for this machine or for the named LLVM processor."""
    target = target or processor().target
    try:
        return _load_library(spec, target)
    except NoCompiler:
        from torch_npu._kernels.cpu_compiler import link_in_memory, object_code

        return link_in_memory(object_code(spec, target))


def _load_library(spec: Spec | Routine, target: str | None) -> int:
    def build(library: Path) -> None:
        find_compiler()
        from torch_npu._kernels.cpu_compiler import object_code

        code = library.with_suffix(".o")
        code.write_bytes(object_code(spec, target))
        run_compiler("-shared", "-nostdlib", "-Wl,-z,defs", code, "-lc", "-o", library)

    entry = cached(spec.cache_name(target or host()) + ".so", build)
    try:
        library = ctypes.CDLL(str(entry))
    except OSError as error:
        raise cannot_load(entry, error) from error
    return ctypes.cast(library.kernel, ctypes.c_void_p).value or 0
