"""Where sequences, or groups of rows, lie along one dimension."""

import itertools
from collections.abc import Sequence

from torch_npu._ops.define import checks


def packed(name: str, entries: Sequence[int], rows: int, *, totals: bool) -> list[slice]:
    """Runs that lie end to end within `rows`. `entries` are their lengths, or running totals."""
    edges = [0, *(entries if totals else itertools.accumulate(entries))]
    checks.require(
        edges == sorted(edges),
        f"{name} must hold running totals, which start at 0 or more and never fall."
        if totals
        else f"{name} holds a negative size.",
    )
    checks.require(edges[-1] <= rows, f"{name} covers {edges[-1]} rows, but there are only {rows}.")
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def size(span: slice) -> int:
    return span.stop - span.start
