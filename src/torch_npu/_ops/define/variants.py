"""TRANSITIONAL: these go once their callers use `forms`, `aliases` and `hidden_writes`."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from torch_npu._chips.rules import Refusal
from torch_npu._ops.define import checks
from torch_npu._ops.define.registry import OPERATORS, Function, operator

DECLARED_NAMESPACE = "_npu_twins"


def operator_with_hidden_writes(
    schema: str,
    written: Sequence[str],
    new_results: int,
    results: Callable[..., Any],
    **options: Any,
) -> Callable[[Function], Function]:
    """Register an operator that writes to arguments although the vendor's schema does not say so.

    Compilers and private formats would lose such writes. So the vendor's schema only forwards to
    a twin that declares them, and whose function returns just its `new_results` new tensors.
    `results(arguments, *new_tensors)` then gives what the vendor returns.
    """
    name, _, rest = schema.rpartition("::")[2].partition("(")
    letters = dict(zip(written, "abcd", strict=False))
    declared = ", ".join(
        parameter.replace("Tensor", f"Tensor({letters[last]}!)")
        if (last := parameter.rpartition(" ")[2]) in letters
        else parameter
        for parameter in rest.rpartition(") ->")[0].split(", ")
    )
    twin = f"{DECLARED_NAMESPACE}::{name}"
    missing = options.pop("missing", "")
    exported_as = options.pop("exported_as", None)

    def forward(**arguments: Any) -> Any:
        return results(arguments, *(OPERATORS[twin].overload(**arguments) or ()))

    def register(function: Function) -> Function:
        returns = ", ".join(["Tensor"] * new_results)
        operator(f"{twin}({declared}) -> ({returns})", **options)(function)
        operator(schema, composite=True, missing=missing, exported_as=exported_as)(forward)
        return function

    return register


def on_copies(function: Function, *written: str) -> Function:
    """The `_functional` form: it writes to copies, and returns them after its other results."""

    def functional(**arguments: Any) -> tuple[Tensor, ...]:
        copies = {name: arguments[name].clone() for name in written}
        results = function(**arguments | copies)
        return *pytree.tree_leaves(() if results is None else results), *copies.values()

    return functional


def into(function: Function, *outputs: str) -> Function:
    """The `.out` form: it copies the results into the arguments named `outputs`."""

    def with_outputs(**arguments: Any) -> Any:
        targets = {name: arguments.pop(name) for name in outputs}
        results = pytree.tree_leaves(function(**arguments))
        for (name, target), result in zip(targets.items(), results, strict=True):
            if result is not None:
                fill(name, target, result)
        return targets[outputs[0]] if len(outputs) == 1 else tuple(targets.values())

    return with_outputs


def fill(name: str, target: Tensor, result: Tensor) -> None:
    """Kernels write into the caller's tensor as it is: they neither resize nor convert."""
    checks.require_shape(name, target, result.shape)
    checks.limit_dtype([result.dtype], **{name: target})
    target.copy_(result)


def workspace_of(function: Function) -> Function:
    """The form that makes a workspace. It checks the arguments; the emulator needs no space."""

    def workspace(**arguments: Any) -> Tensor:
        function(**pytree.tree_map_only(Tensor, lambda tensor: tensor.to("meta"), arguments))
        first = next(iter(arguments.values()))
        return first.new_empty(0, dtype=torch.uint8)

    return workspace


@contextlib.contextmanager
def renamed(arguments: dict[str, Any], names: dict[str, str]) -> Iterator[dict[str, Any]]:
    """The arguments under a sibling operator's names. Refusals get the original names back."""
    try:
        yield {names.get(name, name): value for name, value in arguments.items()}
    except Refusal as refusal:
        originals = {new: old for old, new in names.items()}
        message = re.sub(r"\w+", lambda word: originals.get(word[0], word[0]), str(refusal))
        refusal.args = (message,)
        raise
    except checks.Absent as absent:
        originals = {new: old for old, new in names.items()}
        raise checks.Absent(
            re.sub(r"\w+", lambda w: originals.get(w[0], w[0]), str(absent))
        ) from None
