"""Makes a PyTorch operator of one decorated function. CONTRIBUTING.md is the guide."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch._library import simple_registry

from torch_npu import _versions
from torch_npu._chips.catalogue import Family
from torch_npu._core import native
from torch_npu._kernels.plan import Planner
from torch_npu._ops import library
from torch_npu._ops.define import gradients, manual, twins
from torch_npu._ops.define.binding import Function
from torch_npu._ops.define.forms import Form, OnCopies, Out, OutOfPlace
from torch_npu._ops.define.overload import CHECKED_KEY, Operator
from torch_npu._ops.planning import counted_launcher

_F = TypeVar("_F", bound=Function)
_TAGS = (torch.Tag.pt2_compliant_tag,)
_RANDOM_TAGS = (*_TAGS, torch.Tag.nondeterministic_seeded)
_PLAIN = Form()

OPERATORS: dict[str, Operator] = {}  # by "namespace::name" or "namespace::name.overload"
WRAPPERS: dict[str, Function] = {}  # Python functions, by their name in `torch_npu`
_libraries = {known.ns: known for known in (library.npu, library.twins)}


def operator(
    schema: str,
    chips: Family,
    *,
    fake: Function | None = None,
    gradient: gradients.Gradient | None = None,
    planner: Planner | None = None,
    form: Form = _PLAIN,
    out: Out | None = None,
    functional: bool = False,
    out_of_place: bool = False,
    hidden_writes: twins.HiddenWrites | None = None,
    check_on_npu: Function | None = None,
    on_npu: bool = False,
    random: bool = False,
    composite: bool = False,
    host_arguments: Sequence[str] = (),
    blocked_arguments: Sequence[str] = (),
    aliases: Mapping[str, str] | None = None,
    no_effect: str = "",
    exported_as: Sequence[str] | None = None,
    missing: str = "",
) -> Callable[[_F], _F]:
    """Register a function of engine tensors under the vendor's schema, and return it unchanged.

    `schema` may start with a namespace, as in `atb::`. Chips other than `chips` refuse the call.
    The function takes every argument, with the schema's defaults filled in, as `Binding` describes.
    `fake` and `check_on_npu` are called likewise, but take only the arguments that they want.

    - `fake`: infers the results' shapes, where the function cannot run without values.
    - `gradient`: a `Gradient`.
    - `planner`: plans our own kernel, which takes the calls that it can.
    - `form`: makes this schema an `Out`, `OnCopies` or `Workspace` form of the function, or one
      that `Refuses` some arguments.
    - `out`: also registers `NAME.out`, whose last keywords take the results in that form.
    - `functional`: also registers `NAME_functional`, its `OnCopies` form.
    - `out_of_place`: also registers `NAME_` without its underscore, its `OutOfPlace` form.
    - `hidden_writes`: a `HiddenWrites`.
    - `check_on_npu`: runs first, on the npu tensors, so it can see storage formats. It may return
      arguments to replace, by name.
    - `on_npu`: the function itself gets the npu tensors, and no device check is made.
    - `random`: it draws random numbers. The tensors' device is made current, so that
      `native.default_generator(-1)` and `native.derive_generator(-1)` are that device's.
    - `composite`: the function only calls other operators, which supply all the rest.
    - `host_arguments`: names of tensors that may stay on the CPU.
    - `blocked_arguments`: names of weights that the function reads only through `_kernels.weights`,
      so that no more of a private format is unpacked than it needs.
    - `aliases`: for a function that serves several schemas, its own names for this one's arguments.
    - `no_effect`: names of arguments that only tune the hardware, or that the vendor ignores too.
      The function does not get them, and `help` lists them.
    - `exported_as`: names in `torch_npu`. By default its own, if the namespace is `npu`.
    - `missing`: what the chip offers and this lacks. Raise for it with `checks.absent`.
    """
    qualified, parenthesis, rest = schema.partition("(")
    namespace, _, full_name = qualified.rpartition("::")
    name, _, overload_name = full_name.partition(".")
    if exported_as is None:
        exported_as = [name] if namespace in ("", "npu") else []

    def register(function: _F) -> _F:
        op = Operator(
            namespace or "npu", name, overload_name, parenthesis + rest, chips, function,
            fake or function, form, check_on_npu, aliases or {}, no_effect.split(), exported_as,
            missing, host_arguments, blocked_arguments,
        )  # fmt: skip
        if hidden_writes:
            signature = hidden_writes.declared(op.signature)
            twin = replace(op, namespace=twins.NAMESPACE, signature=signature, exported_as=[])
            _define(replace(op, form=twins.Forwarded(twin, hidden_writes)), composite=True)
            op = twin
        overloads = [op]
        if out:
            overloads.append(_into(op, out))
        if out_of_place:
            overloads.append(_out_of_place(op))
        if functional:
            overloads.append(_on_copies(op))
        for overload in overloads:
            _define(
                overload, composite, gradient, planner if overload is op else None, on_npu, random
            )
        return function

    return register


def _into(op: Operator, out: Out) -> Operator:
    signature = out.declared(op.signature.rpartition(") -> ")[0])
    return replace(op, overload_name="out", signature=signature, form=out)


def _out_of_place(op: Operator) -> Operator:
    arguments, name = op.signature.rpartition(" -> ")[0].replace("(a!)", ""), op.name[:-1]
    signature = f"{arguments} -> {arguments[1:].split()[0]}"  # the type of `self`
    return replace(op, name=name, signature=signature, form=OutOfPlace(), exported_as=[name])


def _on_copies(op: Operator) -> Operator:
    arguments, _, results = op.signature.rpartition(" -> ")
    written = re.findall(r"!\) (\w+)", arguments)
    returns = ", ".join(["Tensor"] * (results.count("Tensor") + len(written)))
    signature = re.sub(r"\(\w!\)", "", arguments) + f" -> ({returns})"
    name, form = f"{op.name}_functional", OnCopies(*written, of=op.form)
    return replace(op, name=name, signature=signature, form=form, exported_as=[name])


def _define(
    op: Operator,
    composite: bool,
    gradient: gradients.Gradient | None = None,
    planner: Planner | None = None,
    on_npu: bool = False,
    random: bool = False,
) -> None:
    name, qualified = op.full_name, f"{op.namespace}::{op.full_name}"
    if op.namespace not in _libraries:
        _libraries[op.namespace] = torch.library.Library(op.namespace, "FRAGMENT")
    # The handle under `Library` skips bookkeeping that would triple the cost of a registration.
    handle: Any = _libraries[op.namespace].m
    handle.define(name + op.signature, "", _RANDOM_TAGS if random else _TAGS)
    # A packet that has been looked up already does not see overloads defined after it.
    if packet := vars(getattr(torch.ops, op.namespace)).get(op.name):
        torch._ops._refresh_packet(packet)
    OPERATORS[qualified] = op
    if composite:
        handle.impl(name, "CompositeImplicitAutograd", op.run_composite)
        return

    handle.impl(name, "CompositeExplicitAutograd", op.run_off_device)
    entry = simple_registry.singleton.find(qualified)
    returns_writes = "!" in op.signature.rpartition("->")[2]
    fake = twins.trace_without_aliases(op, entry) if returns_writes else op.run_fake
    _versions.set_fake_kernel(entry.fake_impl, torch._library.utils.Kernel(fake, __name__))
    handle.impl(name, "Meta", fake)
    if gradient:
        handle.impl(name, "Autograd", functools.partial(gradients.autograd_kernel, op, gradient))
    if on_npu and not planner:
        handle.impl(name, library.DEVICE_KEY, op.run_on_npu)
        return

    handle.impl(name, library.PYTHON_KERNEL_KEY, op.run)
    if op.check_on_npu or random:
        handle.impl(name, library.DEVICE_KEY, op.check_then_bridge)
    native.bridge(
        qualified,
        CHECKED_KEY if op.check_on_npu or random else library.DEVICE_KEY,
        host_arguments=[list(op.defaults).index(argument) for argument in op.host_arguments],
        blocked_arguments=[list(op.defaults).index(argument) for argument in op.blocked_arguments],
        inherits_format=False,
        python_kernel=True,
        python_on_npu=on_npu,
        launcher=planner and counted_launcher(name, functools.partial(op.plan, planner)),
    )


def wrapper(name: str) -> Callable[[_F], _F]:
    """Export a Python function as `torch_npu.<name>`, ahead of any operator of that name."""

    def register(function: _F) -> _F:
        WRAPPERS[name] = function
        return function

    return register


def overloads_by_operator() -> list[list[Operator]]:
    """The vendor's operators, without the twins."""
    found: dict[tuple[str, str], list[Operator]] = {}
    for op in OPERATORS.values():
        if op.namespace in ("npu", "atb"):
            found.setdefault((op.namespace, op.name), []).append(op)
    return list(found.values())


def publish() -> dict[str, Function]:
    """Give each operator its `help`, and return what belongs in `torch_npu` itself, by name."""
    exports: dict[str, Function] = {}
    for overloads in overloads_by_operator():
        packet = overloads[0].packet
        packet.__doc__ = WRAPPERS.get(packet.__name__, packet).__doc__ = manual.entry(overloads)
        exports |= {name: packet for op in overloads for name in op.exported_as}
    return exports | WRAPPERS
