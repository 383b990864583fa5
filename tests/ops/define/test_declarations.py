"""What every one of the vendor's operators must declare, and that it reads all that it takes."""

import ast
import dataclasses
import functools
import inspect
import pydoc
import re
import textwrap
from pathlib import Path

import pytest
import torch

import chips
import torch_npu
from torch_npu._chips.catalogue import Family
from torch_npu._ops import npu
from torch_npu._ops.define.registry import overloads_by_operator

OPERATORS = {
    f"{overloads[0].namespace}::{overloads[0].name}": overloads
    for overloads in overloads_by_operator()
}
OVERLOADS = [op for overloads in OPERATORS.values() for op in overloads]


def test_help_explains_every_operator():
    faults = []
    for name, overloads in OPERATORS.items():
        text = overloads[0].packet.__doc__
        prose = "\n".join(inspect.getdoc(op.function) or "" for op in overloads)
        faults += [
            f"{name} lacks {part}"
            for part in ("Args:", "Returns:", "Evidence:", "Chips:")
            if part not in text and (part != "Args:" or any(op.defaults for op in overloads))
        ]
        if not re.search(r"\n\n    \S", prose):
            faults.append(f"{name} lacks a formula")
        explained = set(re.findall(r"\w+", prose))
        for op in overloads:
            explained |= {*op.no_effect, *op.form.own}
            faults += [f"{name} omits {a}" for a in op.defaults if a not in explained]
    assert not faults, "\n".join(faults)


def test_help_shows_the_entry_of_each_exported_name():
    assert "rstd" in pydoc.render_doc(torch_npu.npu_rms_norm)
    for op in OVERLOADS:
        for name in op.exported_as:
            assert "Evidence:" in pydoc.render_doc(getattr(torch_npu, name)), name


def unread_parameters(function):
    """A parameter is read if the body loads it, and is not only handed to one that ignores it."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    body = [node for statement in definition.body for node in ast.walk(statement)]
    dropped = set()
    for call in (node for node in body if isinstance(node, ast.Call)):
        callee = _own_function(call.func, function)
        if callee is None or any(isinstance(given, ast.Starred) for given in call.args):
            continue
        given = dict(zip(inspect.signature(callee).parameters, call.args, strict=False))
        given |= {keyword.arg: keyword.value for keyword in call.keywords}
        dropped |= {given.get(name) for name in unread_parameters(callee)}
    loaded = {
        node.id
        for node in body
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node not in dropped
    }
    return [name for name in inspect.signature(function).parameters if name not in loaded]


def _own_function(expression, caller):
    first, *others = ast.unparse(expression).split(".")
    found = caller.__globals__.get(first)
    for name in others:
        found = vars(found).get(name) if inspect.ismodule(found) else None
    ours = inspect.isfunction(found) and found.__module__.startswith((npu.__name__, __name__))
    return found if ours and found is not caller else None


@functools.cache
def attributes_read(subject):
    folder = Path(npu.__file__).parent / subject
    nodes = [n for file in folder.rglob("*.py") for n in ast.walk(ast.parse(file.read_text()))]
    return {n.attr for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Load)}


def _ignores(x, pad):
    return x


def _hands_on(x, pad, scale, unused):
    return _ignores(x * scale, pad)


def test_the_search_finds_an_argument_that_is_dropped_or_handed_on_in_vain():
    assert unread_parameters(_hands_on) == ["pad", "unused"]


def test_no_operator_leaves_an_argument_unread():
    faults = set()
    for op in OVERLOADS:
        unread = unread_parameters(op.function)
        if record := op.binding(op.function).record:
            subject = record.__module__.removeprefix(npu.__name__).split(".")[1]
            fields = [field.name for field in dataclasses.fields(record)]
            unread += [name for name in fields if name not in attributes_read(subject)]
        faults |= {f"{op.name} ignores {name}" for name in unread}
    assert not faults, "\n".join(sorted(faults))


def test_every_function_of_an_operator_names_its_arguments():
    for op in OVERLOADS:
        for function in filter(None, (op.function, op.fake, op.check_on_npu)):
            assert op.binding(function)


def test_an_argument_with_no_effect_is_in_the_schema():
    for name, overloads in OPERATORS.items():
        arguments = {argument for op in overloads for argument in op.defaults}
        assert {argument for op in overloads for argument in op.no_effect} <= arguments, name


def placeholder(kind):
    if isinstance(kind, torch.OptionalType):
        return None
    if isinstance(kind, torch.ListType):
        return [placeholder(kind.getElementType())]
    plain = {"str": "", "bool": False, "float": 1.0}
    return torch.zeros(1, device="npu") if str(kind) == "Tensor" else plain.get(str(kind), 1)


def test_a_310p_refuses_every_operator_that_it_lacks():
    lacked = [op for op in OVERLOADS if Family.INFERENCE not in op.chips]
    assert len({op.name for op in lacked}) > 100
    with chips.chip("Ascend310P3"):
        for op in lacked:
            required = [a for a in op.overload._schema.arguments if not a.has_default_value()]
            with pytest.raises(RuntimeError, match=r"exists on Atlas .*, but not on Ascend310P3"):
                op.overload(**{a.name: placeholder(a.type) for a in required})
