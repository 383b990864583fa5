"""Sequence lengths, padding, masks and position bias of the inference attention operators."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.npu.attention import sequence as core
from torch_npu._ops.npu.attention.infer.geometry import Geometry
from torch_npu._ops.npu.cache import pages

_COMPRESSED_MODES = (2, 3, 4)
_COMPRESSED_SHAPES = ((2048, 2048), (1, 2048, 2048), (1, 1, 2048, 2048))
_TREE_MODE = 9


class Sequence(NamedTuple):
    number: int
    row: int  # in the batch dimension, of which packed layouts have one
    queries: slice
    keys: slice  # from 0 if the cache is paged


def sequences(call: Any, geometry: Geometry, key_tokens: int) -> list[Sequence]:
    if geometry.packed:
        return _packed_sequences(call, geometry, key_tokens)
    lengths = None if geometry.decoding else call.actual_seq_lengths
    queries = _padded(
        "actual_seq_lengths", lengths, geometry.batch, geometry.tokens, call.query_padding_size
    )
    room = core.UNBOUNDED if geometry.paged else key_tokens
    keys = _padded(
        "actual_seq_lengths_kv", call.actual_seq_lengths_kv, geometry.batch, room,
        call.kv_padding_size,
    )  # fmt: skip
    checks.require(
        geometry.decoding or all(span.start >= 0 for span in queries + keys),
        "query_padding_size or kv_padding_size leaves too little room for a sequence.",
    )
    keys = [span if span.start >= 0 else slice(0, 0) for span in keys]
    return [Sequence(i, i, *pair) for i, pair in enumerate(zip(queries, keys, strict=True))]


def _padded(name: str, lengths: Any, batch: int, room: int, padding: Tensor | None) -> list[slice]:
    """With `padding`, sequences end that far from the right; otherwise they start on the left."""
    if not lengths:
        return [slice(0, room)] * batch
    checks.require(
        len(lengths) == 1 or len(lengths) >= batch,
        f"{name} has {len(lengths)} entries, but it must have 1 or at least {batch}.",
    )
    lengths = (lengths * batch)[:batch]
    for length in lengths:
        checks.require(
            0 <= length <= room, f"{name} holds {length}, but it must be from 0 to {room}."
        )
    if padding is None:
        return [slice(0, length) for length in lengths]
    end = room - max(0, int(padding))
    return [slice(end - length, end) for length in lengths]


def _packed_sequences(call: Any, geometry: Geometry, key_tokens: int) -> list[Sequence]:
    ends, key_lengths = call.actual_seq_lengths, call.actual_seq_lengths_kv
    queries = core.spans_from_ends("actual_seq_lengths", ends, geometry.tokens)
    checks.limit(
        ends[-1] == geometry.tokens,
        f"actual_seq_lengths ends with {ends[-1]}, but it must end with query's "
        f"{geometry.tokens} tokens",
    )
    if geometry.paged:
        keys = [slice(0, length) for length in key_lengths]
    else:
        keys = core.spans_from_ends("actual_seq_lengths_kv", key_lengths, key_tokens)
    return [Sequence(i, 0, *pair) for i, pair in enumerate(zip(queries, keys, strict=False))]


def check(call: Any, geometry: Geometry) -> None:
    """All that can be checked without values."""
    batch = geometry.batch
    if geometry.packed:
        batch = len(call.actual_seq_lengths or ())
        checks.require(
            batch and len(call.actual_seq_lengths_kv or ()) >= batch,
            f"with input_layout {call.input_layout!r}, actual_seq_lengths and "
            "actual_seq_lengths_kv each need an entry for every sequence.",
        )
        checks.limit_range("the number of entries in actual_seq_lengths", batch, 1, 4096)
    if geometry.paged:
        pages.check_table("block_table", call.block_table, batch)
        checks.require(call.actual_seq_lengths_kv, "block_table needs actual_seq_lengths_kv.")
    for name in ("query_padding_size", "kv_padding_size"):
        if (padding := getattr(call, name)) is not None:
            checks.require_shape(name, padding, (1,), ())
            checks.limit_dtype([torch.int64], **{name: padding})
            checks.require(
                not (geometry.paged or geometry.packed or call.key_shared_prefix is not None),
                f"{name} cannot go with block_table, a shared prefix or a packed layout.",
            )
    any_size = (geometry.heads, None, None)
    checks.require_shape("pse_shift", call.pse_shift, (batch, *any_size), (1, *any_size))
    bias_dtype = torch.float16 if call.query.dtype == torch.int8 else call.query.dtype
    checks.limit_dtype([bias_dtype], pse_shift=call.pse_shift)
    _check_mask(call, geometry, batch)


def _check_mask(call: Any, geometry: Geometry, batch: int) -> None:
    mask, mode = call.atten_mask, call.sparse_mode
    checks.require_choice("sparse_mode", mode, call.sparse_modes)
    checks.limit_dtype([torch.bool, torch.int8, torch.uint8], atten_mask=mask)
    if mask is None:
        checks.require(mode == 0 or geometry.decoding, f"sparse_mode {mode} needs atten_mask.")
    elif _is_compressed(call, geometry):
        checks.limit(
            any(checks.has_shape(mask, shape) for shape in _COMPRESSED_SHAPES),
            f"atten_mask has shape {tuple(mask.shape)}, but with sparse_mode {mode} it must be "
            "(2048, 2048), (1, 2048, 2048) or (1, 1, 2048, 2048)",
        )
        core.check_triangle("atten_mask", mask)
    elif mode == _TREE_MODE:
        square = (batch, geometry.tokens, geometry.tokens)
        checks.require_shape("atten_mask", mask, (None,) if geometry.packed else square)
    else:
        whole = [(first, *one, None, None) for first in (batch, 1) for one in ((), (1,))]
        flat = (batch if geometry.decoding else None, None)
        checks.require_shape("atten_mask", mask, flat, *whole)


def _is_compressed(call: Any, geometry: Geometry) -> bool:
    if call.sparse_mode not in _COMPRESSED_MODES:
        return False
    return not geometry.decoding or call.atten_mask.shape[-2:] == (2048, 2048)


def visibilities(
    call: Any, geometry: Geometry, found: list[Sequence], prefix: int
) -> Iterator[core.Visibility]:
    """For each sequence in turn. Its keys follow `prefix` shared ones."""
    mask, mode = call.atten_mask, call.sparse_mode
    if mask is not None and _is_compressed(call, geometry):
        mask = None
    elif mask is not None and mode != _TREE_MODE:
        mask = mask[:, None] if geometry.decoding and mask.dim() == 2 else mask
        mask = mask.reshape(1 if mask.dim() == 2 else len(mask), 1, *mask.shape[-2:]) != 0
    used = 0  # of a packed tree mask
    for sequence in found:
        queries, keys = core.size(sequence.queries), prefix + core.size(sequence.keys)
        corner = (0, 0) if geometry.packed else (sequence.queries.start, sequence.keys.start)
        window = slice(corner[0], corner[0] + queries), slice(corner[1], corner[1] + keys)
        terms = []
        if call.pse_shift is not None:
            terms.append(_part("pse_shift", call.pse_shift, sequence.number, *window))
        if mask is not None and mode != _TREE_MODE:
            terms.append(_part("atten_mask", mask, sequence.number, *window))
        elif mask is not None and geometry.packed:
            tree = mask[used : (used := used + queries**2)]
            checks.require(len(tree) == queries**2, "atten_mask needs a square for each sequence.")
            terms.append(_tree(tree.view(queries, queries), keys))
        elif mask is not None:
            terms.append(_tree(mask[sequence.number, :queries, :queries], keys))
        yield core.Visibility(*_band(call, geometry, keys - queries), terms)


def _part(name: str, table: Tensor, number: int, rows: slice, columns: slice) -> core.Term:
    checks.require(
        table.shape[-2] >= rows.stop and table.shape[-1] >= columns.stop,
        f"{name} covers {table.shape[-2]} queries and {table.shape[-1]} keys, but it must cover "
        f"{rows.stop} and {columns.stop}.",
    )
    return core.term(table[number if len(table) > 1 else 0, :, rows, columns])


def _tree(square: Tensor, keys: int) -> core.Term:
    """A mask among the draft tokens, which are the last keys."""
    checks.require(len(square) <= keys, "with sparse_mode 9, queries cannot outnumber keys.")
    return core.term(torch.nn.functional.pad(square != 0, (keys - len(square), 0)))


def _band(call: Any, geometry: Geometry, earlier_keys: int) -> tuple[int, int]:
    mode, far = call.sparse_mode, core.UNBOUNDED
    before, after = min(call.pre_tokens, far), min(call.next_tokens, far)
    if geometry.decoding:
        return -far, far
    left_padded = call.query_padding_size is not None or call.kv_padding_size is not None
    if mode == 0 and call.atten_mask is not None and not left_padded:
        return -before, after
    if mode == 4:
        return earlier_keys - before, earlier_keys + after
    return -far, {2: 0, 3: earlier_keys}.get(mode, far)
