"""ATB's attention for prompts whose keys, the earlier ones and their own, are in a paged cache."""

from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, checks, operator
from torch_npu._ops.define.forms import Out
from torch_npu._ops.npu.atb import top_level_operator
from torch_npu._ops.npu.attention import core, layouts
from torch_npu._ops.npu.attention.atb import batches
from torch_npu._ops.npu.attention.atb.batches import CACHED, HEADS, TABLE, Paged, PagedInto

_ENCODER_NAMES = {
    "key": "key_cache", "value": "value_cache", "block_tables": "block_table", "seqlen": "seq_len",
    "kv_seqlen": "context_lens", "q_headnum": "num_heads", "kv_headnum": "num_kv_heads",
    "qk_scale": "scale_value",
}  # fmt: skip
_ENCODER_MASKS: dict[object, int | None] = {
    None: None,
    "mask_type_causal_mask": None,
    "mask_type_norm_compress": batches.NORM_COMPRESS,
    "mask_type_alibi_compress": batches.ALIBI_COMPRESS,
    "mask_type_alibi_compress_sort": batches.ALIBI_COMPRESS_SQRT,  # the vendor's spelling
}


@top_level_operator(
    f"_npu_paged_attention_splitfuse({CACHED}, {TABLE}, Tensor mask, Tensor seq_len, {HEADS}, "
    "Tensor(a!) out) -> ()",
    ALL_CHIPS,
)
def splitfuse(call: PagedInto) -> None:
    """`_npu_paged_attention` with any number of new tokens a sequence, as in chunked prefill.

        out = softmax(query @ keys^T * scale_value + mask) @ values

    Args:
        query, key_cache, value_cache, block_table, context_lens, num_kv_heads, num_heads,
            scale_value, out: as in `_npu_paged_attention`, with the queries end to end.
        mask: (tokens, keys), with a row for each query.
        seq_len: how many queries each sequence has, in int32.

    Returns:
        Nothing.

    Differences: the mask must be in ordinary order, not the NZ order that the 310P takes.

    Evidence: op-plugin's PagedAttentionSplitfuse.cpp and test_atb_paged_attention_splitfuse.py.
    """
    call.fill(batches.by_query(call.mask))


@top_level_operator(
    f"_npu_paged_attention_splitfuse_v2({CACHED}, {TABLE}, Tensor mask, Tensor seq_len, "
    f"{HEADS}, *, int? mask_type=5, Tensor(a!) out) -> ()",
    ALL_CHIPS,
)
def splitfuse_v2(call: PagedInto) -> None:
    """Causal `_npu_paged_attention_splitfuse`. The queries are their sequence's last tokens.

        out = softmax(query @ keys^T * scale_value, over the keys up to each query) @ values

    Args:
        query, key_cache, value_cache, block_table, context_lens, seq_len, num_kv_heads, num_heads,
            scale_value, out: as in `_npu_paged_attention_splitfuse`.
        mask: nonzero above its diagonal, and only there. Any other draws a warning.
        mask_type: 5 or None.

    Returns:
        Nothing.

    Evidence: op-plugin's PagedAttentionSplitfuseV2.cpp, and vllm-ascend's
    _310p/attention/attention_v1.py.
    """
    checks.require_choice("mask_type", call.mask_type, (5, None))
    call.fill(batches.compressed(call, batches.NORM_COMPRESS))


def _after_prefix(call: Paged, kind: object) -> batches.Masking:
    """`kind` is that of a compressed mask, or None for a causal pattern with no mask."""
    masking = batches.causal if kind is None else batches.compressed(call, kind)
    checks.require_rank("key_cache", call.key_cache, 3, 4)
    size = call.key_cache.shape[1]
    checks.limit(size >= 128, f"the block size is {size}, but it must be at least 128")

    def checked(span: layouts.Span) -> core.Pattern:
        queries, keys = span.size
        checks.require(queries <= keys, f"a sequence has {queries} queries but only {keys} keys.")
        return masking(span)

    return checked


