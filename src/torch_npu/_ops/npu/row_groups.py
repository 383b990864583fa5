"""Rows that are grouped by expert: group lists, and moving rows by index.

The chip leaves rows that belong to no group unwritten. Here they are zeros.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._ops.define import checks, wide, wide_dtype
from torch_npu._ops.npu.spans import packed

# The kinds of group list: running totals, sizes, or (group, size) pairs.
TOTALS, SIZES, PAIRS = 0, 1, 2


def spans(
    name: str, group_list: Tensor | Sequence[int], kind: int, groups: int, rows: int
) -> list[tuple[int, slice]]:
    """Each group with its rows, in the rows' order. Empty while shapes are inferred."""
    if isinstance(group_list, Tensor):
        checks.require_shape(name, group_list, (None, 2) if kind == PAIRS else (groups,))
        checks.require(not group_list.is_floating_point(), f"{name} must hold integers.")
        if not checks.has_values(group_list):
            return []
        if kind == PAIRS:
            checks.require_indices(f"the first column of {name}", group_list[:, 0], 0, groups)
    entries: list = group_list.tolist() if isinstance(group_list, Tensor) else list(group_list)
    owners = list(range(groups))
    if kind == PAIRS:
        owners, entries = [pair[0] for pair in entries], [pair[1] for pair in entries]
    checks.require(
        len(entries) == len(owners), f"{name} has {len(entries)} entries for {groups} groups."
    )
    return list(zip(owners, packed(name, entries, rows, totals=kind == TOTALS), strict=True))


def occupied(groups: list[tuple[int, slice]]) -> list[tuple[int, slice]]:
    return [(group, rows) for group, rows in groups if rows.stop > rows.start]


def owners(name: str, group_list: Tensor, kind: int, rows: int) -> Tensor:
    """The group of each row, or the number of groups for a row that has none."""
    checks.require_rank(name, group_list, 1)
    spans(name, group_list, kind, group_list.shape[0], rows)
    ends = group_list.long().contiguous() if kind == TOTALS else group_list.cumsum(0)
    return torch.searchsorted(ends, torch.arange(rows, device=ends.device), right=True)


def by_expert(name: str, counts: Tensor, rows: int) -> Tensor:
    """The order that regroups rows which came rank by rank. `counts` is (ranks, experts)."""
    blocks, experts = owners(name, counts.flatten(), SIZES, rows), counts.shape[1]
    return torch.where(blocks < counts.numel(), blocks % experts, experts).argsort(stable=True)


def take(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`, with zeros where the index is negative or too large."""
    if rows.shape[0] == 0:
        return rows.new_zeros(*index.shape, *rows.shape[1:])
    inside = index.long().clamp(0, rows.shape[0] - 1)
    return blank(rows.index_select(0, inside), inside != index)


def blank(rows: Tensor, unwanted: Tensor) -> Tensor:
    """Zero some rows of a temporary."""
    if checks.has_values(unwanted) and not unwanted.any():
        return rows
    return rows.masked_fill_(unwanted.reshape(rows.shape[0], *[1] * (rows.dim() - 1)), 0)


def combine(rows: Tensor, index: Tensor, weights: Tensor | None = None) -> Tensor:
    """Unrounded sums of `weights[i, j] * rows[index[i, j]]` over j, with `take`'s rule for indices.

    As on the chip, a row whose weight is 0 is not read, so it may hold NaN.
    """
    if weights is not None:
        index = index.masked_fill(weights == 0, -1)
    total = rows.new_zeros(index.shape[0], rows.shape[1], dtype=wide_dtype(rows))
    for choice in range(index.shape[1]):
        chosen = take(rows, index[:, choice])
        total += chosen if weights is None else chosen * wide(weights[:, choice, None])
    return total


def inverse(order: Tensor) -> Tensor:
    """Where each position went under a permutation, in int32."""
    positions = torch.arange(order.shape[0], dtype=torch.int32, device=order.device)
    return torch.zeros_like(positions).scatter_(0, order.long(), positions)
