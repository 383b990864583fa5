"""The arguments that the lightning indexer shares with the sparse attention that follows it."""

from typing import ClassVar

import torch
from torch import Tensor

from torch_npu._ops.define import Record, checks
from torch_npu._ops.npu.attention import layouts
from torch_npu._ops.npu.cache import pages

_NO_LIMIT = 2**63 - 1
WINDOW = f"int? sparse_mode=3, int? pre_tokens={_NO_LIMIT}, int? next_tokens={_NO_LIMIT}"


class Sequences(Record):
    """A backward operator has one layout, and takes None for a default."""

    default_mode: ClassVar[int] = 0

    query: Tensor
    key: Tensor
    actual_seq_lengths_query: Tensor | None
    actual_seq_lengths_key: Tensor | None
    layout_query: str | None
    sparse_mode: int | None
    pre_tokens: int | None
    next_tokens: int | None
    layout_key: str | None = None
    block_table: Tensor | None = None

    def __post_init__(self) -> None:
        layout, own, keys = self.layout, self.actual_seq_lengths_query, self.actual_seq_lengths_key
        paged, packed = self.layout_key == "PA_BSND", layout == "TND"
        checks.require_choice("layout_query", layout, ("BSND", "TND"))
        checks.require_choice("layout_key", self.layout_key or layout, (layout, "PA_BSND"))
        checks.require_choice("sparse_mode", self.mode, (0, 3))
        checks.require(
            {self.pre_tokens, self.next_tokens} <= {None, _NO_LIMIT},
            "pre_tokens and next_tokens are reserved, and must keep their defaults.",
        )
        checks.require(paged != (self.block_table is None), "block_table goes with 'PA_BSND'.")
        checks.require_rank("query", self.query, len(layout))
        rows = (None, None) if paged else (None,) if packed else (self.query.shape[0], None)
        checks.require_shape("key", self.key, (*rows, 1, None))
        checks.require(not packed or own is not None, "'TND' needs actual_seq_lengths_query.")
        checks.require(
            keys is not None or not (packed or paged), "key needs actual_seq_lengths_key."
        )
        checks.require_shape(
            "actual_seq_lengths_query", own, [None if packed else self.query.shape[0]]
        )
        batch = (self.query if own is None else own).shape[0]
        checks.require_shape("actual_seq_lengths_key", keys, [batch])
        checks.limit_dtype([torch.int32], actual_seq_lengths_query=own, actual_seq_lengths_key=keys)
        if self.block_table is not None:
            pages.check_table("block_table", self.block_table, batch)
            checks.limit_multiple("key's block size", self.key.shape[1], 16)

    @property
    def layout(self) -> str:
        return self.layout_query or "BSND"

    @property
    def mode(self) -> int:
        return self.default_mode if self.sparse_mode is None else self.sparse_mode

    def spans(self) -> list[layouts.Span]:
        """There are none while shapes are inferred."""
        if not checks.has_values(self.query):
            return []
        q = layouts.by_head("query", self.query, self.layout)
        k = layouts.by_head("key", self.key, self.layout) if self.block_table is None else None
        given = self.actual_seq_lengths_query, self.actual_seq_lengths_key
        own, keys = (None if lengths is None else lengths.tolist() for lengths in given)
        lengths = ("actual_seq_lengths_query", own), ("actual_seq_lengths_key", keys)
        return layouts.find_spans(q, k, self.layout == "TND", *lengths)
