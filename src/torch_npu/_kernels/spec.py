"""What one piece of machine code does, and the order of the 64-bit words that it is called with."""

import enum
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import torch

from torch_npu._build.cache import digest
from torch_npu._kernels.tracing import Graph

_T = TypeVar("_T")


class Role(enum.Enum):
    INPUT = enum.auto()
    SCALAR = enum.auto()  # an input whose bits are passed in place of its address
    OUTPUT = enum.auto()
    SUM = enum.auto()  # an output that is added to float64 partial sums
    TOTAL = enum.auto()  # an output that is summed over the depth, then stored


class Step(enum.Enum):
    """How an operand moves along the innermost loop."""

    NONE = enum.auto()
    UNIT = enum.auto()
    ANY = enum.auto()


class Port(NamedTuple):
    role: Role
    dtype: torch.dtype
    step: Step


class Spec(NamedTuple):
    """Sizes and strides are not part of it, so one kernel serves every shape of its kind.

    The loops are, from the outside in: `rank` outer ones, the vectorised inner one and, if `deep`,
    a short one across which sums stay in registers.
    """

    graph: Graph
    ports: tuple[Port, ...]  # inputs, then outputs
    rank: int
    deep: bool
    lanes: int  # the widest vector
    streaming: bool = False  # outputs are aligned, and are written around the cache

    def cache_name(self, *target: object) -> str:
        import llvmlite  # only its version: this does not load LLVM

        sources = sorted(Path(__file__).parent.glob("*.py"))
        return "kernels/" + digest(self, *target, llvmlite.__version__, *sources)

    @property
    def word_count(self) -> int:
        return len(self.ports) * (self.rank + 4) + self.rank + 5


class Schedule(NamedTuple):
    """How an engine divides one launch."""

    lanes: int
    share: int  # as in Words
    tasks: int
    threads: int = 1
    streaming: bool = False


@dataclass
class Words(Generic[_T]):
    """A kernel's arguments: integers for the caller, LLVM values for the kernel."""

    addresses: list[_T]  # one for each port; the launcher adds each buffer's own address
    complaints: _T  # the address of a byte for each complaint
    share: _T  # CPU: elements in each task. GPU: copies of the partial sums
    count: _T  # elements in the outer and inner loops together
    sizes: list[_T]  # outer loops, inner loop, depth
    strides: list[list[_T]]  # bytes for each port: outer loops, inner loop, depth, copy of the sums

    def flatten(self) -> list[_T]:
        strides = [stride for port in self.strides for stride in port]
        return [*self.addresses, self.complaints, self.share, self.count, *self.sizes, *strides]

    @staticmethod
    def parse(spec: Spec, words: Iterable[_T]) -> "Words[_T]":
        source = iter(words)

        def take(count: int) -> list[_T]:
            return list(itertools.islice(source, count))

        addresses, (complaints, share, count) = take(len(spec.ports)), take(3)
        sizes, strides = take(spec.rank + 2), [take(spec.rank + 3) for _ in spec.ports]
        return Words(addresses, complaints, share, count, sizes, strides)
