"""CPU kernels whose loops are written by hand, since no formula over strided operands fits them.

Here are their arguments. Each one's code is in the module of its name, which loads LLVM.
"""

from typing import Any, NamedTuple

import torch

from torch_npu._kernels.spec import Routine as Routine

LANES = 16
THIN_LEVELS = 32  # rows of a weight that `ThinProduct` adds up before it touches the result
WIDEST_PAGED_HEAD = 512
MOST_QUERIES = 256  # that `Attention` takes at a time
# A tensor, one of a plan's operands, or 0 for none. In the kernel, its address.
Address = Any


class Tile(NamedTuple):
    """The sums of a product that stay in registers, and the operands that stay in the cache."""

    rows: int
    vectors: int  # of LANES columns
    block_rows: int
    block_columns: int
    block_depth: int

    @property
    def columns(self) -> int:
        return self.vectors * LANES


class Factor(NamedTuple):
    """How a matrix is stored: as lines, which are its rows or its columns, of runs of LANES."""

    dtype: torch.dtype  # int32 holds eight int4 values, the first in the lowest bits
    dense_in_depth: bool
    runs: int = 0  # in FRACTAL_NZ, so many lie together in a block
    is_listed: bool = False  # in place of a distance between lines, it has a list of their offsets

    @property
    def run_bytes(self) -> int:
        return LANES // 2 if self.dtype == torch.int32 else LANES * self.dtype.itemsize

    def offset(self, run: Any, step: Any) -> Any:
        """Of a run within its line, where blocks are `step` bytes apart."""
        if not self.runs:
            return run * self.run_bytes
        return run // self.runs * step + run % self.runs * self.run_bytes


class ThinProduct(NamedTuple):
    """`out = left @ weight` in float32, where `left` has few rows and is contiguous float32.

    If it is *exact*, `left` holds values of int8's size, and `out` is int32.
    """

    left: Address
    weight: Address
    out: Address
    groups: Address  # int64 rows of (first row, rows, the weight's offset), or 0 for one group
    scales: Address  # contiguous float32, with a row for each `scaled_depth` of the weight's rows
    scaled_depth: int
    rows: int
    columns: int
    depth: int
    line: int  # between the weight's lines
    step: int  # between the blocks in a line
    share: int  # columns in a task


class Product(NamedTuple):
    """`out = left @ right + bias`, summed in float32. `out` and `sums` are contiguous.

    A task is a tile's rows by LANES columns. They are numbered block by block of `share` columns,
    and then by rows.
    """

    left: Address
    right: Address
    out: Address
    sums: Address  # float32, for a depth of several blocks. It is `out`, if that is float32
    bias: Address  # a float32 row, or 0
    rows: int
    columns: int
    depth: int
    left_line: int  # as in ThinProduct
    right_line: int
    right_step: int
    share: int
    levels: int  # the depth of a block


class Heads(NamedTuple):
    """A tensor of (batch, head, position, width), which is dense along its width."""

    start: Address
    batch: int
    head: int
    row: int

    def at(self, batch: Any, head: Any, row: Any) -> Any:
        return self.start + batch * self.batch + head * self.head + row * self.row


NO_HEADS = Heads(0, 0, 0, 0)


class AttentionTypes(NamedTuple):
    operands: torch.dtype  # and the seed
    mask: torch.dtype | None
    saved: torch.dtype  # `out`, as the backward pass reads it
    result: torch.dtype  # `out`, or the query's gradient
    size: int
    value_size: int


class Attention(NamedTuple):
    """Either pass. `_kernels.attention` explains the fields."""

    query: Heads
    key: Heads
    value: Heads
    mask: Heads
    out: Heads
    maximum: Heads
    total: Heads
    seed: Heads
    query_gradient: Heads
    key_sums: Address
    value_sums: Address
    heads: int
    group: int  # the heads that share their keys
    rows: int
    columns: int
    before: int
    after: int
    scale: int  # the bits of a float32
    share: int  # in a task: queries, or in the backward pass heads


class PagedAttention(NamedTuple):
    """Each query attends to the first keys of its sequence.

    With no table, each batch has one page, and query i sees up to key `i + after`.
    """

    query: Heads
    keys: Heads  # with pages for batches
    values: Heads
    out: Heads
    heads: int
    group: int  # the heads that share their keys
    size: int
    scale: int  # the bits of a float32
    block_size: int
    mask: Heads = NO_HEADS  # it is added to the scores
    log_total: Heads = NO_HEADS
    rows: int = 0
    after: int = 0
    table: Address = 0  # int32
    queries: Address = 0  # int64 rows of (the query's row, its sequence, the keys that it sees)
    fault: Address = 0  # a byte that is set for a block that does not exist
    blocks: int = 0
    table_row: int = 0
    table_column: int = 0


class SlotWrite(NamedTuple):
    """Copies each token to its slot. It declines, before any write, if one is beyond the cache."""

    tokens: Address
    cache: Address
    slots: Address  # contiguous
    declined: Address
    entries: int
    nbytes: int  # of a token
    token_stride: int
    blocks: int
    block_size: int
    block_stride: int
    slot_stride: int


class RowAddition(NamedTuple):
    """`table[indices[i]] += alpha * rows[i]`, rounded once for each row of the table.

    A first launch links the entries that name the same row, or declines: if one is out of range, or
    the rows lie in the table.
    """

    table: Address
    rows: Address
    indices: Address  # contiguous
    links: Address  # zeroed int64: the next entry of each, whether it follows one, a hash table
    declined: Address
    is_linked: int
    entries: int
    buckets: int  # a power of two
    height: int
    width: int
    table_stride: int
    row_stride: int
    alpha: int  # the bits of a float32


class ColumnScaling(NamedTuple):
    """`out = sums * scales * row_scales[:, None]`, with a task for each row. All are contiguous."""

    sums: Address  # int32
    scales: Address  # float32, as are the next
    row_scales: Address
    out: Address
    columns: int
