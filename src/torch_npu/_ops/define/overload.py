"""One overload of a vendor's operator, and the kernels that call its function."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_npu import _versions
from torch_npu._chips import rules
from torch_npu._chips.catalogue import Family
from torch_npu._kernels import tasks
from torch_npu._kernels.plan import Plan, Planner, Results
from torch_npu._ops.define import memo
from torch_npu._ops.define.binding import Arguments, Binding, Function
from torch_npu._ops.define.checks import Absent
from torch_npu._ops.define.forms import Form
from torch_npu._ops.library import never_traced

# The bridge waits under this otherwise unused key when a check must see the npu tensors first.
CHECKED_KEY = "PrivateUse3"
_is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]


@dataclass(eq=False)
class Operator:
    """`registry.operator` explains the fields. Methods that take `*args, **kwargs` are kernels."""

    namespace: str
    name: str
    overload_name: str
    signature: str  # the schema, from its opening parenthesis
    chips: Family
    function: Function
    fake: Function
    form: Form
    check_on_npu: Function | None
    aliases: Mapping[str, str]
    no_effect: Sequence[str]
    exported_as: Sequence[str]
    missing: str
    host_arguments: Sequence[str] = ()
    blocked_arguments: Sequence[str] = ()
    _bindings: dict[Function, Binding] = field(default_factory=dict, init=False)
    _accepted: memo.LastCall[bool] = field(default_factory=memo.LastCall, init=False)

    @property
    def full_name(self) -> str:
        return f"{self.name}.{self.overload_name}" if self.overload_name else self.name

    @property
    def packet(self) -> Any:
        return getattr(getattr(torch.ops, self.namespace), self.name)

    @functools.cached_property
    def overload(self) -> Any:
        return getattr(self.packet, self.overload_name or "default")

    @functools.cached_property
    def defaults(self) -> Arguments:
        """Every argument in the schema's order, with its default or None."""
        return {arg.name: arg.default_value for arg in self.overload._schema.arguments}

    @functools.cached_property
    def required_tensors(self) -> list[str]:
        """The dispatcher lets None through for these, as an undefined tensor."""
        return [a.name for a in self.overload._schema.arguments if str(a.type) == "Tensor"]

    @functools.cached_property
    def returns_alias(self) -> list[bool]:
        return [result.alias_info is not None for result in self.overload._schema.returns]

    def bind(self, args: Sequence[Any], kwargs: Arguments) -> Arguments:
        """All arguments by name. The dispatcher leaves out those that equal their defaults."""
        return self.defaults | dict(zip(self.defaults, args, strict=False)) | kwargs

    def binding(self, function: Function) -> Binding:
        """Only the operator's own function has to take every argument."""
        if function not in self._bindings:
            spared = (*self.no_effect, *self.form.own)
            binding = Binding(function, [n for n in self.defaults if n not in spared], self.aliases)
            if function is self.function and binding.left_out:
                raise TypeError(f"The function of {self.name} lacks {', '.join(binding.left_out)}.")
            self._bindings[function] = binding
        return self._bindings[function]

    def call(self, function: Function, arguments: Arguments) -> Any:
        """Run the function, or the fake, in this overload's form."""
        self._admit(arguments)
        return self.naming_refusals(self.form, self.binding(function), arguments)

    def naming_refusals(self, function: Function, /, *args: Any) -> Any:
        """Errors start with the operator's name, and call its arguments as its schema does."""
        try:
            return function(*args)
        except rules.Refusal as refusal:
            if not refusal.named:
                refusal.args = (self._in_own_words(refusal),)
                refusal.name(self.name)
            raise
        except Absent as absent:
            raise NotImplementedError(f"{self.name}: {self._in_own_words(absent)}") from None

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._with_fresh_results(self.function, self.bind(args, kwargs))

    def run_on_npu(self, /, *args: Any, **kwargs: Any) -> Any:
        """The chip has one kernel for it, so a graph must not see the calls of its function."""
        if not tasks.may_defer():
            return self.run(*args, **kwargs)
        arguments, schema = self.bind(args, kwargs), self.overload._schema
        written = _tensors(arguments[a.name] for a in schema.arguments if a.is_write)
        return tasks.launch(
            schema.name,
            lambda *given: self.overload(**dict(zip(self.defaults, given, strict=True))),
            list(arguments.values()),
            list(written),
            has_results=bool(schema.returns),
        )

    def plan(self, planner: Planner, plan: Plan, *args: Any) -> Results:
        """A call that must be refused is left to the function."""
        arguments = self.bind(args, {})
        complete = all(arguments[name] is not None for name in self.required_tensors)
        return planner(plan, *args) if complete and rules.chip_is(self.chips) else None

    def run_fake(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = self.bind(args, kwargs)
        if self.returns_alias:
            return self._with_fresh_results(self.fake, arguments)
        # With no results there are only checks, which a graph's update asks for in every layer.
        if not self._accepted.recall(outline := memo.outline(arguments.values())):
            self.call(self.fake, arguments)
            if outline == memo.outline(arguments.values()):  # it has resized nothing
                self._accepted.keep(outline, True)
        return None

    def run_composite(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(self.function, self.bind(args, kwargs))

    def check_then_bridge(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = self.bind(args, kwargs)
        if self.check_on_npu:
            self._admit(arguments)
            if replacements := self.naming_refusals(self.binding(self.check_on_npu), arguments):
                args, kwargs = (), arguments | replacements
        keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, CHECKED_KEY))
        device = next(t.device for t in _tensors(arguments.values()) if t.device.type == "npu")
        with _versions.device_index(device.index):
            return self.overload.redispatch(keys, *args, **kwargs)

    def run_off_device(self, /, *args: Any, **kwargs: Any) -> Any:
        """Refuse tensors of other devices. A factory has no tensors, and runs."""
        qualified = f"{self.namespace}::{self.name}"
        for name, value in self.bind(args, kwargs).items():
            # The dispatcher overlooks npu tensors in an optional list.
            for tensor in (t for t in _tensors([value]) if t.device.type != "npu"):
                problem = (
                    f"Could not run '{qualified}' with arguments from the "
                    f"'{tensor.device.type.upper()}' backend: {name} is on {tensor.device}, but "
                    "this operator takes npu tensors only. Move them with .npu()."
                )
                rules.refuse(problem, "device", op=qualified, error=NotImplementedError)
        return self.run_on_npu(*args, **kwargs)

    def _admit(self, arguments: Arguments) -> None:
        rules.limit_chips(self.chips, self.name)
        for name in self.required_tensors:
            if arguments[name] is None:
                rules.refuse(f"{self.name}: {name} is None, but it must be a tensor.")

    def _in_own_words(self, error: Exception) -> str:
        originals = {alias: name for name, alias in self.aliases.items()}
        return re.sub(r"\w+", lambda word: originals.get(word[0], word[0]), str(error))

    def _with_fresh_results(self, function: Function, arguments: Arguments) -> Any:
        """Results are contiguous and share no memory, unless the schema says that they do."""
        results = self.call(function, arguments)
        if not self.returns_alias:
            return None
        taken = list(_tensors(arguments.values()))
        if len(self.returns_alias) == 1:
            return results if self.returns_alias[0] else _fresh(results, taken)
        pairs = zip(results, self.returns_alias, strict=True)
        return tuple(result if is_alias else _fresh(result, taken) for result, is_alias in pairs)


# After a graph break, Dynamo would trace into the kernels of an operator that runs eagerly.
never_traced(Operator.run, Operator.run_on_npu, Operator.run_composite, Operator.check_then_bridge)


def _fresh(result: Any, taken: list[Tensor]) -> Any:
    """As a closure this would be a cycle, which keeps every tensor until garbage is collected."""
    if isinstance(result, list | tuple):
        return [_fresh(item, taken) for item in result]
    if isinstance(result, Tensor):
        result = result.contiguous()
        if any(_is_alias_of(result, other) for other in taken):
            result = result.clone()
        taken.append(result)
    return result


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from (item for item in value if isinstance(item, Tensor))
