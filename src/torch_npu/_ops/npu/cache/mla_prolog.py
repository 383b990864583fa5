"""The projections, norms, rope and cache writes that precede multi-head latent attention."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks, dtype_codes, variants
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu import spans
from torch_npu._ops.npu.cache import pages
from torch_npu._ops.npu.cache.latent import HEAD_COUNTS
from torch_npu._ops.npu.layers.rms_norm import normalise
from torch_npu._ops.npu.layers.rope import rotate_deinterleaved
from torch_npu._ops.npu.quant.integers import quantise, quantise_rows

_INPUTS = (
    "Tensor token_x, Tensor weight_dq, Tensor weight_uq_qr, Tensor weight_uk, "
    "Tensor weight_dkv_kr, Tensor rmsnorm_gamma_cq, Tensor rmsnorm_gamma_ckv, Tensor rope_sin, "
    "Tensor rope_cos"
)
_SCALES = (
    "Tensor? dequant_scale_x=None, Tensor? dequant_scale_w_dq=None, "
    "Tensor? dequant_scale_w_uq_qr=None, Tensor? dequant_scale_w_dkv_kr=None, "
    "Tensor? quant_scale_ckv=None, Tensor? quant_scale_ckr=None, Tensor? smooth_scales_cq=None"
)
_OPTIONS = (
    'float rmsnorm_epsilon_cq=1e-05, float rmsnorm_epsilon_ckv=1e-05, str cache_mode="PA_BSND"'
)
_OLD = (
    f"({_INPUTS}, Tensor cache_index, Tensor kv_cache, Tensor kr_cache, *, {_SCALES}, {_OPTIONS})"
)
_V3 = (
    f"({_INPUTS}, {{}} kv_cache, {{}} kr_cache, *, Tensor? cache_index=None, {_SCALES}, "
    f"Tensor? actual_seq_len=None, Tensor? k_nope_clip_alpha=None, {_OPTIONS}, "
    "bool query_norm_flag=False, int weight_quant_mode=0, int kv_cache_quant_mode=0, "
    "int query_quant_mode=0, int ckvkr_repo_mode=0, int quant_scale_repo_mode=0, "
    "int tile_size=128, float qc_qr_scale=1.0, float kc_scale=1.0, int? token_x_dtype=None, "
    "int? weight_dq_dtype=None, int? weight_uq_qr_dtype=None, int? weight_dkv_kr_dtype=None, "
    "int? kv_cache_dtype=None)"
)
_CACHE_MODES = ("PA_BSND", "PA_NZ", "PA_BLK_BSND", "PA_BLK_NZ", "BSND", "TND")
_HIDDEN_SIZES = (1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192)
# kv_cache_quant_mode, and those that each weight_quant_mode allows.
_PLAIN, _BY_TENSOR, _BY_CHANNEL, _BY_TILE = range(4)
_CACHE_QUANT_MODES = {
    0: [_PLAIN],
    1: [_PLAIN, _BY_CHANNEL, _BY_TILE],
    2: [_PLAIN, _BY_TENSOR, _BY_TILE],
}


def _check_weight_formats(**given: Any) -> None:
    for name in ("weight_dq", "weight_uq_qr", "weight_dkv_kr"):
        checks.limit(
            given[name].device.type != "npu" or pages.is_nz(given[name]),
            f"{name} must be in the FRACTAL_NZ format, from npu_format_cast({name}, 29),",
        )


@operator(
    f"npu_mla_prolog_v3{_V3.format('Tensor(a!)', 'Tensor(b!)')} "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    check_on_npu=_check_weight_formats,
)
def prolog(**given: Any) -> tuple[Tensor, ...]:
    dtype_codes.refuse_overrides(**{n: v for n, v in given.items() if n.endswith("_dtype")})
    call = SimpleNamespace(**given)
    _check_sizes(call)
    _check_quantisation(call)
    rows, (heads, size, rank) = call.token_x.shape[:-1], call.weight_uk.shape
    x = wide(call.token_x).flatten(0, -2)
    cos, sin = (table.flatten(0, -2)[:, None] for table in (call.rope_cos, call.rope_sin))
    if call.dequant_scale_x is not None:
        x = x * call.dequant_scale_x.reshape(-1, 1)
    dtype, unused = cos.dtype, x.new_empty(0, dtype=torch.float32)

    latent = _project(x, call.weight_dq, call.dequant_scale_w_dq)
    latent = normalise(latent, call.rmsnorm_gamma_cq, call.rmsnorm_epsilon_cq)[0] * call.qc_qr_scale
    norm, norm_scales = latent.to(dtype), unused
    if call.weight_quant_mode:
        smooth = 1 if call.smooth_scales_cq is None else call.smooth_scales_cq
        norm, norm_scales = quantise_rows(latent * smooth)
        norm_scales = norm_scales[:, None]
        latent = norm * norm_scales
    both = _project(latent, call.weight_uq_qr, call.dequant_scale_w_uq_qr).unflatten(1, (heads, -1))
    query = (both[..., :size].transpose(0, 1) @ wide(call.weight_uk)).transpose(0, 1)
    query_rope = rotate_deinterleaved(both[..., size:], cos, sin)
    query_scales = unused
    if call.kv_cache_quant_mode == _BY_TENSOR:
        # Attention scales the sum of both parts' scores, so the rope part is put in the same units.
        query, query_scales = quantise_rows(query)
        query_scales = query_scales[..., None]
        divisors = query_scales.masked_fill(query_scales == 0, 1)
        query_rope = query_rope * call.quant_scale_ckv.flatten()[0] / divisors
    else:
        query = query.to(dtype)

    both = _project(x, call.weight_dkv_kr, call.dequant_scale_w_dkv_kr)[:, None]
    key = normalise(both[..., :rank], call.rmsnorm_gamma_ckv, call.rmsnorm_epsilon_ckv)[0]
    _store(call, key * call.kc_scale, rotate_deinterleaved(both[..., rank:], cos, sin))
    if call.query_norm_flag:
        norm = norm.unflatten(0, rows)
    else:
        norm, norm_scales = norm.new_empty(0), unused
    query_rope = query_rope.to(dtype)
    return query.unflatten(0, rows), query_rope.unflatten(0, rows), query_scales, norm, norm_scales


operator(
    f"npu_mla_prolog_v3_functional{_V3.format('Tensor', 'Tensor')} "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    check_on_npu=_check_weight_formats,
)(variants.on_copies(prolog, "kv_cache", "kr_cache"))


@variants.operator_with_hidden_writes(
    f"npu_mla_prolog_v2{_OLD} -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    written=["kv_cache", "kr_cache"],
    new_results=3,
    results=lambda given, *new: (*new[:2], given["kv_cache"], given["kr_cache"], new[2]),
    check_on_npu=_check_weight_formats,
)
def prolog_v2(**given: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The older versions infer the modes from the dtypes."""
    checks.require_choice("cache_mode", given["cache_mode"], _CACHE_MODES[:2])
    whole = given["token_x"].dtype == torch.int8
    cache_mode = _PLAIN
    if given["kv_cache"].dtype == torch.int8:
        cache_mode = _BY_TENSOR if whole else _BY_CHANNEL
    query, rope, scales, *_ = prolog(
        **given,
        weight_quant_mode=2 if whole else int(given["weight_uq_qr"].dtype == torch.int8),
        kv_cache_quant_mode=cache_mode,
        query_quant_mode=int(cache_mode == _BY_TENSOR),
        query_norm_flag=False, ckvkr_repo_mode=0, quant_scale_repo_mode=0,
        qc_qr_scale=1.0, kc_scale=1.0, k_nope_clip_alpha=None,
    )  # fmt: skip
    return query, rope, scales if cache_mode == _BY_TENSOR else scales.new_zeros(1)


