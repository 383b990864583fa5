"""Sequence lengths, padding, masks and position bias of the inference attention operators."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from torch_npu._ops.define import checks
from torch_npu._ops.npu import spans
from torch_npu._ops.npu.attention import core, layouts, sparse_modes
from torch_npu._ops.npu.attention.infer.call import Call
from torch_npu._ops.npu.attention.sparse_modes import Mode
from torch_npu._ops.npu.cache import pages

_COMPRESSED_MODES = (Mode.TOP_LEFT_CAUSAL, Mode.BOTTOM_RIGHT_CAUSAL, Mode.BAND)
_COMPRESSED_SHAPES = ((2048, 2048), (1, 2048, 2048), (1, 1, 2048, 2048))


def find_spans(call: Call) -> list[layouts.Span]:
    """One for each sequence. The columns of paged keys start at 0."""
    ends, key_lengths = call.actual_seq_lengths or [], call.actual_seq_lengths_kv or []
    room = core.UNLIMITED if call.paged else call.keys_view("key", call.key).shape[1]
    if call.packed:
        rows = spans.packed("actual_seq_lengths", ends, call.tokens, totals=True)
        count = len(rows)
        checks.limit_choice("the last of actual_seq_lengths", ends[-1], [call.tokens])
        if call.paged:
            columns = spans.padded("actual_seq_lengths_kv", key_lengths[:count], count, room)
        else:
            columns = spans.packed("actual_seq_lengths_kv", key_lengths, room, totals=True)
        return layouts.paired(rows, columns[:count], packed=True)
    lengths = [] if call.decoding else ends
    rows = _padded("actual_seq_lengths", lengths, call.batch, call.tokens, call.query_padding_size)
    columns = _padded("actual_seq_lengths_kv", key_lengths, call.batch, room, call.kv_padding_size)
    checks.require(
        call.decoding or all(run.start >= 0 for run in rows + columns),
        "query_padding_size or kv_padding_size leaves too little room for a sequence.",
    )
    return layouts.paired(rows, [c if c.start >= 0 else slice(0, 0) for c in columns], packed=False)


def _padded(
    name: str, lengths: list[int], batch: int, room: int, padding: Tensor | None
) -> list[slice]:
    """With `padding`, sequences end that far from the right; otherwise they start on the left."""
    if not lengths:
        return [slice(0, room)] * batch
    lengths = lengths * batch if len(lengths) == 1 else lengths[:batch]
    runs = spans.padded(name, lengths, batch, room)
    if padding is None:
        return runs
    end = room - max(0, int(padding))
    return [slice(end - run.stop, end) for run in runs]


def check(call: Call) -> None:
    """All that can be checked without the sequences."""
    batch = call.sequence_count
    if call.packed:
        checks.require(
            batch and len(call.actual_seq_lengths_kv or ()) >= batch,
            f"with input_layout {call.input_layout!r}, actual_seq_lengths and "
            "actual_seq_lengths_kv each need an entry for every sequence.",
        )
        checks.limit_range("the number of entries in actual_seq_lengths", batch, 1, 4096)
    if call.block_table is not None:
        pages.check_table("block_table", call.block_table, batch)
        checks.require(call.actual_seq_lengths_kv, "block_table needs actual_seq_lengths_kv.")
    sizes = {"query_padding_size": call.query_padding_size, "kv_padding_size": call.kv_padding_size}
    checks.limit_dtype([torch.int64], **sizes)
    alone = not (call.paged or call.packed or call.key_shared_prefix is not None)
    for name, padding in sizes.items():
        checks.require_shape(name, padding, (1,), ())
        rule = f"{name} cannot go with block_table, a shared prefix or a packed layout."
        checks.require(padding is None or alone, rule)
    any_size = (call.num_heads, None, None)
    checks.require_shape("pse_shift", call.pse_shift, (batch, *any_size), (1, *any_size))
    bias_dtype = torch.float16 if call.query.dtype == torch.int8 else call.query.dtype
    checks.limit_dtype([bias_dtype], pse_shift=call.pse_shift)
    _check_mask(call, batch)


def _check_mask(call: Call, batch: int) -> None:
    mask, mode = call.atten_mask, call.sparse_mode
    checks.require_choice("sparse_mode", mode, call.sparse_modes)
    checks.limit_dtype([torch.bool, torch.int8, torch.uint8], atten_mask=mask)
    if mask is None:
        checks.require(mode == 0 or call.decoding, f"sparse_mode {mode} needs atten_mask.")
    elif _is_compressed(call, mask):
        checks.limit(
            any(checks.has_shape(mask, shape) for shape in _COMPRESSED_SHAPES),
            f"atten_mask has shape {tuple(mask.shape)}, but with sparse_mode {mode} it must be "
            "(2048, 2048), (1, 2048, 2048) or (1, 1, 2048, 2048)",
        )
        check_values(call)
    elif mode == Mode.TREE:
        square = (batch, call.tokens, call.tokens)
        checks.require_shape("atten_mask", mask, (None,) if call.packed else square)
    else:
        whole = [(first, *one, None, None) for first in (batch, 1) for one in ((), (1,))]
        checks.require_shape("atten_mask", mask, (batch if call.decoding else None, None), *whole)


def check_values(call: Call) -> None:
    if call.atten_mask is not None and _is_compressed(call, call.atten_mask):
        sparse_modes.check_compressed("atten_mask", call.atten_mask)


def _is_compressed(call: Call, mask: Tensor) -> bool:
    return call.sparse_mode in _COMPRESSED_MODES and (
        not call.decoding or mask.shape[-2:] == (2048, 2048)
    )


def patterns(call: Call, found: list[layouts.Span], prefix: int) -> Iterator[core.Pattern]:
    """For each sequence in turn. Its keys follow `prefix` shared ones."""
    mask, mode, tree = call.atten_mask, call.sparse_mode, call.sparse_mode == Mode.TREE
    left_padded = call.query_padding_size is not None or call.kv_padding_size is not None
    if call.decoding or (mode == Mode.DEFAULT and (mask is None or left_padded)):
        mode = Mode.FULL_MASK
    if mask is not None and _is_compressed(call, mask):
        mask = None
    elif mask is not None and not tree:
        mask = mask[:, None] if call.decoding and mask.dim() == 2 else mask
        mask = mask.reshape(1 if mask.dim() == 2 else len(mask), 1, *mask.shape[-2:]).bool()
        if not call.decoding:
            sparse_modes.check_polarity("atten_mask", mask)
    used = 0  # of a packed tree mask
    for number, span in enumerate(found):
        rows, columns = span.size[0], prefix + span.size[1]
        top, left = (0, 0) if call.packed else (span.rows.start, span.columns.start)
        place = slice(top, top + rows), slice(left, left + columns)
        window = layouts.Span(slice(number, number + 1), *place)
        pattern = sparse_modes.pattern(mode, window, call.pre_tokens, call.next_tokens)
        if call.pse_shift is not None:
            pattern = pattern._replace(bias=window.part_of("pse_shift", call.pse_shift))
        if mask is not None and not tree:
            pattern = pattern._replace(hidden=window.part_of("atten_mask", mask))
        elif mask is not None:
            square = mask[used : used + rows**2] if call.packed else mask[number, :rows, :rows]
            pattern, used = pattern._replace(hidden=_tree(square, rows, columns)), used + rows**2
        yield pattern


def _tree(square: Tensor, rows: int, columns: int) -> core.Term:
    """A mask among the draft tokens, which are the last keys."""
    checks.require(square.numel() == rows**2, "atten_mask needs a square for each sequence.")
    checks.require(rows <= columns, "with sparse_mode 9, queries cannot outnumber keys.")
    return core.Table(functional.pad(square.reshape(1, 1, rows, rows) != 0, (columns - rows, 0)))
