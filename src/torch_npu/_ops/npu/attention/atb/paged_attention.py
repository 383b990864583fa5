"""ATB's attention to a paged KV cache: for decoding steps, and for prompts with a cached start."""

import itertools
from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks, variants
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.atb import top_level_operator
from torch_npu._ops.npu.attention import sequence as core
from torch_npu._ops.npu.attention.atb import batches
from torch_npu._ops.npu.cache import pages
from torch_npu._ops.npu.quant.integers import scale_values

_CACHED = "Tensor query, Tensor key_cache, Tensor value_cache"
_HEADS = "int num_kv_heads, int num_heads, float scale_value"
_TABLE = "Tensor block_table, Tensor context_lens"
_ON_HOST = ["context_lens", "seq_len"]
_V2 = (
    "Tensor query, Tensor key_cache, Tensor block_table, SymInt[] context_lens, *, "
    "Tensor? value_cache=None, Tensor? mask=None, int num_kv_heads=0, int num_heads=0, "
    "float scale_value=1.0, int mask_type=0"
)
_OFFLINE = "quant_type 2, offline quantisation of the probabilities,"
_ACL_DTYPES = {1: torch.float16, 27: torch.bfloat16}


def _attend(
    given: dict[str, Any],
    masking: batches.Masking = batches.unmasked,
    dtypes: Any = checks.HALVES,
    query_scales: Tensor | None = None,
    channel_scales: list[Tensor] | None = None,
) -> Tensor:
    """The unrounded result. Without `seq_len` each sequence has one query."""
    heads = given["num_heads"]
    kv_heads = core.check_heads(("num_heads", heads), ("num_kv_heads", given["num_kv_heads"]))
    query = batches.by_head("query", given["query"], heads)
    caches = {n: batches.cache_pages(n, given[n], kv_heads) for n in ("key_cache", "value_cache")}
    key_size, value_size = (batches.head_size(cache, kv_heads) for cache in caches.values())
    batches.require_query_size(query, "key_cache", key_size)
    checks.limit_same_dtype(dtypes, query=query, mask=given.get("mask"))
    checks.limit_dtype([torch.int8 if channel_scales else query.dtype], **caches)
    checks.limit_range("the head size of key_cache", key_size, 1, 576)
    checks.limit_range("the head size of value_cache", value_size, 1, 576)
    block_size = caches["key_cache"].shape[1]
    checks.limit_multiple("the block size", block_size, 16)
    checks.limit_range("the block size", block_size, 16, 128 if key_size > 256 else 256)

    counts = batches.lengths_of("seq_len", given["seq_len"]) if "seq_len" in given else None
    batch = query.shape[0] if counts is None else len(counts)
    lengths = batches.lengths_of("context_lens", given["context_lens"], batch)
    table = "block_table", given["block_table"]
    keys: Any = batches.paged(list(caches.values()), kv_heads, table, lengths)
    if channel_scales:
        key_scale, value_scale = (scale.view(kv_heads, -1) for scale in channel_scales)
        keys = ((key * key_scale, value * value_scale) for key, value in keys)
    if query_scales is not None:
        query = query * query_scales[:, None]
    scale = given["scale_value"]
    return batches.attend(query, ("seq_len", counts), keys, value_size, scale, masking)[0]


def _attend_into_out(given: dict[str, Any], masking: batches.Masking = batches.unmasked) -> Tensor:
    return batches.fill("out", given["out"], _attend(given, masking), given["query"].dtype)


@top_level_operator(
    f"_npu_paged_attention({_CACHED}, {_HEADS}, {_TABLE}, Tensor(a!) out, *, "
    "Tensor? workspace=None) -> ()",
    host_arguments=_ON_HOST[:1],
)
def paged_attention(**given: Any) -> None:
    _attend_into_out(given)


top_level_operator(
    f"_npu_paged_attention_get_workspace({_CACHED}, {_HEADS}, {_TABLE}, Tensor(a!) out) -> Tensor",
    host_arguments=_ON_HOST[:1],
)(variants.workspace_of(paged_attention))


