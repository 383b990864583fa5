"""Writes docs/reference/, and the end of docs/differences.md, from the registries.

python tools/write_reference.py
"""

import collections
import functools
import importlib
import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch_npu
from torch_npu._chips import hardware_only
from torch_npu._chips.catalogue import A3, ALL_CHIPS, Family
from torch_npu._ops import npu
from torch_npu._ops.define import manual, registry
from torch_npu._ops.define.absent import vendor_operators

DOCS = Path(__file__).resolve().parent.parent / "docs"
REFERENCE = DOCS / "reference"
MARK = "<!-- From here on, this page is written by `python tools/write_reference.py`. -->"
COMMON = "common"  # the page of operators that lie in no subject's folder
STATES = ("done", "partial", "absent")
CHIP_TITLES = {Family.A2: "A2", A3: "A3", Family.INFERENCE: "310P"}
INTRODUCTION = """\
# Operator reference

These are the vendor's own operators, by their names in `torch_npu`. Each entry is what `help()`
shows for it. [Operators](../operators.md#the-vendors-operators) has what holds for them all.
"""
COVERAGE = """\
## Coverage

The groups are the operators that Ascend/op-plugin (517f2e7) exposes or documents, and then all the
others. A partial operator lacks what its row names, and an absent one raises `NotImplementedError`.
A chip that an operator's row leaves out refuses it.
"""


class Entry(NamedTuple):
    name: str
    subject: str
    text: str
    chips: Family = ALL_CHIPS
    missing: str = ""
    no_effect: Sequence[str] = ()

    @property
    def state(self) -> str:
        return "partial" if self.missing else "done"

    def link(self, folder: str = "") -> str:
        return f"[`{self.name}`]({folder}{self.subject}.md#{self.name.lower().replace('.', '')})"


def subject(functions: Iterable[registry.Function]) -> str:
    for function in functions:
        if match := re.match(rf"{npu.__name__}\.(\w+)\.", function.__module__):
            return match[1]
    return COMMON


def entries() -> dict[str, Entry]:
    found = {
        name: Entry(name, subject([function]), _wrapper_text(name, function))
        for name, function in registry.WRAPPERS.items()
    }
    for overloads in registry.overloads_by_operator():
        first = overloads[0]
        for name in first.exported_as or [f"{first.namespace}.{first.name}"]:
            found[name] = Entry(
                name,
                subject(op.function for op in overloads),
                manual.entry(overloads),
                functools.reduce(Family.__or__, (op.chips for op in overloads)),
                "; ".join(dict.fromkeys(op.missing for op in overloads if op.missing)),
                list(dict.fromkeys(argument for op in overloads for argument in op.no_effect)),
            )
    return dict(sorted(found.items()))


def _wrapper_text(name: str, function: registry.Function) -> str:
    return (
        f"{name}({', '.join(inspect.signature(function).parameters)})\n\n{inspect.getdoc(function)}"
    )


