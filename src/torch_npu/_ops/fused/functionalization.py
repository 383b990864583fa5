"""Lets compilers trace in-place and `.out` operators.

PyTorch removes the writes from a graph only if the operator does not return what it writes to.
The vendor's schemas do. So a traced call goes to a twin that returns only the new tensors.
"""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

if TYPE_CHECKING:
    from torch._library.simple_registry import SimpleOperatorEntry

    from torch_npu._ops.fused.registry import Operator

_twins = torch.library.Library("_npu_traced", "FRAGMENT")


def register(op: "Operator", entry: "SimpleOperatorEntry") -> None:
    def trace(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        arguments = op.bind(args, kwargs)
        with mode:
            new = twin_of(func)(**arguments)
        new = iter(new if isinstance(new, tuple) else [new])
        written = {_alias(a): arguments[a.name] for a in func._schema.arguments if a.alias_info}
        results = [written[_alias(r)] if r.alias_info else next(new) for r in func._schema.returns]
        return results[0] if len(results) == 1 else tuple(results)

    entry.torch_dispatch_rules.register(FunctionalTensorMode, trace)


@functools.cache
def twin_of(overload: Any) -> Any:
    """Defined on first use, since most programs never trace."""
    schema = overload._schema
    name = f"{overload.name()}.twin".replace("::", "_").replace(".", "_")
    kept = [i for i, result in enumerate(schema.returns) if not result.alias_info]
    arguments = str(schema).partition("(")[2].rpartition(" -> ")[0]
    returns = ", ".join(str(schema.returns[i].type) for i in kept)

    def run(*args: Any, **kwargs: Any) -> Any:
        results = overload(*args, **kwargs)
        new = tuple(results[i] for i in kept)
        return new[0] if len(new) == 1 else new or None

    _twins.define(f"{name}({arguments} -> ({returns})")
    _twins.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"_npu_traced::{name}", run, lib=_twins)
    return getattr(torch.ops._npu_traced, name).default


def _alias(argument: Any) -> frozenset[str]:
    return frozenset(argument.alias_info.before_set)
