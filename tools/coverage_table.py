"""Writes docs/coverage.md from the operator registry: python tools/coverage_table.py"""

import collections
import functools
import textwrap
from pathlib import Path

import torch_npu
from torch_npu._ops.define.absent import vendor_operators
from torch_npu._ops.define.registry import OPERATORS

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs/coverage.md"
STATES = ("done", "partial", "absent")
INTRODUCTION = """\
# Operator coverage

Every operator that Ascend/op-plugin (517f2e7) exposes or documents, by its name in `torch_npu`.
A partial operator lacks what its row names, and an absent one raises `NotImplementedError`.
`python tools/coverage_table.py` writes this page.
"""


def registered() -> dict[str, str]:
    """What each registered operator lacks, over all of its overloads."""
    lacks = collections.defaultdict(set)
    for op in OPERATORS.values():
        if op.namespace in ("npu", "atb"):
            for name in op.exported_as or [op.name if op.namespace == "npu" else f"atb.{op.name}"]:
                lacks[name] |= {op.missing} - {""}
    return {name: "; ".join(sorted(parts)) for name, parts in lacks.items()}


def state(name: str, missing: str) -> str:
    *owners, last = name.split(".")
    found = vars(functools.reduce(getattr, owners, torch_npu)).get(last)
    return "absent" if found is None else "partial" if missing else "done"


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) + "\n"


def render() -> str:
    lacks, groups = registered(), vendor_operators()
    listed = {name for names in groups.values() for name in names}
    others = sorted(name for name in lacks.keys() - listed if state(name, "") != "absent")
    totals, sections = [], []
    for title, names in groups.items():
        rows = [[f"`{n}`", state(n, lacks.get(n, "")), lacks.get(n, "")] for n in names]
        totals.append([title, *(str(sum(row[1] == s for row in rows)) for s in STATES)])
        sections += [f"## {title}\n", table(["Operator", "State", "Missing"], rows)]
    complete = ", ".join(f"`{name}`" for name in others if not lacks[name])
    partial = [[f"`{name}`", lacks[name]] for name in others if lacks[name]]
    sections += [
        "## Undocumented and backward operators\n",
        textwrap.fill(f"These are done: {complete}.", 100) + "\n",
        table(["Partial", "Missing"], partial),
    ]
    return "\n".join([INTRODUCTION, table(["Group", *map(str.title, STATES)], totals), *sections])


if __name__ == "__main__":
    PAGE.write_text(render())
