"""ATB's attention of one new token a sequence to a paged cache."""

import dataclasses

import torch
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, checks, operator
from torch_npu._ops.define.forms import Workspace
from torch_npu._ops.npu.atb import top_level_operator
from torch_npu._ops.npu.attention.atb import batches
from torch_npu._ops.npu.attention.atb.batches import CACHED, HEADS, TABLE, PagedInto
from torch_npu._ops.npu.cache import pages
from torch_npu._ops.npu.quant.integers import scale_values

_V2 = (
    "Tensor query, Tensor key_cache, Tensor block_table, SymInt[] context_lens, *, "
    "Tensor? value_cache=None, Tensor? mask=None, int num_kv_heads=0, int num_heads=0, "
    "float scale_value=1.0, int mask_type=0"
)
_OFFLINE = "quant_type 2, offline quantisation of the probabilities,"
_ACL_DTYPES = {1: torch.float16, 27: torch.bfloat16}


@top_level_operator(
    f"_npu_paged_attention_get_workspace({CACHED}, {HEADS}, {TABLE}, Tensor(a!) out) -> Tensor",
    ALL_CHIPS,
    form=Workspace(),
)
@top_level_operator(
    f"_npu_paged_attention({CACHED}, {HEADS}, {TABLE}, Tensor(a!) out, *, "
    "Tensor? workspace=None) -> ()",
    ALL_CHIPS,
    no_effect="workspace",
)
def paged_attention(call: PagedInto) -> None:
    """Attention of one new token a sequence to a paged cache.

        keys = key_cache[block_table[i]], cut to context_lens[i] tokens; values likewise
        out[i] = softmax(query[i] @ keys^T * scale_value) @ values

    Args:
        query: float16 or bfloat16, (B, heads, size) or with the last two merged.
        key_cache, value_cache: (blocks, block size, heads, size), with the last two merged, or in
            NZ order.
        num_heads, num_kv_heads: the second divides the first, and 0 means as many.
        scale_value: multiplies the scores.
        block_table, context_lens: each sequence's blocks and its length, in int32.
        out: gets the result, in either of the query's shapes.

    Returns:
        Nothing.

    Differences: a block or a length out of range is an error. Scores stay in float32. The dtypes
    are taken to be those of `_npu_flash_attention`, and no limit on sizes is checked.

    Evidence: op-plugin's PagedAttentionAtb.cpp and test_atb_paged_attention.py, and vllm-ascend's
    _310p/attention/attention_v1.py.
    """
    call.fill()


@operator(
    f"atb::_npu_paged_attention_v2_get_workspace({_V2}, Tensor(a!) out) -> Tensor",
    ALL_CHIPS,
    form=Workspace(),
)
@operator(
    f"atb::_npu_paged_attention_v2.out({_V2}, Tensor? workspace=None, Tensor(a!) out)"
    " -> Tensor(a!)",
    ALL_CHIPS,
    no_effect="workspace",
)
def paged_attention_v2(call: PagedInto) -> Tensor:
    """`_npu_paged_attention` with ALiBi.

        out[i] = softmax(query[i] @ keys^T * scale_value + mask[i]) @ values

    Args:
        query, key_cache, value_cache, block_table, context_lens, num_kv_heads, num_heads,
            scale_value, out: as in `_npu_paged_attention`.
        mask_type, mask: 0 and None, or 2 and a bias of shape (B, heads, 1, keys). One with no B
            serves all.

    Returns:
        out.

    Differences: the mask's shapes are a guess.

    Evidence: op-plugin's PagedAttentionAtbV2.cpp.
    """
    mask, kind, row = call.mask, call.mask_type, (call.num_heads, 1, None)
    checks.require_choice("mask_type", kind, (0, batches.ALIBI))
    checks.require((mask is None) == (kind == 0), "mask goes with mask_type 2, and only with it.")
    checks.require_shape("mask", mask, (len(call.context_lens), *row), row)
    return call.fill(batches.unmasked if mask is None else batches.added(mask))


class Latent(PagedInto):
    mla_vheadsize: int


@top_level_operator(
    f"_npu_paged_attention_mla(Tensor query, Tensor key_cache, {HEADS}, {TABLE}, "
    "int mla_vheadsize, Tensor(a!) out) -> ()",
    ALL_CHIPS,
)
def paged_attention_mla(call: Latent) -> None:
    """`_npu_paged_attention` in which each value is the start of its key.

        value_cache = key_cache[..., :mla_vheadsize]

    Args:
        query, num_kv_heads, num_heads, scale_value, block_table, context_lens, out: as in
            `_npu_paged_attention`.
        key_cache: (blocks, block size, heads, size).
        mla_vheadsize: the width of a value.

    Returns:
        Nothing.

    Evidence: op-plugin's PagedAttentionMlaAtb.cpp.
    """
    cache, width = call.key_cache, call.mla_vheadsize
    checks.require_shape("key_cache", cache, (None, None, call.num_kv_heads or None, None))
    checks.require(
        0 < width <= cache.shape[3],
        f"mla_vheadsize is {width}, but it must be from 1 to {cache.shape[3]}.",
    )
    dataclasses.replace(call, value_cache=cache[..., :width]).fill()


class Quantised(PagedInto):
    value_cache: Tensor
    quant_type: int
    outdata_type: int
    k_descale: Tensor
    v_descale: Tensor


@top_level_operator(
    f"_npu_paged_attention_quant({CACHED}, {HEADS}, {TABLE}, int quant_type, int outdata_type, "
    "Tensor k_descale, Tensor v_descale, Tensor(a!) out) -> ()",
    ALL_CHIPS,
    missing=_OFFLINE.rstrip(","),
)
def paged_attention_quant(call: Quantised) -> None:
    """`_npu_paged_attention` to int8 caches.

        out[i] = softmax(query[i] @ (keys * k_descale)^T * scale_value) @ (values * v_descale)

    Args:
        query, key_cache, value_cache, num_kv_heads, num_heads, scale_value, block_table,
            context_lens, out: as in `_npu_paged_attention`.
        quant_type: 1 has a scale for each channel of a cache. 3 has an int8 query too, and a scale
            for each of its heads.
        k_descale, v_descale: float32, or packed in int64.
        outdata_type: in type 3, 1 for float16 or 27 for bfloat16. Type 1 keeps the query's dtype.

    Returns:
        Nothing.

    Differences: in type 3 the chip rounds the probabilities to int8. Here they stay in float32.

    Evidence: op-plugin's Fa3Atb.cpp and test_atb_paged_attention_quant.py.
    """
    checks.require_choice("quant_type", call.quant_type, (1, 2, 3))
    if call.quant_type == 2:
        checks.absent(_OFFLINE)
    scales = {"k_descale": call.k_descale, "v_descale": call.v_descale}
    by_head = call.quant_type == 3
    checks.limit_dtype([torch.float32, torch.int64], **scales)
    for name, cache in zip(scales, (call.key_cache, call.value_cache), strict=True):
        count = call.num_heads if by_head else pages.token_width(cache)
        checks.require_shape(name, scales[name], [count])
    key_scale, value_scale = map(scale_values, scales.values())
    if by_head:
        checks.require_choice("outdata_type", call.outdata_type, _ACL_DTYPES)
        result = call.attend(dtypes=[torch.int8], query_scales=key_scale)
        result *= value_scale[:, None, None]
    else:
        result = call.attend(channel_scales=[key_scale, value_scale])
    batches.fill(call.out, result, _ACL_DTYPES[call.outdata_type] if by_head else call.query.dtype)
