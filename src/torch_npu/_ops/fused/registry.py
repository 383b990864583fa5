"""Makes a PyTorch operator of one decorated function. docs/fused-operators.md is the guide."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._library import simple_registry

from torch_npu._core import native
from torch_npu._kernels.plan import Plan, Planner, Results
from torch_npu._ops.families.planned import counted_launcher
from torch_npu._ops.fused import functionalization
from torch_npu._ops.fused.checks import Absent, Refusal
from torch_npu._ops.fused.gradients import Gradient, differentiate
from torch_npu._ops.library import DEVICE_KEY, PYTHON_KERNEL_KEY, npu

Function = Callable[..., Any]
_F = TypeVar("_F", bound=Function)

# The bridge waits under this otherwise unused key when a check must see the npu tensors first.
_CHECKED_KEY = "PrivateUse3"
_TAGS = (torch.Tag.pt2_compliant_tag,)
_RANDOM_TAGS = (*_TAGS, torch.Tag.nondeterministic_seeded)

OPERATORS: dict[str, "Operator"] = {}  # by "namespace::name" or "namespace::name.overload"
WRAPPERS: dict[str, Function] = {}  # Python functions, by their name in `torch_npu`
_libraries = {"npu": npu}
_is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]


@dataclass
class Operator:
    """One overload. Its methods that take `*args, **kwargs` are the dispatcher's kernels."""

    namespace: str
    name: str
    overload_name: str
    function: Function
    fake: Function
    gradient: Gradient | None
    check_on_npu: Function | None
    exported_as: Sequence[str]
    missing: str

    @property
    def packet(self) -> Any:
        return getattr(getattr(torch.ops, self.namespace), self.name)

    @functools.cached_property
    def overload(self) -> Any:
        return getattr(self.packet, self.overload_name or "default")

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        """Every argument in the schema's order, with its default or None."""
        return {arg.name: arg.default_value for arg in self.overload._schema.arguments}

    @functools.cached_property
    def required_tensors(self) -> list[str]:
        """The dispatcher lets None through for these, as an undefined tensor."""
        return [a.name for a in self.overload._schema.arguments if str(a.type) == "Tensor"]

    @functools.cached_property
    def returns_alias(self) -> list[bool]:
        return [result.alias_info is not None for result in self.overload._schema.returns]

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """All arguments by name. The dispatcher leaves out those that equal their defaults."""
        return self.defaults | dict(zip(self.defaults, args, strict=False)) | kwargs

    def call(self, function: Function, arguments: dict[str, Any]) -> Any:
        """Fill the function's positional parameters in order, and pass the rest by name."""
        count = _positional_count(function)
        items = list(arguments.items())
        for name in self.required_tensors:
            if arguments[name] is None:
                raise RuntimeError(f"{self.name}: {name} is None, but it must be a tensor.")
        positional = (value for _, value in items[:count])
        return self.naming_refusals(function, *positional, **dict(items[count:]))

    def naming_refusals(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Refusal as refusal:
            kind = NotImplementedError if isinstance(refusal, Absent) else RuntimeError
            raise kind(f"{self.name}: {refusal}") from None

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._with_fresh_results(self.function, self.bind(args, kwargs))

    def plan(self, planner: Planner, plan: Plan, *args: Any) -> Results:
        """A missing tensor is left to the function, which refuses it."""
        arguments = self.bind(args, {})
        complete = all(arguments[name] is not None for name in self.required_tensors)
        return planner(plan, *args) if complete else None

    def run_fake(self, /, *args: Any, **kwargs: Any) -> Any:
        if any(self.returns_alias):
            functionalization.twin_of(self.overload)  # a graph from a compiler's cache may call it
        return self._with_fresh_results(self.fake, self.bind(args, kwargs))

    def run_composite(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(self.function, self.bind(args, kwargs))

    def run_with_gradient(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args, **kwargs):
            return differentiate(self, self.bind(args, kwargs))
        with torch._C._AutoDispatchBelowAutograd():
            return self.overload(*args, **kwargs)

    def check_then_bridge(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = self.bind(args, kwargs)
        if self.check_on_npu and (replacements := self.call(self.check_on_npu, arguments)):
            args, kwargs = (), arguments | replacements
        keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _CHECKED_KEY))
        device = next(t.device for t in _tensors(arguments.values()) if t.device.type == "npu")
        with torch.accelerator.device_index(device.index):
            return self.overload.redispatch(keys, *args, **kwargs)

    def run_off_device(self, /, *args: Any, **kwargs: Any) -> Any:
        """Refuse tensors of other devices. A factory has no tensors, and runs."""
        for name, value in self.bind(args, kwargs).items():
            for tensor in _tensors([value]):
                raise NotImplementedError(
                    f"Could not run '{self.namespace}::{self.name}' with arguments from the "
                    f"'{tensor.device.type.upper()}' backend: {name} is on {tensor.device}, but "
                    "this operator takes npu tensors only. Move them with .npu()."
                )
        return self.run(*args, **kwargs)

    def _with_fresh_results(self, function: Function, arguments: dict[str, Any]) -> Any:
        """Results are contiguous and share no memory, unless the schema says that they do."""
        results = self.call(function, arguments)
        taken = list(_tensors(arguments.values()))

        def fresh(result: Any) -> Any:
            if isinstance(result, list | tuple):
                return [fresh(item) for item in result]
            if isinstance(result, Tensor):
                result = result.contiguous()
                if any(_is_alias_of(result, other) for other in taken):
                    result = result.clone()
                taken.append(result)
            return result

        if not self.returns_alias:
            return None
        if len(self.returns_alias) == 1:
            return results if self.returns_alias[0] else fresh(results)
        pairs = zip(results, self.returns_alias, strict=True)
        return tuple(result if is_alias else fresh(result) for result, is_alias in pairs)


_NEVER_TRACED = eval_frame._FrameExecStrategy(*[eval_frame._FrameAction.SKIP] * 2)


def never_traced(*functions: Function) -> None:
    """This is `torch.compiler.disable` without its slow import."""
    for function in functions:
        eval_frame.set_code_exec_strategy(function.__code__, _NEVER_TRACED)


# After a graph break, Dynamo would trace into the kernels of an operator that runs eagerly.
never_traced(Operator.run, Operator.run_composite)
never_traced(Operator.run_with_gradient, Operator.check_then_bridge)


def operator(
    schema: str,
    *,
    fake: Function | None = None,
    gradient: Gradient | None = None,
    planner: Planner | None = None,
    check_on_npu: Function | None = None,
    on_npu: bool = False,
    random: bool = False,
    composite: bool = False,
    host_arguments: Sequence[str] = (),
    exported_as: Sequence[str] | None = None,
    missing: str = "",
) -> Callable[[_F], _F]:
    """Register a function of engine tensors under the vendor's schema, and return it unchanged.

    `schema` may start with a namespace, as in `atb::`. The function gets every argument, with the
    schema's defaults filled in: its positional parameters in the schema's order, the rest by name.

    - `fake`: infers the results' shapes, where the function cannot run without values.
    - `gradient`: a `Gradient`.
    - `planner`: plans our own kernel, which takes the calls that it can.
    - `check_on_npu`: runs first, on the npu tensors, so it can see storage formats. It may return
      arguments to replace, by name.
    - `on_npu`: the function itself gets the npu tensors, and no device check is made.
    - `random`: it draws random numbers. The tensors' device is made current, so that
      `native.default_generator(-1)` and `native.derive_generator(-1)` are that device's.
    - `composite`: the function only calls other operators, which supply all the rest.
    - `host_arguments`: names of tensors that may stay on the CPU.
    - `exported_as`: names in `torch_npu`. By default its own, if the namespace is `npu`.
    - `missing`: what the chip offers and this lacks, for the coverage table.
    """
    qualified, parenthesis, signature = schema.partition("(")
    namespace, _, full_name = qualified.rpartition("::")
    namespace = namespace or "npu"
    name, _, overload_name = full_name.partition(".")
    qualified = f"{namespace}::{full_name}"
    if exported_as is None:
        exported_as = [name] if namespace == "npu" else []

    def register(function: _F) -> _F:
        op = Operator(
            namespace, name, overload_name, function, fake or function, gradient, check_on_npu,
            exported_as, missing,
        )  # fmt: skip
        if namespace not in _libraries:
            _libraries[namespace] = torch.library.Library(namespace, "FRAGMENT")
        # The handle under `Library` skips bookkeeping that would triple the cost of a registration.
        library: Any = _libraries[namespace].m
        library.define(full_name + parenthesis + signature, "", _RANDOM_TAGS if random else _TAGS)
        # A packet that has been looked up already does not see overloads defined after it.
        if packet := vars(getattr(torch.ops, namespace)).get(name):
            torch._ops._refresh_packet(packet)
        OPERATORS[qualified] = op
        if composite:
            library.impl(full_name, "CompositeImplicitAutograd", op.run_composite)
            return function

        library.impl(full_name, "CompositeExplicitAutograd", op.run_off_device)
        entry = simple_registry.singleton.find(qualified)
        entry.fake_impl.kernels.append(torch._library.utils.Kernel(op.run_fake, __name__))
        if "!" in signature.rpartition("->")[2]:
            functionalization.register(op, entry)
        library.impl(full_name, "Meta", op.run_fake)
        if gradient:
            library.impl(full_name, "Autograd", op.run_with_gradient)
        if on_npu:
            library.impl(full_name, DEVICE_KEY, op.run)
            return function

        library.impl(full_name, PYTHON_KERNEL_KEY, op.run)
        if check_on_npu or random:
            library.impl(full_name, DEVICE_KEY, op.check_then_bridge)
        native.bridge(
            qualified,
            _CHECKED_KEY if check_on_npu or random else DEVICE_KEY,
            host_arguments=[list(op.defaults).index(name) for name in host_arguments],
            inherits_format=False,
            python_kernel=True,
            launcher=planner and counted_launcher(full_name, functools.partial(op.plan, planner)),
        )
        return function

    return register


def wrapper(name: str) -> Callable[[_F], _F]:
    """Export a Python function as `torch_npu.<name>`, ahead of any operator of that name."""

    def register(function: _F) -> _F:
        WRAPPERS[name] = function
        return function

    return register


def exports() -> dict[str, Function]:
    return {name: op.packet for op in OPERATORS.values() for name in op.exported_as} | WRAPPERS


@functools.cache
def _positional_count(function: Function) -> int:
    kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return 1 << 16
    return sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from (item for item in value if isinstance(item, Tensor))
