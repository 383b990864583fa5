"""Schedules and loads GPU kernels."""

import ctypes
import functools
from pathlib import Path

import torch

from torch_npu._build.cache import cached
from torch_npu._kernels.geometry import Nest
from torch_npu._kernels.spec import Role, Schedule, Spec, Step
from torch_npu._kernels.tracing import Graph

DEPTH = 64
_THREADS = 256
_VECTOR_BYTES = 16


def copies_of_sums(nest: Nest) -> int:
    """Blocks add atomically. A few small sums get many copies, so that they rarely collide."""
    size = sum(operand.copy_stride for operand in nest.operands if operand.role == Role.SUM)
    return 64 if 0 < size <= 4096 and nest.elements >= 1 << 16 else 1


def _widest_lanes(nest: Nest) -> int:
    """The widest vector that the operands' alignment allows."""
    loops = [*nest.outer, *([nest.depth] if nest.depth else [])]
    dense = [
        (index, operand)
        for index, operand in enumerate(nest.operands)
        if nest.inner.step(index) == Step.UNIT and operand.role != Role.SUM
    ]
    lanes = _VECTOR_BYTES // min((operand.dtype.itemsize for _, operand in dense), default=16)
    for index, operand in dense:
        starts = [operand.offset, *(loop.strides[index] for loop in loops)]
        while lanes > 1 and (not operand.aligned or any(start % lanes for start in starts)):
            lanes //= 2
    return lanes


def split(nest: Nest) -> list[Nest]:
    """Give the odd end of one long row a launch of its own, so that the rest is vectorised."""
    left = nest.inner.size % _widest_lanes(nest)
    if nest.outer or not left or nest.inner.size < 1 << 16:
        return [nest]
    most = nest.inner.size - left
    return [
        nest._replace(inner=nest.inner._replace(size=most)),
        nest.advanced(nest.inner, most)._replace(inner=nest.inner._replace(size=left)),
    ]


def schedule(graph: Graph, nest: Nest, copies: int) -> Schedule:
    lanes = min(_widest_lanes(nest), nest.inner.size & -nest.inner.size)
    return Schedule(lanes, copies, -(-nest.elements // (lanes * _THREADS)), _THREADS)


@functools.cache
def load(spec: Spec, device: torch.device) -> int:
    """The kernel's handle in the card's context."""
    major, minor = torch.cuda.get_device_capability(device)
    capability = 10 * major + minor

    def build(path: Path) -> None:
        from torch_npu._kernels.cuda_loops import ptx

        path.write_text(ptx(spec, capability))

    code = cached(spec.cache_name(capability) + ".ptx", build).read_bytes()
    driver, module, function = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # binds this thread to the card's context
        status = driver.cuModuleLoadData(ctypes.byref(module), code) or driver.cuModuleGetFunction(
            ctypes.byref(function), module, b"kernel"
        )
    if status:
        raise RuntimeError(f"The CUDA driver could not load an npu kernel: error {status}.")
    return function.value or 0
