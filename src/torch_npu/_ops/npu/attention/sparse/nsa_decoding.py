"""Native sparse attention for one new token a sequence, over paged caches."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torch_npu._ops.define import A2_A3, checks, operator, wide
from torch_npu._ops.define.forms import Refuses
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
    "int[]? actual_seq_len=None, Tensor(a!) cache) -> Tensor(a!)",
    A2_A3,
)
def compress_into_cache(
    x: Tensor, weight: Tensor, slots: Tensor, size: int, stride: int, page_size: int,
    table: Tensor | None, lengths: list[int] | None, cache: Tensor,
) -> Tensor:  # fmt: skip
    """Each sequence that has just completed a window writes it, compressed, to its slot.

        cache[slot_mapping[b]] = sum over i of the last window's input[i] * weight[i]

    Args:
        input: (blocks, page_block_size, N, D), or (T, N, D) if there is no block_table.
        weight, compress_block_size, compress_stride: as in `npu_nsa_compress`.
        slot_mapping: a slot for each sequence.
        page_block_size, block_table: the tokens in a page, and each sequence's pages.
        actual_seq_len: the lengths, not running totals.
        cache: (slots, N, D). It is updated.

    Returns:
        cache.

    Evidence: op-plugin's _op_plugin_docs.py.
    """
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


class Step(nsa.Attention):
    key_value_head_num: int
    page_block_size: int
    layout: str
    block_table: Tensor | None

    def prepare(self) -> tuple[Tensor, Iterator[tuple[int, Tensor, Tensor, Tensor]]]:
        """A blank result, (sequence, head, 1, width), and each sequence's operands."""
        heads, table = self.key_value_head_num, self.block_table
        lengths = self.actual_seq_kvlen or []
        layouts.count_kv_heads(self.head_num, heads, "head_num", "key_value_head_num")
        q = layouts.by_head("query", self.query, self.layout, self.head_num)
        q = q.transpose(0, 2) if self.layout == "TND" else q
        if q.shape[2] > 1 or max(self.actual_seq_qlen or [1]) > 1:
            checks.absent(_SEVERAL_TOKENS)
        checks.require(len(lengths) == q.shape[0], f"actual_seq_kvlen needs {q.shape[0]} lengths.")
        if table is None:
            checks.refuse("block_table is required.")
        pages.check_table("block_table", table, len(lengths))
        caches, page = {"key": self.key, "value": self.value}, (None, self.page_block_size)
        checks.require_shapes((*page, None), (*page, heads, None), **caches)
        k, v = (layouts.by_head(name, x.flatten(2), "BSH", heads) for name, x in caches.items())
        layouts.check_heads(q[:1], k[:1], v[:1])
        checks.limit_same_dtype(checks.HALVES, query=q, **caches)

        def sequences() -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
            for i, length in enumerate(lengths if checks.has_values(q) else ()):
                k, v = (layouts.from_pages(x, table[i], length, heads) for x in caches.values())
                yield i, q[i : i + 1], k, v

        return q.new_zeros(*q.shape[:3], v.shape[3]), sequences()

    def in_layout(self, x: Tensor) -> Tensor:
        return layouts.from_heads(x.transpose(0, 2) if self.layout == "TND" else x, self.layout)


class Compressed(Step, nsa.Ranking):
    """A step that ranks blocks."""


class Selected(Step, nsa.Selected):
    """A step that attends to picked blocks."""