@variants.operator_with_hidden_writes(
    f"npu_mla_prolog{_OLD} -> (Tensor, Tensor, Tensor, Tensor)",
    written=["kv_cache", "kr_cache"],
    new_results=2,
    results=lambda given, *new: (*new, given["kv_cache"], given["kr_cache"]),
    check_on_npu=_check_weight_formats,
)
def prolog_v1(**given: Any) -> tuple[Tensor, Tensor]:
    checks.require(given["token_x"].is_floating_point(), "token_x must be of a floating dtype.")
    return prolog_v2(**given)[:2]


def _project(x: Tensor, weight: Tensor, scale: Tensor | None) -> Tensor:
    product = x @ weight.to(x.dtype)
    return product if scale is None else product * scale


def _store(call: Any, key: Tensor, rope: Tensor) -> None:
    mode, parts = call.kv_cache_quant_mode, {"kv_cache": key, "kr_cache": rope}
    if mode == _BY_TENSOR:
        parts["kv_cache"] = quantise(key * call.quant_scale_ckv.flatten()[0])
    elif mode == _BY_CHANNEL:
        parts["kv_cache"] = quantise(key * call.quant_scale_ckv)
        parts["kr_cache"] = quantise(rope * call.quant_scale_ckr)
    elif mode == _BY_TILE:  # int8 values, then the bytes of the rope part and of the scales
        tiles = key.unflatten(-1, (-1, call.tile_size))
        alpha = 1 if call.k_nope_clip_alpha is None else call.k_nope_clip_alpha
        scales = (tiles.abs().amax(-1).clamp(min=1e-8) * alpha / 127).float()
        values = quantise((tiles / scales[..., None]).clamp(-127, 127)).flatten(-2)
        tail = [part.view(torch.int8) for part in (rope.to(call.rope_cos.dtype), scales)]
        parts = {"kv_cache": torch.cat([values, *tail], -1)}
    for name, tokens in parts.items():
        cache = getattr(call, name)
        if not call.cache_mode.startswith("PA"):
            checks.require_rank("token_x", call.token_x, len(call.cache_mode) - 1)
            tokens = tokens.unflatten(0, call.token_x.shape[:-1])
            checks.require_shape(name, cache, tokens.shape)
            cache.copy_(tokens)
            continue
        checks.require_shape(name, cache, (None, None, *tokens.shape[1:]))
        checks.require(call.cache_index is not None, "a paged cache_mode needs cache_index.")
        checks.limit_multiple(f"the block size of {name}", cache.shape[1], 16)
        checks.limit_range(f"the block size of {name}", cache.shape[1], 16, 1024)
        if checks.has_values(cache) and cache.numel():
            view = pages.as_nz(name, cache) if call.cache_mode.endswith("NZ") else cache
            pages.write(name, view, ("cache_index", _slots(call, cache.shape[1])), tokens)


