"""Records what a formula does to one element."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

Number = int | float


class Node(NamedTuple):
    operation: str
    dtype: torch.dtype
    arguments: tuple[int, ...]  # positions of earlier nodes
    literal: Number | None


class Graph(NamedTuple):
    nodes: tuple[Node, ...]
    results: tuple[int, ...]
    complaints: tuple[str, ...]  # one message for each "require" node


class Trace:
    def __init__(self, approximate: bool) -> None:
        # Set on a GPU when results are rounded to half precision. Its fast instructions, good to
        # about 21 bits, may then stand in for exp, log and division.
        self.approximate = approximate
        self.nodes: list[Node] = []
        self.complaints: list[str] = []

    def add(
        self, operation: str, dtype: torch.dtype, *arguments: Value, literal: Number | None = None
    ) -> Value:
        self.nodes.append(Node(operation, dtype, tuple(a.position for a in arguments), literal))
        return Value(self, len(self.nodes) - 1, dtype)


def _binary(operation: str, reflected: bool = False) -> Callable[[Value, Value | Number], Value]:
    def method(self: Value, other: Value | Number) -> Value:
        left, right = (other, self) if reflected else (self, other)
        compares = operation in ("<", "<=", "==")
        return self.apply(operation, left, right, dtype=torch.bool if compares else None)

    return method


@dataclass(frozen=True, eq=False)
class Value:
    """One element. Floats are float32 or float64, and nothing is fused or reordered unasked."""

    trace: Trace
    position: int
    dtype: torch.dtype

    def like(self, other: Value | Number) -> Value:
        if isinstance(other, Value):
            return other
        return self.trace.add("constant", self.dtype, literal=other)

    def apply(
        self, operation: str, *arguments: Value | Number, dtype: torch.dtype | None = None
    ) -> Value:
        return self.trace.add(operation, dtype or self.dtype, *map(self.like, arguments))

    __add__, __radd__ = _binary("+"), _binary("+", reflected=True)
    __sub__, __rsub__ = _binary("-"), _binary("-", reflected=True)
    __mul__, __rmul__ = _binary("*"), _binary("*", reflected=True)
    __lt__, __gt__ = _binary("<"), _binary("<", reflected=True)
    __le__, __ge__ = _binary("<="), _binary("<=", reflected=True)
    __lshift__, __rshift__, __and__ = _binary("<<"), _binary(">>"), _binary("&")
    equals = _binary("==")

    def __neg__(self) -> Value:
        return self.apply("negate", self)

    def __truediv__(self, other: Value | Number) -> Value:
        return self.apply("gpu_divide" if self.trace.approximate else "/", self, other)

    def __bool__(self) -> bool:
        raise TypeError("A formula cannot branch on an element: use where().")

    def view(self, dtype: torch.dtype) -> Value:
        return self.apply("view", self, dtype=dtype)

    def to_float(self) -> Value:
        return self.apply("to_float", self, dtype=torch.float32)

    def to_int64(self) -> Value:
        return self.apply("extend", self, dtype=torch.int64)

    def sqrt(self) -> Value:
        return self.apply("sqrt", self)

    def at_least(self, bound: Number) -> Value:
        """NaN stays NaN, here and in `at_most`."""
        return where(self < bound, bound, self)

    def at_most(self, bound: Number) -> Value:
        return where(self > bound, bound, self)


def where(condition: Value, yes: Value | Number, no: Value | Number) -> Value:
    model = yes if isinstance(yes, Value) else no
    assert isinstance(model, Value), "one branch must be an element, to give the type"
    return model.apply("where", condition, yes, no)


def fma(a: Value, b: Value | Number, c: Value | Number) -> Value:
    """a * b + c, rounded once where the processor can."""
    return a.apply("fmuladd", a, b, c)


def row_sum(x: Value) -> Value:
    """Summed in float64, and rounded once. This and the next three are for `Plan.map_rows`."""
    return x.apply("row_sum", x)


def row_max(x: Value) -> Value:
    """NaN is passed over."""
    return x.apply("row_max", x)


def row_at(x: Value, index: Value) -> Value:
    """`x` at that place in its row, or at the first if there is none. `index` is int64."""
    return x.apply("row_at", x, index)


def except_at(x: Value, index: Value, special: Value) -> Value:
    """A result that is `x`, but `special` at that place in its row, if there is one."""
    return x.apply("except_at", x, index, special)


def require(condition: Value, complaint: str) -> None:
    """Make the operator raise RuntimeError unless every element meets `condition`."""
    trace = condition.trace
    trace.add("require", torch.bool, condition, literal=len(trace.complaints))
    trace.complaints.append(complaint)


Formula = Callable[..., Value | tuple[Value, ...]]


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


@functools.cache
def trace(formula: Formula, dtypes: tuple[torch.dtype, ...], approximate: bool) -> Graph:
    record = Trace(approximate)
    inputs = [record.add("input", compute_dtype(d), literal=i) for i, d in enumerate(dtypes)]
    results = formula(*inputs)
    positions = [r.position for r in (results if isinstance(results, tuple) else (results,))]
    return Graph(tuple(record.nodes), tuple(positions), tuple(record.complaints))
