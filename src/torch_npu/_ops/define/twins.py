"""Twins: operators with honest schemas, which stand in for the vendor's where those mislead.

PyTorch removes the writes from a graph only if an operator declares them, and does not return what
it writes to. Some of the vendor's schemas break the first rule, and many the second.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._library.simple_registry import SimpleOperatorEntry
from torch._subclasses.functional_tensor import FunctionalTensorMode

from torch_npu._ops import library
from torch_npu._ops.define.binding import Arguments, Function
from torch_npu._ops.define.forms import Form, Run
from torch_npu._ops.define.overload import Operator

NAMESPACE = library.twins.ns


class HiddenWrites(NamedTuple):
    """The operator writes to arguments although the vendor's schema does not say so.

    Compilers and private formats would lose such writes. So the schema only forwards to a twin
    that declares them, and whose function returns just its `new_results` new tensors.
    `results(arguments, *new_tensors)` then gives what the vendor returns.
    """

    written: Sequence[str]
    new_results: int
    results: Callable[..., Any]

    @classmethod
    def returned(cls, written: Sequence[str], new_results: int, at: int) -> "HiddenWrites":
        """The vendor returns the written tensors too, after the first `at` new ones."""

        def results(arguments: Arguments, *new: Any) -> tuple[Any, ...]:
            return *new[:at], *(arguments[name] for name in written), *new[at:]

        return cls(written, new_results, results)

    def declared(self, signature: str) -> str:
        letters = dict(zip(self.written, "abcd", strict=False))
        parameters = ", ".join(
            parameter.replace("Tensor", f"Tensor({letters[last]}!)")
            if (last := parameter.rpartition(" ")[2]) in letters
            else parameter
            for parameter in signature.rpartition(") ->")[0].split(", ")
        )
        return f"{parameters}) -> ({', '.join(['Tensor'] * self.new_results)})"


class Forwarded(Form):
    """The vendor's schema over the twin that declares its writes."""

    def __init__(self, twin: Operator, writes: HiddenWrites) -> None:
        self._twin, self._writes = twin, writes
        self.own, self.note = twin.form.own, twin.form.note

    def __call__(self, run: Run, arguments: Arguments) -> Any:
        new = self._twin.overload(**arguments)
        return self._writes.results(arguments, *_as_tuple(new))


def trace_without_aliases(op: Operator, entry: SimpleOperatorEntry) -> Function:
    """Send traced calls to a twin that returns only the new tensors. Gives the fake kernel."""

    def trace(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        arguments = op.bind(args, kwargs)
        with mode:
            new = iter(_as_tuple(_without_aliases(func)(**arguments)))
        written = {_alias(a): arguments[a.name] for a in func._schema.arguments if a.alias_info}
        results = [written[_alias(r)] if r.alias_info else next(new) for r in func._schema.returns]
        return results[0] if len(results) == 1 else tuple(results)

    def fake(*args: Any, **kwargs: Any) -> Any:
        _without_aliases(op.overload)  # a graph from a compiler's cache may call it
        return op.run_fake(*args, **kwargs)

    entry.torch_dispatch_rules.register(FunctionalTensorMode, trace)
    return fake


@functools.cache
def _without_aliases(overload: Any) -> Any:
    """Defined on first use, since most programs never trace."""
    schema = overload._schema
    name = overload.name().replace("::", "_").replace(".", "_")
    kept = [i for i, result in enumerate(schema.returns) if not result.alias_info]
    arguments = str(schema).partition("(")[2].rpartition(" -> ")[0]
    returns = ", ".join(str(schema.returns[i].type) for i in kept)

    def run(*args: Any, **kwargs: Any) -> Any:
        results = overload(*args, **kwargs)
        new = tuple(results[i] for i in kept)
        return new[0] if len(new) == 1 else new or None

    library.twins.define(f"{name}({arguments} -> ({returns})")
    library.twins.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", run, lib=library.twins)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return () if results is None else results if isinstance(results, tuple) else (results,)


def _alias(argument: Any) -> frozenset[str]:
    return frozenset(argument.alias_info.before_set)