def _slots(call: Any, block_size: int) -> Tensor:
    rows = call.token_x.shape[:-1]
    if "BLK" not in call.cache_mode:
        checks.require_shape("cache_index", call.cache_index, rows)
        return call.cache_index
    if len(rows) == 2:
        lengths = [rows[1]] * rows[0]
    else:
        checks.require(call.actual_seq_len is not None, "this cache_mode needs actual_seq_len.")
        runs = spans.packed("actual_seq_len", call.actual_seq_len.tolist(), rows[0], totals=True)
        lengths = list(map(spans.size, runs))
    return pages.block_slots(call.cache_index, lengths, block_size, "cache_index")


def _check_sizes(call: Any) -> None:
    checks.require_choice("cache_mode", call.cache_mode, _CACHE_MODES)
    checks.require_rank("token_x", call.token_x, 2, 3)
    checks.require_rank("weight_uk", call.weight_uk, 3)
    (*rows, hidden), (heads, size, rank) = call.token_x.shape, call.weight_uk.shape
    checks.require_shape("weight_dq", call.weight_dq, (hidden, None))
    checks.require_shape("rope_cos", call.rope_cos, (*rows, None))
    query_rank, rope = call.weight_dq.shape[1], call.rope_cos.shape[-1]
    tokens = call.token_x.shape[:-1].numel()
    by_tensor = [(1,), (1, 1)] if call.kv_cache_quant_mode == _BY_TENSOR else []
    allowed: dict[str, list[Any]] = {
        "weight_uq_qr": [(query_rank, heads * (size + rope))],
        "weight_dkv_kr": [(hidden, rank + rope)],
        "rmsnorm_gamma_cq": [(query_rank,)],
        "rmsnorm_gamma_ckv": [(rank,)],
        "rope_sin": [call.rope_cos.shape],
        "dequant_scale_x": [(tokens, 1), (tokens,)],
        "dequant_scale_w_dq": [(1, query_rank)],
        "dequant_scale_w_uq_qr": [(1, heads * (size + rope))],
        "dequant_scale_w_dkv_kr": [(1, rank + rope)],
        "quant_scale_ckv": [(1, rank), *by_tensor],
        "quant_scale_ckr": [(1, rope)],
        "smooth_scales_cq": [(1, query_rank)],
        "k_nope_clip_alpha": [(1,)],
    }
    for name, shapes in allowed.items():
        checks.require_shape(name, getattr(call, name), *shapes)
    checks.limit_choice("the last size of token_x", hidden, _HIDDEN_SIZES)
    checks.limit_choice("the last size of weight_dq", query_rank, (1536, 2048))
    checks.limit_choice("the first size of weight_uk", heads, HEAD_COUNTS)
    checks.limit_choice("the second size of weight_uk", size, (128, 192))
    checks.limit_choice("the last size of weight_uk", rank, [512])
    checks.limit_choice("the last size of rope_cos", rope, [64])


