"""Launches the hand-written kernels of `routines`."""

import ctypes
import functools
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_npu._build.cache import BuildError
from torch_npu._core import native
from torch_npu._kernels import cpu
from torch_npu._kernels.geometry import Operand
from torch_npu._kernels.spec import Routine


class Strided(NamedTuple):
    """An engine tensor or a plan's operand, for code that builds a call on either."""

    start: Any
    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, x: torch.Tensor | Operand) -> "Strided":
        if isinstance(x, Operand):
            return cls(x, x.dtype, x.sizes, x.strides)
        return cls(x, x.dtype, tuple(x.shape), x.stride())


def can_address(x: torch.Tensor) -> bool:
    """Whether its memory on the host holds its values, and no gradient is to be recorded."""
    is_recorded = x.requires_grad and torch.is_grad_enabled()
    return type(x) is torch.Tensor and x.is_cpu and not (x.is_neg() or is_recorded)


def float32_bits(number: float) -> int:
    return int.from_bytes(ctypes.c_float(number), sys.byteorder, signed=True)


def threads_for(work: int, work_for_each: int, tasks: int) -> int:
    """The most that are worth waking."""
    return max(min(work // work_for_each, tasks), 1)


class Call(NamedTuple):
    routine: Routine
    words: Sequence[Any]  # strides count bytes
    tasks: int
    threads: int

    def run(self) -> bool:
        """On engine tensors, outside any plan. False if the kernel cannot be compiled."""
        if not (function := _load(self.routine)):
            return False
        words = [word if type(word) is int else word.data_ptr() for word in self.words]
        native.launch_kernel(function, words, self.tasks, self.threads)
        return True


@functools.cache
def _load(routine: Routine) -> int:
    try:
        return cpu.load(routine, torch.device("cpu"))
    except BuildError as error:  # as in an image with a read-only cache
        warnings.warn(f"{error}\nPyTorch's slower kernel runs instead.", stacklevel=1)
        return 0