def fenced(text: str) -> str:
    """Markdown shows what is inside as it is, whatever it holds."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}\n"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [
        "| " + " | ".join(str(cell).replace("|", r"\|") for cell in row) + " |"
        for row in [header, *rows]
    ]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) + "\n"


def paragraph(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False) + "\n"


def summary(name: str) -> str:
    if name == COMMON:
        return "Operators that several subjects use."
    return (inspect.getdoc(importlib.import_module(f"{npu.__name__}.{name}")) or "").split("\n")[0]


def subject_page(name: str, members: list[Entry]) -> Iterator[str]:
    yield f"# Operator reference: {name}\n"
    yield paragraph(f"{summary(name)} The [index](README.md) lists every operator.")
    for entry in members:
        yield f"## `{entry.name}`\n"
        yield fenced(entry.text)


def index(found: dict[str, Entry], subjects: dict[str, list[Entry]]) -> Iterator[str]:
    yield INTRODUCTION
    yield table(
        ["Page", "Subject", "Operators"],
        [[f"[{name}]({name}.md)", summary(name), len(of)] for name, of in subjects.items()],
    )
    groups = dict(vendor_operators())
    listed = {name for names in groups.values() for name in names}
    groups["Other undocumented and backward operators"] = [n for n in found if n not in listed]
    totals = []
    for title, names in groups.items():
        states = [found[name].state if name in found else "absent" for name in names]
        totals.append([title, *map(states.count, STATES)])
    yield COVERAGE
    yield table(["Group", *map(str.title, STATES)], totals)
    for title, names in groups.items():
        yield f"### {title}\n"
        if present := [found[name] for name in names if name in found]:
            yield table(["Operator", "State", "Chips", "Missing"], map(_coverage_row, present))
        if absent := [f"`{name}`" for name in names if name not in found]:
            yield paragraph(f"Absent: {', '.join(absent)}.")


def _coverage_row(entry: Entry) -> list[str]:
    chips = ", ".join(title for family, title in CHIP_TITLES.items() if family in entry.chips)
    return [entry.link(), entry.state, chips, entry.missing]


def differences(subjects: dict[str, list[Entry]]) -> Iterator[str]:
    differing = collections.defaultdict(list)
    knobs = collections.defaultdict(list)
    for name, members in subjects.items():
        for entry in members:
            if re.search("^Differences:", entry.text, re.MULTILINE):
                differing[name].append(entry.link("reference/"))
            if entry.no_effect:
                knobs[", ".join(map("`{}`".format, entry.no_effect))].append(
                    entry.link("reference/")
                )
    yield "## Operators with differences of their own\n"
    yield 'The entry of each has a "Differences" section: a known difference, or a guess.\n'
    yield table(["Subject", "Operators"], [[n, ", ".join(of)] for n, of in differing.items()])
    yield "## Operators' arguments that have no effect\n"
    yield "They only tune the hardware, or the vendor ignores them too.\n"
    yield table(["Arguments", "Operators"], [[n, ", ".join(of)] for n, of in knobs.items()])


def import_public(package: ModuleType) -> None:
    """Loads what loads on first use, but for the modules whose import is a switch."""
    for _, name, is_package in pkgutil.iter_modules(package.__path__):
        if not name.startswith("_") and name not in ("emulator", "transfer_to_npu"):
            module = importlib.import_module(f"{package.__name__}.{name}")
            if is_package:
                import_public(module)


def needing_hardware() -> Iterator[str]:
    import_public(torch_npu)
    names = collections.defaultdict(list)
    for name, reason in sorted(hardware_only.REASONS.items()):
        names[reason].append(f"`{name.removeprefix('torch_npu.')}`")
    yield "## Names that need hardware\n"
    yield "They exist in `torch_npu`, and a call raises `NotImplementedError` with the reason.\n"
    yield table(["Names", "Reason"], [[", ".join(of), reason] for reason, of in names.items()])


def pages() -> dict[Path, str]:
    found = entries()
    subjects: dict[str, list[Entry]] = {}
    for entry in sorted(found.values(), key=lambda entry: entry.subject):
        subjects.setdefault(entry.subject, []).append(entry)
    generated = {REFERENCE / f"{name}.md": subject_page(name, of) for name, of in subjects.items()}
    generated[REFERENCE / "README.md"] = index(found, subjects)
    texts = {path: "\n".join([f"{MARK}\n", *parts]) for path, parts in generated.items()}
    page = DOCS / "differences.md"
    by_hand = page.read_text().partition(MARK)[0]
    ending = [*needing_hardware(), *differences(subjects)]
    return texts | {page: "\n".join([f"{by_hand}{MARK}\n", *ending])}


def main() -> None:
    texts = pages()
    REFERENCE.mkdir(exist_ok=True)
    for path in set(REFERENCE.glob("*.md")) - set(texts):
        path.unlink()
    for path, text in texts.items():
        path.write_text(text)


if __name__ == "__main__":
    main()
