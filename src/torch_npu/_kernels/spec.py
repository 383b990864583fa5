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
LONGEST_SHORT_ROW = 32  # elements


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


class Kind(enum.Enum):
    """The pattern of a kernel's loops. The GPU has only the first."""

    MAP = enum.auto()
    SHORT = enum.auto()  # a map whose whole inner loop is one vector, so its length is `lanes`
    TRANSPOSE = enum.auto()  # a copy whose source is dense along the depth
    ROWS = enum.auto()  # several passes over each inner loop, with reductions between them


class Port(NamedTuple):
    role: Role
    dtype: torch.dtype
    step: Step
    padded_to: int = 0  # a short output is filled up with zeros to this many elements


class Spec(NamedTuple):
    """Sizes and strides are not part of it, so one kernel serves every shape of its pattern.

    The loops are, from the outside in: `rank` outer ones, the vectorised inner one and, if `deep`,
    a short one across which sums stay in registers.
    """

    graph: Graph
    ports: tuple[Port, ...]  # inputs, then outputs
    rank: int
    deep: bool
    lanes: int  # the widest vector
    streaming: bool = False  # outputs are aligned, and are written around the cache
    kind: Kind = Kind.MAP

    def cache_name(self, *target: object) -> str:
        return _cache_name(self, *target)

    @property
    def word_count(self) -> int:
        return len(self.ports) * (self.rank + 4) + self.rank + 5


class Routine(NamedTuple):
    """A kernel that is written by hand, in the module of this name under `routines`."""

    name: str
    options: tuple[object, ...]  # the further arguments of that module's `build`

    def cache_name(self, *target: object) -> str:
        return _cache_name(self, *target)


def _cache_name(*parts: object) -> str:
    import llvmlite  # only its version: this does not load LLVM

    sources = sorted(Path(__file__).parent.glob("**/*.py"))
    return "kernels/" + digest(*parts, llvmlite.__version__, *sources)


class Schedule(NamedTuple):
    """How an engine divides one launch."""

    lanes: int
    share: int  # as in Words
    tasks: int
    threads: int  # CPU: the most that are worth waking. GPU: those in a block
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