@operator(
    f"atb::_npu_paged_attention_v2.out({_V2}, Tensor? workspace=None, Tensor(a!) out) -> Tensor(a!)"
)
def paged_attention_v2(**given: Any) -> Tensor:
    mask, kind = given["mask"], given["mask_type"]
    checks.require(given["value_cache"] is not None, "value_cache is required.")
    checks.require_choice("mask_type", kind, (0, batches.ALIBI))
    checks.require((mask is None) == (kind == 0), "mask goes with mask_type 2, and only with it.")
    if mask is None:
        return _attend_into_out(given)
    row = (given["num_heads"], 1, None)
    checks.require_shape("mask", mask, (len(given["context_lens"]), *row), row)
    return _attend_into_out(
        given,
        lambda number, *sizes: batches.bias(mask[number] if mask.dim() == 4 else mask, *sizes),
    )


operator(f"atb::_npu_paged_attention_v2_get_workspace({_V2}, Tensor(a!) out) -> Tensor")(
    variants.workspace_of(paged_attention_v2)
)


@top_level_operator(
    f"_npu_paged_attention_mla(Tensor query, Tensor key_cache, {_HEADS}, {_TABLE}, "
    "int mla_vheadsize, Tensor(a!) out) -> ()",
    host_arguments=_ON_HOST[:1],
)
def paged_attention_mla(*, mla_vheadsize: int, **given: Any) -> None:
    """The values are the start of the keys."""
    cache = given["key_cache"]
    checks.require_shape("key_cache", cache, (None, None, given["num_kv_heads"] or None, None))
    checks.require(
        0 < mla_vheadsize <= cache.shape[3],
        f"mla_vheadsize is {mla_vheadsize}, but it must be from 1 to {cache.shape[3]}.",
    )
    _attend_into_out(given | {"value_cache": cache[..., :mla_vheadsize]})


@top_level_operator(
    f"_npu_paged_attention_quant({_CACHED}, {_HEADS}, {_TABLE}, int quant_type, int outdata_type, "
    "Tensor k_descale, Tensor v_descale, Tensor(a!) out) -> ()",
    host_arguments=_ON_HOST[:1],
    missing=_OFFLINE.rstrip(","),
)
def paged_attention_quant(*, quant_type: int, outdata_type: int, **given: Any) -> None:
    """Type 1 has int8 caches with a scale for each channel; 3 an int8 query too, and one a head."""
    checks.require_choice("quant_type", quant_type, (1, 2, 3))
    if quant_type == 2:
        checks.absent(_OFFLINE)
    scales = {name: given[name] for name in ("k_descale", "v_descale")}
    checks.limit_dtype([torch.float32, torch.int64], **scales)
    key_scale, value_scale = map(scale_values, scales.values())
    if quant_type == 1:
        for (name, scale), cache in zip(scales.items(), ("key_cache", "value_cache"), strict=True):
            checks.require_shape(name, scale, (pages.token_width(given[cache]),))
        result = _attend(given, channel_scales=[key_scale, value_scale])
        batches.fill("out", given["out"], result, given["query"].dtype)
        return
    checks.require_choice("outdata_type", outdata_type, _ACL_DTYPES)
    for name, scale in scales.items():
        checks.require_shape(name, scale, (given["num_heads"],))
    result = _attend(given, dtypes=[torch.int8], query_scales=key_scale) * value_scale[:, None]
    batches.fill("out", given["out"], result, _ACL_DTYPES[outdata_type])


@top_level_operator(
    f"_npu_paged_attention_splitfuse({_CACHED}, {_TABLE}, Tensor mask, Tensor seq_len, {_HEADS}, "
    "Tensor(a!) out) -> ()",
    host_arguments=_ON_HOST,
)
def paged_attention_splitfuse(**given: Any) -> None:
    """The mask has a row for each query, to be added to its scores."""
    mask = given["mask"]
    checks.require_rank("mask", mask, 2)
    starts = [0, *itertools.accumulate(batches.lengths_of("seq_len", given["seq_len"]))]
    _attend_into_out(given, lambda number, *sizes: batches.bias(mask[starts[number] :], *sizes))


@top_level_operator(
    f"_npu_paged_attention_splitfuse_v2({_CACHED}, {_TABLE}, Tensor mask, Tensor seq_len, "
    f"{_HEADS}, *, int? mask_type=5, Tensor(a!) out) -> ()",
    host_arguments=_ON_HOST,
)
def paged_attention_splitfuse_v2(*, mask_type: int | None, **given: Any) -> None:
    checks.require_choice("mask_type", mask_type, (5, None))
    core.check_triangle("mask", given["mask"])
    _attend_into_out(given, batches.causal)