@top_level_operator(
    f"_npu_flash_attention_qlens({CACHED}, Tensor block_table, Tensor mask, Tensor seq_len, "
    f"Tensor context_lens, {HEADS}, Tensor(a!) out) -> ()",
    ALL_CHIPS,
)
@operator(
    f"atb::_npu_flash_attention_prefix_v2.out({CACHED}, Tensor block_table, Tensor mask, "
    "SymInt[] seq_len, SymInt[] context_lens, *, Tensor? slopes=None, int kernel_type=1, "
    "int mask_type=3, int num_kv_heads=0, int num_heads=0, float scale_value=1, Tensor(a!) out) "
    "-> Tensor(a!)",
    ALL_CHIPS,
    no_effect="kernel_type",
    missing=batches.ALIBI_BY_HEAD,
)
def flash_attention_prefix(call: PagedInto) -> Tensor:
    """Causal attention for prompts whose start was cached. The queries are the last tokens.

        out = softmax(query @ keys^T * scale_value + bias, over the keys up to each query) @ values

    Args:
        query, key_cache, value_cache, block_table, context_lens, seq_len, num_kv_heads, num_heads,
            scale_value, out: as in `_npu_paged_attention_splitfuse`. Blocks hold 128 or more.
        mask: a compressed causal mask, nonzero above its diagonal.
        mask_type, slopes: in `_prefix_v2`, 3 has no bias, and 4 and 5 have the ALiBi of
            `_npu_flash_attention_v2`, which is a guess.

    Returns:
        out from `_prefix_v2`, and nothing from `_qlens`.

    Evidence: op-plugin's SelfAttentionQlensAtb.cpp, SelfAttentionPrefixAtbV2.cpp and
    test_atb_flash_attention_qlens.py. vllm-ascend's issue 732 gives the block size.
    """
    kind = batches.NORM_COMPRESS if call.mask_type is None else call.mask_type
    checks.require_choice("mask_type", kind, (3, 4, 5))
    return call.fill(_after_prefix(call, kind))


@operator(
    "atb::npu_self_attention_prefix_encoder(Tensor query, Tensor key, Tensor value, "
    "Tensor block_tables, SymInt[] seqlen, SymInt[] kv_seqlen, int q_headnum, float qk_scale, "
    "int kv_headnum, *, Tensor? mask=None, Tensor? slopes=None, str? mask_type=None) -> Tensor",
    ALL_CHIPS,
    out=Out("output"),
    aliases=_ENCODER_NAMES,
    missing=batches.ALIBI_BY_HEAD,
)
def prefix_encoder(call: Paged) -> Tensor:
    """`_npu_flash_attention_prefix_v2` under other names, which can also do without a mask.

        out = softmax(query @ keys^T * qk_scale + bias, over the keys up to each query) @ values

    Args:
        query, mask, slopes: as in `_npu_flash_attention_prefix_v2`.
        key, value, block_tables: its caches, which have one shape here, and its block_table.
        seqlen, kv_seqlen: how many queries and keys each sequence has.
        q_headnum, kv_headnum, qk_scale: its num_heads, num_kv_heads and scale_value.
        mask_type: "mask_type_causal_mask", the default, takes no mask. "mask_type_norm_compress",
            "mask_type_alibi_compress" and "mask_type_alibi_compress_sort" are its 3, 4 and 5.

    Returns:
        out, like query.

    Evidence: op-plugin's SelfAttentionPrefixEncoderAtb.cpp.
    """
    checks.require_choice("mask_type", call.mask_type, _ENCODER_MASKS)
    kind, query = _ENCODER_MASKS[call.mask_type], call.query
    checks.require(
        kind is not None or (call.mask is None and call.slopes is None),
        "'mask_type_causal_mask' takes no mask or slopes.",
    )
    checks.require_shape("value_cache", call.value_cache, call.key_cache.shape)
    result = call.attend(_after_prefix(call, kind))
    return layouts.from_heads(result, "TND").reshape(query.shape).to(query.dtype)
