"""Lays out findings for a terminal. This module does not need torch."""

import shutil
import textwrap
from collections.abc import Sequence

from torch_npu.emulator._text import printable, short_path
from torch_npu.emulator.check._findings import KINDS, Finding

_HEADINGS = ("ON THE CHIP", "KIND", "OPERATOR", "WHERE", "COUNT")


def table(findings: Sequence[Finding]) -> str:
    rows = [
        (KINDS[f.kind].effect, f.kind, f.op, f"{short_path(f.file)}:{f.line}", str(f.count))
        for f in findings
    ]
    cells = [[printable(cell) for cell in row] for row in [_HEADINGS, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    heading, *lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    columns = max(40, min(shutil.get_terminal_size((100, 0)).columns, 100))
    wrapper = textwrap.TextWrapper(
        columns, "    ", "    ", break_long_words=False, break_on_hyphens=False
    )
    entries = (
        f"{line}\n{wrapper.fill(printable(finding.message))}"
        for line, finding in zip(lines, findings, strict=True)
    )
    return "\n".join([heading, *entries])


def headline(chip: str, findings: Sequence[Finding], ending: str = "") -> str:
    """`ending` is what the program did, if it did not finish."""
    count = len(findings)
    found = f"{count or 'no'} finding{'' if count == 1 else 's'} for {chip}"
    if ending and not count:
        return f"npu-emulator check: the program {ending} before anything was found for {chip}"
    return f"npu-emulator check: {found}" + (f", and the program {ending}" if ending else "")