def _attend_after_prefix(given: dict[str, Any], kind: int | None) -> Tensor:
    """`kind` is that of a compressed mask, or None for a causal pattern with no mask."""
    masking: batches.Masking = batches.causal
    if kind is not None:
        masking = batches.compressed(kind, given["mask"], given.get("slopes"), given["num_heads"])

    def after_whole_blocks(number: int, queries: int, keys: int) -> core.Visibility:
        checks.require(queries <= keys, f"a sequence has {queries} queries but only {keys} keys.")
        checks.limit_multiple("the number of keys before a sequence's queries", keys - queries, 128)
        return masking(number, queries, keys)

    checks.require_rank("key_cache", given["key_cache"], 3, 4)
    checks.limit_choice("the block size", given["key_cache"].shape[1], [128])
    result = _attend(given, after_whole_blocks)
    checks.limit_range("the head size", result.shape[-1], 1, 128)
    return result


@top_level_operator(
    f"_npu_flash_attention_qlens({_CACHED}, Tensor block_table, Tensor mask, Tensor seq_len, "
    f"Tensor context_lens, {_HEADS}, Tensor(a!) out) -> ()",
    host_arguments=_ON_HOST,
)
@operator(
    f"atb::_npu_flash_attention_prefix_v2.out({_CACHED}, Tensor block_table, Tensor mask, "
    "SymInt[] seq_len, SymInt[] context_lens, *, Tensor? slopes=None, int kernel_type=1, "
    "int mask_type=3, int num_kv_heads=0, int num_heads=0, float scale_value=1, Tensor(a!) out) "
    "-> Tensor(a!)",
    missing=batches.ALIBI_BY_HEAD,
)
def flash_attention_prefix(*, kernel_type: int = 1, mask_type: int = 3, **given: Any) -> Tensor:
    checks.limit_choice("kernel_type", kernel_type, [1])
    checks.require_choice("mask_type", mask_type, (3, 4, 5))
    result = _attend_after_prefix(given, mask_type)
    return batches.fill("out", given["out"], result, given["query"].dtype)


_PREFIX_ENCODER = (
    "Tensor query, Tensor key, Tensor value, Tensor block_tables, SymInt[] seqlen, "
    "SymInt[] kv_seqlen, int q_headnum, float qk_scale, int kv_headnum, *, Tensor? mask=None, "
    "Tensor? slopes=None, str? mask_type=None"
)
_PREFIX_ENCODER_NAMES = {
    "key": "key_cache", "value": "value_cache", "block_tables": "block_table", "seqlen": "seq_len",
    "kv_seqlen": "context_lens", "q_headnum": "num_heads", "kv_headnum": "num_kv_heads",
    "qk_scale": "scale_value",
}  # fmt: skip
_PREFIX_MASKS = {
    None: None,
    "mask_type_causal_mask": None,
    "mask_type_norm_compress": batches.NORM_COMPRESS,
    "mask_type_alibi_compress": batches.ALIBI_COMPRESS,
    "mask_type_alibi_compress_sort": batches.ALIBI_COMPRESS_SQRT,  # the vendor's spelling
}


@operator(
    f"atb::npu_self_attention_prefix_encoder({_PREFIX_ENCODER}) -> Tensor",
    missing=batches.ALIBI_BY_HEAD,
)
def prefix_encoder(*, mask_type: str | None, **given: Any) -> Tensor:
    checks.require_choice("mask_type", mask_type, _PREFIX_MASKS)
    kind, query = _PREFIX_MASKS[mask_type], given["query"]
    checks.require(
        kind is not None or (given["mask"] is None and given["slopes"] is None),
        "'mask_type_causal_mask' takes no mask or slopes.",
    )
    checks.require_shape("value", given["value"], given["key"].shape)
    with variants.renamed(given, _PREFIX_ENCODER_NAMES) as arguments:
        return _attend_after_prefix(arguments, kind).reshape(query.shape).to(query.dtype)


operator(
    f"atb::npu_self_attention_prefix_encoder.out({_PREFIX_ENCODER}, Tensor(a!) output) "
    "-> Tensor(a!)",
    missing=batches.ALIBI_BY_HEAD,
)(variants.into(prefix_encoder, "output"))