def _check_quantisation(call: Any) -> None:
    weights, cache = call.weight_quant_mode, call.kv_cache_quant_mode
    if weights in (3, 4, 5):
        checks.absent(f"weight_quant_mode={weights}, which needs an Ascend 950,")
    checks.require_choice("weight_quant_mode", weights, _CACHE_QUANT_MODES)
    checks.require_choice("kv_cache_quant_mode", cache, _CACHE_QUANT_MODES[weights])
    checks.require_choice("query_quant_mode", call.query_quant_mode, [int(cache == _BY_TENSOR)])
    for name in ("ckvkr_repo_mode", "quant_scale_repo_mode"):
        checks.require_choice(name, getattr(call, name), [int(cache == _BY_TILE)])
    if cache == _BY_TILE:
        checks.require_choice("cache_mode", call.cache_mode, ("PA_BSND", "BSND", "TND"))
        checks.limit_choice("tile_size", call.tile_size, [128])
        checks.require(
            call.tile_size > 0 and call.weight_uk.shape[2] % call.tile_size == 0,
            f"tile_size is {call.tile_size}, but it must divide the last size of weight_uk.",
        )
    modes = f"with weight_quant_mode {weights} and kv_cache_quant_mode {cache}"
    for name, scale_name, quantised in [
        ("token_x", "dequant_scale_x", weights == 2),
        ("weight_dq", "dequant_scale_w_dq", weights == 2),
        ("weight_dkv_kr", "dequant_scale_w_dkv_kr", weights == 2),
        ("weight_uq_qr", "dequant_scale_w_uq_qr", weights > 0),
        ("kv_cache", "quant_scale_ckv", cache != _PLAIN),
        ("kr_cache", "quant_scale_ckr", cache == _BY_CHANNEL),
    ]:
        tensor, scale = getattr(call, name), getattr(call, scale_name)
        checks.require(
            (tensor.dtype == torch.int8) == quantised,
            f"{modes}, {name} must {'be' if quantised else 'not be'} int8.",
        )
        needed = quantised and not (name == "kv_cache" and cache == _BY_TILE)
        checks.require(
            (scale is not None) == needed,
            f"{modes}, {scale_name} must be {'given' if needed else 'None'}.",
        )
        checks.limit_dtype([torch.int8, torch.bfloat16], **{name: tensor})
        checks.limit_dtype([torch.float32], **{scale_name: scale})
    checks.require(
        weights or call.smooth_scales_cq is None, f"{modes}, smooth_scales_cq must be None."
    )
    plain = ("weight_uk", "rmsnorm_gamma_cq", "rmsnorm_gamma_ckv", "rope_sin", "rope_cos")
    checks.limit_dtype([torch.bfloat16], **{name: getattr(call, name) for name in plain})
    checks.limit_dtype([torch.int64], cache_index=call.cache_index)
