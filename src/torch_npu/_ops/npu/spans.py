"""Where sequences, or groups of rows, lie along one dimension."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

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


def padded(name: str, lengths: Sequence[int], count: int, room: float) -> list[slice]:
    """`count` runs that each start a row of their own, of `room` places."""
    checks.require(
        len(lengths) == count,
        f"{name} has {len(lengths)} entries, but there are {count} sequences.",
    )
    for length in lengths:
        if not 0 <= length <= room:
            checks.refuse(f"{name} holds {length}, but it must be from 0 to {room}.")
    return [slice(0, length) for length in lengths]


def size(span: slice) -> int:
    return span.stop - span.start


def write(x: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """Write each of `updates` into a batch entry of x, from a start along `axis`.

    `indices` holds a start for each entry, or a (batch entry, start) row for each update.
    """
    axis = checks.require_dim("axis", axis, x)
    checks.require(axis > 0, "axis must not be the first dimension, which is the batch.")
    checks.require_shape("updates", updates, (None, *x.shape[1:axis], None, *x.shape[axis + 1 :]))
    count, length = updates.shape[0], updates.shape[axis]
    checks.require_shape("indices", indices, (count,), (count, 2), () if count == 1 else (count,))
    checks.require(
        length <= x.shape[axis] and (indices.dim() == 2 or count <= x.shape[0]),
        f"updates has shape {tuple(updates.shape)}, which does not fit into {tuple(x.shape)}.",
    )
    checks.limit_dtype(checks.INDICES, indices=indices)
    if indices.dim() == 2:
        entries, starts = indices.long().unbind(1)
        checks.require_indices("indices[:, 0]", entries, 0, x.shape[0])
    else:
        entries, starts = torch.arange(count, device=x.device), indices.long().reshape(count)
    checks.require_indices("indices", starts, 0, x.shape[axis] - length + 1)
    places = starts[:, None] + torch.arange(length, device=x.device)
    x.movedim(axis, 1).index_put_((entries[:, None], places), updates.movedim(axis, 1).to(x.dtype))
    return x
