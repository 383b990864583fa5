"""Compares our names and signatures with the vendor's snapshot of its public API.

python tools/api_coverage.py Ascend/pytorch/test/torch_npu_schema.json
"""

import argparse
import ast
import enum
import importlib
import inspect
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch_npu
from torch_npu._ops.define.absent import stand_in

OPAQUE = "?"  # a default that is no literal, such as a function, matches any other
Parameters = list[tuple[str, object]]  # names, with stars where the call needs them, and defaults


@dataclass
class Coverage:
    present: list[str] = field(default_factory=list)
    raising: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    differing: dict[str, tuple[str, str]] = field(default_factory=dict)


def resolve(name: str) -> list[Any]:
    """The objects along a dotted name, whose longest possible prefix is imported."""
    parts = name.split(".")
    for length in range(len(parts) - 1, 0, -1):
        try:
            found = [importlib.import_module(".".join(parts[:length]))]
            for part in parts[length:]:
                found.append(getattr(found[-1], part))
        except (ImportError, AttributeError):  # a class may hide the module of its name
            continue
        return found
    raise AttributeError(name)


def only_raises(name: str, path: list[Any]) -> bool:
    short = name.removeprefix("torch_npu.")
    absent_operator = short not in vars(torch_npu) and stand_in(short) is not None
    return absent_operator or any("_hardware_only" in getattr(o, "__dict__", ()) for o in path)


def parameters(signature: str) -> Parameters:
    """Reads a printed signature. A default printed as <...> is no Python, so it becomes a name."""
    source = re.sub(r"<[^<>]*(<[^<>]*>[^<>]*)*>", "_", signature.partition(" -> ")[0])
    arguments = ast.parse(f"def f{source}: pass").body[0].args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    found = [(a.arg, d) for a, d in zip(positional, defaults, strict=True)]
    if arguments.vararg or arguments.kwonlyargs:
        found.append(("*", None))
    found += [(a.arg, d) for a, d in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)]
    if arguments.kwarg:
        found.append(("**", None))
    return [(name, _literal(default)) for name, default in found]


def _literal(default: ast.expr | None) -> object:
    if default is None:
        return inspect.Parameter.empty
    try:
        return ast.literal_eval(default)
    except ValueError:
        text = ast.unparse(default)
        return text if text.startswith("torch.") else OPAQUE


def agree(ours: Parameters, theirs: Parameters) -> bool:
    """A vendor's function that takes only `*args, **kwargs` says nothing of its parameters."""
    if [name for name, _ in theirs] == ["*", "**"]:
        return True
    return len(ours) == len(theirs) and all(
        name == other_name and (default == other or OPAQUE in (default, other))
        for (name, default), (other_name, other) in zip(ours, theirs, strict=True)
    )


def signature_of(value: Any) -> str | None:
    """Without annotations. An operator has a schema instead, and an enum's is Python's own."""
    if type(value).__module__ == "torch._ops" or isinstance(value, enum.EnumMeta):
        return None
    try:
        found = inspect.signature(value)
    except (TypeError, ValueError):
        return None
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def measure(schema: dict[str, dict[str, str]]) -> Coverage:
    coverage = Coverage()
    for name in sorted(name for name in schema if name.startswith("torch_npu.")):
        try:
            path = resolve(name)
        except AttributeError:
            coverage.missing.append(name)
            continue
        coverage.present.append(name)
        ours, theirs = signature_of(path[-1]), schema[name]["signature"]
        if only_raises(name, path):
            coverage.raising.append(name)
        elif ours and theirs.startswith("(") and not agree(parameters(ours), parameters(theirs)):
            coverage.differing[name] = ours, theirs
    return coverage


def report(coverage: Coverage) -> str:
    present, total = len(coverage.present), len(coverage.present) + len(coverage.missing)
    lines = [f"Exist: {present} of {total} ({present / max(total, 1):.1%})"]
    for title, names in ("Only raise", coverage.raising), ("Missing", coverage.missing):
        lines += [f"{title}: {len(names)}", *(f"  {name}" for name in names)]
    lines.append(f"Signatures that differ: {len(coverage.differing)}")
    for name, (ours, theirs) in coverage.differing.items():
        lines += [f"  {name}", f"    ours   {ours}", f"    vendor {theirs}"]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("schema", type=Path, help="the vendor's torch_npu_schema.json")
    print(report(measure(json.loads(parser.parse_args().schema.read_text()))))


if __name__ == "__main__":
    main()