@operator(
    f"npu_nsa_compress_attention_infer({QKV}, {_HEADS}, {SELECTION}, int page_block_size, "
    f"{COMPRESSION}, *, str layout='TND', {_MASK_AND_TABLE}, Tensor? topk_mask=None, "
    "int[]? actual_seq_qlen=None, int[]? actual_cmp_seq_kvlen=None, "
    "int[]? actual_sel_seq_kvlen=None) -> (Tensor, Tensor)",
    A2_A3,
    aliases={"actual_cmp_seq_kvlen": "actual_seq_kvlen"},
    form=Refuses(reserved="topk_mask"),
    no_effect="atten_mask actual_sel_seq_kvlen",
    missing=_SEVERAL_TOKENS,
)
def compress_attention_infer(call: Compressed) -> tuple[Tensor, Tensor]:
    """`npu_nsa_compress_attention` for one new token a sequence, to paged caches.

        out = softmax(query @ keys^T * scale_value) @ values

    Args:
        query, layout: float16 or bfloat16, in "TND" or "BSND".
        key, value: compressed caches, (blocks, page_block_size, H) or with H split by head.
        head_num, key_value_head_num: the heads of the query, and of the caches.
        scale_value, select_block_size, select_block_count, compress_block_size, compress_stride:
            as in `npu_nsa_compress_attention`.
        page_block_size, block_table: the tokens in a page, and each sequence's pages.
        actual_seq_qlen, actual_cmp_seq_kvlen: ones or None, and the compressed lengths.
        topk_mask: reserved, and must be None. The vendor has no use for atten_mask and
            actual_sel_seq_kvlen either.

    Returns:
        out, and the picked blocks in int32. The first and the last two are always among them.

    Evidence: op-plugin's _op_plugin_docs.py and test_npu_nsa_compress_attention_infer.py.
    """
    checks.require_choice("layout", call.layout, ("TND", "BSND"))
    (out, sequences), heads = call.prepare(), call.key_value_head_num
    pattern = core.Pattern(call.scale_value)
    indices = out.new_zeros(out.shape[0], heads, 1, call.select_block_count, dtype=torch.int32)
    for i, q, k, v in sequences:
        out[i] = core.forward(q, k, v, pattern).out[0]
        tokens = (k.shape[2] - 1) * call.compress_stride + call.compress_block_size
        ((_, weights),) = core.probabilities(q, k, pattern)
        importance = call.importance(weights, heads, -(-tokens // call.select_block_size))
        importance[..., 0] = importance[..., -2:] = math.inf
        indices[i] = call.best(importance)[0]
    return call.in_layout(out), call.in_layout(indices)


@operator(
    f"npu_nsa_select_attention_infer({QKV}, Tensor topk_indices, {_HEADS}, {SELECTION}, "
    f"int page_block_size, *, str layout='BSND', {_MASK_AND_TABLE}, int[]? actual_seq_qlen=None, "
    "int[]? actual_seq_kvlen=None) -> Tensor",
    A2_A3,
    no_effect="atten_mask",
    missing=_SEVERAL_TOKENS,
)
def select_attention_infer(call: Selected) -> Tensor:
    """`npu_nsa_select_attention` for one new token a sequence, to paged caches.

        out = softmax(query @ keys^T * scale_value, over the picked blocks) @ values

    Args:
        query, layout: float16 or bfloat16, in "BSH", "BSND" or "TND".
        key, value, head_num, key_value_head_num, scale_value, page_block_size, block_table,
            actual_seq_qlen: as in `npu_nsa_compress_attention_infer`, but not compressed.
        topk_indices: int32 (B, key heads, select_block_count). -1 picks nothing.
        select_block_size, select_block_count: a block's tokens, and the picks.
        actual_seq_kvlen: the lengths of the keys.

    Returns:
        out.

    Differences: a block that is picked twice counts once, where the chip gathers it twice.

    Evidence: op-plugin's _op_plugin_docs.py.
    """
    checks.require_choice("layout", call.layout, ("BSH", "BSND", "TND"))
    (out, sequences), indices, size = call.prepare(), call.topk_indices, call.select_block_size
    picks, batch = (call.key_value_head_num, call.select_block_count), out.shape[0]
    checks.require_shape("topk_indices", indices, (batch, *picks), (batch, 1, *picks))
    checks.limit_dtype([torch.int32], topk_indices=indices)
    nsa.check_block_size("select_block_size", size)
    for i, q, k, v in sequences:
        picked, group = indices[i].reshape(1, *picks), q.shape[1] // k.shape[1]
        hidden = nsa.unselected(picked, size, k.shape[2], group)
        out[i] = core.forward(q, k, v, core.Pattern(call.scale_value, hidden=hidden)).out[0]
    return call.in_layout(out)
