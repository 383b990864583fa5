"""Further forms that the vendor gives an operator. Each is a schema over the same function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from torch_npu._ops.define import checks, dtype_codes
from torch_npu._ops.define.binding import Arguments

Run = Callable[[Arguments], Any]


class Form:
    """The plain form: the function's results are the operator's."""

    own: Sequence[str] = ()  # arguments that the function does not get
    note = ""  # for `help`

    def __call__(self, run: Run, arguments: Arguments) -> Any:
        return run(arguments)


class Out(Form):
    """Copies the results into the arguments `names`, any of which may be a list, and returns those.

    A result of None leaves its target as it is. Only the older kernels resize a target.
    """

    def __init__(self, *names: str, resizes: bool = False) -> None:
        self.own, self._resizes = names, resizes
        self.note = f"writes the results into {', '.join(names)}"

    def declared(self, inputs: str) -> str:
        """The signature that starts with `inputs`, and has a keyword for each target."""
        kinds = [f"Tensor({letter}!)" for letter in "abcdef"[: len(self.own)]]
        targets = ", ".join(map(" ".join, zip(kinds, self.own, strict=True)))
        results = kinds[0] if len(kinds) == 1 else f"({', '.join(kinds)})"
        return f"{inputs}, {'' if '*' in inputs else '*, '}{targets}) -> {results}"

    def __call__(self, run: Run, arguments: Arguments) -> Any:
        targets: dict[str, Tensor] = {}
        for name in self.own:
            if isinstance(given := arguments[name], list):
                targets |= {f"{name}[{i}]": target for i, target in enumerate(given)}
            else:
                targets[name] = given
        results = pytree.tree_leaves(run(arguments))
        checks.require(
            len(targets) == len(results),
            f"{' and '.join(self.own)} must hold {len(results)} tensors, one for each result.",
        )
        for (name, target), result in zip(targets.items(), results, strict=True):
            if result is not None:
                (_refill if self._resizes else fill)(name, target, result)
        return arguments[self.own[0]] if len(targets) == 1 else tuple(targets.values())


RESIZED = Out("out", resizes=True)


class OnCopies(Form):
    """The `_functional` form: it writes to copies, and returns them after its other results."""

    def __init__(self, *written: str, of: Form | None = None) -> None:
        self._written, self._of = written, of or Form()
        self.own = self._of.own
        self.note = f"leaves {', '.join(written)} as they are, and returns changed copies last"

    def __call__(self, run: Run, arguments: Arguments) -> Any:
        copies = {name: arguments[name].clone() for name in self._written}
        results = self._of(run, arguments | copies)
        return *pytree.tree_leaves(() if results is None else results), *copies.values()


class OutOfPlace(Form):
    """The form without the trailing underscore, over the function that changes `self`."""

    note = "leaves self as it is, and returns a changed copy"

    def __call__(self, run: Run, arguments: Arguments) -> Any:
        copy = pytree.tree_map(Tensor.clone, arguments["self"])
        run(arguments | {"self": copy})
        return copy


class Workspace(Form):
    """Checks the arguments, and returns the workspace, which the emulator has no use for."""

    note = "only checks the arguments, and returns an empty workspace"

    def __call__(self, run: Run, arguments: Arguments) -> Any:
        run(pytree.tree_map_only(Tensor, lambda tensor: tensor.to("meta"), arguments))
        return next(iter(arguments.values())).new_empty(0, dtype=torch.uint8)


class Refuses(Form):
    """Keeps from the function the arguments that a call must leave unset. Each is a list of names.

    The vendor has no use yet for `reserved` ones, the emulator lacks `absent` ones, and `overrides`
    name the Ascend 950's types. The schema may `then` be another form too.
    """

    def __init__(
        self, *, reserved: str = "", absent: str = "", overrides: str = "", then: Form | None = None
    ) -> None:
        self._reserved, self._overrides = reserved.split(), overrides.split()
        self._refused = [*self._reserved, *absent.split(), *self._overrides]
        self._then = then or Form()
        self.own = [*self._refused, *self._then.own]
        notes = self._refused and f"refuses {', '.join(self._refused)}", self._then.note
        self.note = ", and ".join(note for note in notes if note)

    def __call__(self, run: Run, arguments: Arguments) -> Any:
        dtype_codes.refuse_overrides(**{name: arguments[name] for name in self._overrides})
        for name in self._refused:
            if isinstance(arguments[name], Tensor) or arguments[name]:
                checks.require(name not in self._reserved, f"{name} is reserved, and must be None.")
                checks.absent(f"{name}=True" if arguments[name] is True else name)
        return self._then(run, arguments)


def fill(name: str, target: Tensor, result: Tensor) -> None:
    """Kernels write into the caller's tensor as it is: they neither resize nor convert."""
    checks.require_shape(name, target, result.shape)
    checks.limit_dtype([result.dtype], **{name: target})
    target.copy_(result)


def _refill(name: str, target: Tensor, result: Tensor) -> None:
    checks.require(
        target.dtype == result.dtype,
        f"{name} has dtype {target.dtype}, but the result has {result.dtype}.",
    )
    result = result.clone()  # it may be a view of an input that the target overlaps
    (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)
