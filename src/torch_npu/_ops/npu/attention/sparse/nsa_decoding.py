"""Native sparse attention for one new token a sequence, over paged caches."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.attention import core, layouts
from torch_npu._ops.npu.attention.sparse import nsa
from torch_npu._ops.npu.attention.sparse.nsa import COMPRESSION, QKV, SELECTION
from torch_npu._ops.npu.cache import pages

_HEADS = "float scale_value, int head_num, int key_value_head_num"
_MASK_AND_TABLE = "Tensor? atten_mask=None, Tensor? block_table=None"
_SEVERAL_TOKENS = "more than one query token a sequence"


@operator(
    f"npu_nsa_compress_infer.cache(Tensor input, Tensor weight, Tensor slot_mapping, "
    f"{COMPRESSION}, int page_block_size, *, Tensor? block_table=None, "
    "int[]? actual_seq_len=None, Tensor(a!) cache) -> Tensor(a!)"
)
def compress_into_cache(
    x: Tensor, weight: Tensor, slots: Tensor, size: int, stride: int, page_size: int,
    table: Tensor | None, lengths: list[int] | None, cache: Tensor,
) -> Tensor:  # fmt: skip
    """Each sequence that has just completed a window writes it, compressed, to its slot."""
    lengths = lengths or []
    leading = [sum(lengths)] if table is None else [None, page_size]
    checks.require_shape("input", x, (*leading, None, None))
    checks.require_shape(
        "slot_mapping, with an entry for each actual_seq_len,", slots, [len(lengths)]
    )
    checks.require_shape("cache", cache, (None, *x.shape[-2:]))
    nsa.check_compression(x, weight, size, stride)
    checks.limit_dtype([x.dtype], cache=cache)
    if table is not None:
        pages.check_table("block_table", table, len(lengths))
    for i, length in enumerate(lengths if checks.has_values(x) else ()):
        if length >= size and (length - size) % stride == 0:
            tokens = (
                x[: sum(lengths[: i + 1])] if table is None else pages.read(x, table[i], length)
            )
            window = wide(tokens[-size:]).reshape(size, *x.shape[-2:])
            checks.require_indices("slot_mapping", slots[i], 0, len(cache))
            cache[int(slots[i])] = (window * weight[..., None]).sum(0)
    return cache


class _Decoding:
    """Checked arguments. `q` is (sequence, head, 1, width). A mask means nothing for one token."""

    def __init__(self, arguments: dict[str, Any], lengths_name: str) -> None:
        self.layout, heads = arguments["layout"], arguments["head_num"]
        self.kv_heads, self.table = arguments["key_value_head_num"], arguments["block_table"]
        self.lengths, self.caches = arguments[lengths_name] or [], []
        q = layouts.by_head("query", arguments["query"], self.layout, heads)
        self.q = q.transpose(0, 2) if self.layout == "TND" else q
        if self.q.shape[2] > 1 or max(arguments["actual_seq_qlen"] or [1]) > 1:
            checks.absent(_SEVERAL_TOKENS)
        checks.require_choice("head_num", heads, [q.shape[1]])
        batch = self.q.shape[0]
        checks.require(len(self.lengths) == batch, f"{lengths_name} needs {batch} lengths.")
        checks.require(self.table is not None, "block_table is required.")
        pages.check_table("block_table", self.table, batch)
        for name in "key", "value":
            cache, page = arguments[name], (None, arguments["page_block_size"])
            checks.require_shape(name, cache, (*page, None), (*page, self.kv_heads, None))
            self.caches.append(layouts.by_head(name, cache.flatten(2), "BSH", self.kv_heads))
        layouts.check_heads(self.q[:1], self.caches[0][:1], self.caches[1][:1])
        tensors = {name: arguments[name] for name in ("query", "key", "value")}
        checks.limit_same_dtype(checks.HALVES, **tensors)
        self.out = q.new_zeros(*self.q.shape[:3], self.caches[1].shape[3])

    def sequences(self) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        for i, length in enumerate(self.lengths if checks.has_values(self.q) else ()):
            k, v = (pages.read(c.transpose(1, 2), self.table[i], length) for c in self.caches)
            k, v = (layouts.by_head("", wide(t)[None], "BSH", self.kv_heads) for t in (k, v))
            yield i, wide(self.q[i : i + 1]), k, v

    def in_layout(self, x: Tensor) -> Tensor:
        return layouts.from_heads(x.transpose(0, 2) if self.layout == "TND" else x, self.layout)


@operator(
    f"npu_nsa_compress_attention_infer({QKV}, {_HEADS}, {SELECTION}, int page_block_size, "
    f"{COMPRESSION}, *, str layout='TND', {_MASK_AND_TABLE}, Tensor? topk_mask=None, "
    "int[]? actual_seq_qlen=None, int[]? actual_cmp_seq_kvlen=None, "
    "int[]? actual_sel_seq_kvlen=None) -> (Tensor, Tensor)",
    missing=_SEVERAL_TOKENS,
)
def compress_attention_infer(**arguments: Any) -> tuple[Tensor, Tensor]:
    """The first block and the last two are always picked."""
    checks.require_choice("layout", arguments["layout"], ("TND", "BSND"))
    checks.require(arguments["topk_mask"] is None, "topk_mask is reserved, and must be None.")
    ranking = nsa.Ranking(*map(arguments.__getitem__, nsa.Ranking._fields))
    ranking.check()
    call = _Decoding(arguments, "actual_cmp_seq_kvlen")
    pattern = core.Pattern(arguments["scale_value"])
    shape = call.q.shape[0], call.kv_heads, 1, ranking.select_block_count
    indices = call.q.new_zeros(shape, dtype=torch.int32)
    for i, q, k, v in call.sequences():
        call.out[i] = core.forward(q, k, v, pattern).out[0]
        tokens = (k.shape[2] - 1) * ranking.compress_stride + ranking.compress_block_size
        ((_, weights),) = core.probabilities(q, k, pattern)
        importance = ranking.importance(
            weights, call.kv_heads, -(-tokens // ranking.select_block_size)
        )
        importance[..., 0] = importance[..., -2:] = math.inf
        indices[i] = ranking.best(importance)[0]
    return call.in_layout(call.out), call.in_layout(indices)


@operator(
    f"npu_nsa_select_attention_infer({QKV}, Tensor topk_indices, {_HEADS}, {SELECTION}, "
    f"int page_block_size, *, str layout='BSND', {_MASK_AND_TABLE}, int[]? actual_seq_qlen=None, "
    "int[]? actual_seq_kvlen=None) -> Tensor",
    missing=_SEVERAL_TOKENS,
)
def select_attention_infer(*, topk_indices: Tensor, **arguments: Any) -> Tensor:
    checks.require_choice("layout", arguments["layout"], ("BSH", "BSND", "TND"))
    call, size = _Decoding(arguments, "actual_seq_kvlen"), arguments["select_block_size"]
    picks, batch = (call.kv_heads, arguments["select_block_count"]), call.q.shape[0]
    checks.require_shape("topk_indices", topk_indices, (batch, *picks), (batch, 1, *picks))
    checks.limit_dtype([torch.int32], topk_indices=topk_indices)
    nsa.check_block_size("select_block_size", size)
    for i, q, k, v in call.sequences():
        pattern = nsa.selection(
            topk_indices[i].reshape(1, *picks), size, k.shape[2], q.shape[1] // call.kv_heads,
            scale=arguments["scale_value"],
        )  # fmt: skip
        call.out[i] = core.forward(q, k, v, pattern).out[0]
    return call.in_layout(call.out)
