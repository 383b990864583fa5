"""The projections, norms, rope and cache writes that precede multi-head latent attention."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import A2_A3, Record, checks, operator, wide
from torch_npu._ops.define.forms import Refuses
from torch_npu._ops.define.twins import HiddenWrites
from torch_npu._ops.npu import spans
from torch_npu._ops.npu.cache import pages
from torch_npu._ops.npu.cache.latent import HEAD_COUNTS
from torch_npu._ops.npu.layers.rms_norm import normalise
from torch_npu._ops.npu.layers.rope import rotate_deinterleaved
from torch_npu._ops.npu.quant.integers import affine, quantise, quantise_rows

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
    f"({_INPUTS}, Tensor(a!) kv_cache, Tensor(b!) kr_cache, *, Tensor? cache_index=None, "
    f"{_SCALES}, Tensor? actual_seq_len=None, Tensor? k_nope_clip_alpha=None, {_OPTIONS}, "
    "bool query_norm_flag=False, int weight_quant_mode=0, int kv_cache_quant_mode=0, "
    "int query_quant_mode=0, int ckvkr_repo_mode=0, int quant_scale_repo_mode=0, "
    "int tile_size=128, float qc_qr_scale=1.0, float kc_scale=1.0, int? token_x_dtype=None, "
    "int? weight_dq_dtype=None, int? weight_uq_qr_dtype=None, int? weight_dkv_kr_dtype=None, "
    "int? kv_cache_dtype=None)"
)
_OVERRIDES = "token_x_dtype weight_dq_dtype weight_uq_qr_dtype weight_dkv_kr_dtype kv_cache_dtype"
_CACHE_MODES = ("PA_BSND", "PA_NZ", "PA_BLK_BSND", "PA_BLK_NZ", "BSND", "TND")
_HIDDEN_SIZES = (1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192)
# kv_cache_quant_mode, and those that each weight_quant_mode allows.
_PLAIN, _BY_TENSOR, _BY_CHANNEL, _BY_TILE = range(4)
_CACHE_QUANT_MODES = {
    0: [_PLAIN],
    1: [_PLAIN, _BY_CHANNEL, _BY_TILE],
    2: [_PLAIN, _BY_TENSOR, _BY_TILE],
}


class _Call(Record):
    """The fields with defaults are those that only the third version has."""

    token_x: Tensor
    weight_dq: Tensor
    weight_uq_qr: Tensor
    weight_uk: Tensor
    weight_dkv_kr: Tensor
    rmsnorm_gamma_cq: Tensor
    rmsnorm_gamma_ckv: Tensor
    rope_sin: Tensor
    rope_cos: Tensor
    kv_cache: Tensor
    kr_cache: Tensor
    cache_index: Tensor | None
    dequant_scale_x: Tensor | None
    dequant_scale_w_dq: Tensor | None
    dequant_scale_w_uq_qr: Tensor | None
    dequant_scale_w_dkv_kr: Tensor | None
    quant_scale_ckv: Tensor | None
    quant_scale_ckr: Tensor | None
    smooth_scales_cq: Tensor | None
    rmsnorm_epsilon_cq: float
    rmsnorm_epsilon_ckv: float
    cache_mode: str
    actual_seq_len: Tensor | None = None
    k_nope_clip_alpha: Tensor | None = None
    query_norm_flag: bool = False
    weight_quant_mode: int = 0
    kv_cache_quant_mode: int = 0
    query_quant_mode: int = 0
    ckvkr_repo_mode: int = 0
    quant_scale_repo_mode: int = 0
    tile_size: int = 128
    qc_qr_scale: float = 1.0
    kc_scale: float = 1.0


def _check_weight_formats(call: _Call) -> None:
    for name in ("weight_dq", "weight_uq_qr", "weight_dkv_kr"):
        weight = getattr(call, name)
        checks.limit(
            weight.device.type != "npu" or pages.is_nz(weight),
            f"{name} must be in the FRACTAL_NZ format, from npu_format_cast({name}, 29),",
        )


@operator(
    f"npu_mla_prolog_v3{_V3} -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    A2_A3,
    form=Refuses(overrides=_OVERRIDES),
    functional=True,
    check_on_npu=_check_weight_formats,
)
def prolog(call: _Call) -> tuple[Tensor, ...]:
    """The projections, norms, rope and cache writes that precede multi-head latent attention.

        c = rms_norm(token_x @ weight_dq, rmsnorm_gamma_cq) * qc_qr_scale
        q, q_rope = c @ weight_uq_qr, split within each head
        k, k_rope = token_x @ weight_dkv_kr, split after 512
        kv_cache[cache_index] = rms_norm(k, rmsnorm_gamma_ckv) * kc_scale
        kr_cache[cache_index] = rope(k_rope)    as in npu_interleave_rope

    Args:
        token_x: (tokens, hidden) or (batch, tokens, hidden). Tensors are bfloat16 unless a mode
            makes them int8, and scales are float32. hidden is 7,680, or a multiple of 1,024 up to
            8,192.
        weight_dq, weight_uq_qr, weight_dkv_kr: (hidden, 1536 or 2048), (that, heads * (size + 64))
            and (hidden, 576), all in the FRACTAL_NZ format.
        weight_uk: (heads, size, 512). heads is a power of two up to 128, and size is 128 or 192.
        rmsnorm_gamma_cq, rmsnorm_gamma_ckv, rmsnorm_epsilon_cq, rmsnorm_epsilon_ckv: the norms'.
        rope_sin, rope_cos: 64 values for each token.
        kv_cache, kr_cache: are written in place. Paged ones are (blocks, block size, 1, width),
            with a block size that is a multiple of 16 up to 1,024.
        cache_mode, cache_index: "PA_BSND" takes an int64 slot for each token, and "PA_BLK_BSND" the
            number of each block that a sequence fills. "PA_NZ" and "PA_BLK_NZ" do the same in NZ
            order. "BSND" and "TND" take no index, and caches with the rows of `token_x`.
        actual_seq_len: running totals of the sequences' tokens, for a flat `token_x` in blocks.
        weight_quant_mode: 0 for none. 1 makes `weight_uq_qr` int8 and quantises each row of c. 2
            also makes `token_x`, `weight_dq` and `weight_dkv_kr` int8.
        dequant_scale_x: for an int8 `token_x`, (tokens, 1).
        dequant_scale_w_dq, dequant_scale_w_uq_qr, dequant_scale_w_dkv_kr: for int8 weights,
            (1, columns).
        smooth_scales_cq: multiplies the columns of c before it is quantised.
        kv_cache_quant_mode: 0 for none. 1, with weight mode 2, makes `kv_cache` int8 by one scale.
            2, with weight mode 1, makes both caches int8 by column. 3, with either, uses
            `kv_cache` alone, for a token's int8 values, its rope part's bytes and tiles' scales.
        quant_scale_ckv, quant_scale_ckr: multiply what goes to an int8 cache, in modes 1 and 2.
        tile_size, k_nope_clip_alpha: in mode 3, a tile has 128 values, and its scale is its peak
            times this factor over 127.
        query_quant_mode: 1 exactly in cache mode 1, which quantises each head of the query.
        ckvkr_repo_mode, quant_scale_repo_mode: 1 exactly in cache mode 3.
        query_norm_flag: whether to return c.
        qc_qr_scale, kc_scale: as in the formula.

    Returns:
        q @ weight_uk, rope(q_rope), the scales of a quantised query, c, and the scales of a
        quantised c. Those that do not apply are empty. With a quantised query, the rope part is
        multiplied by `quant_scale_ckv` and divided by the query's scales.

    Differences: products stay in float32, where the chip rounds them. An index beyond the cache is
    an error. Weight modes 3 to 5 need an Ascend 950, and raise.

    Evidence: op-plugin's torch_npu-npu_mla_prolog_v3.md and test_mla_prolog_v3.py.
    """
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
        norm, norm_scales = quantise_rows(affine(latent, call.smooth_scales_cq))
        norm_scales = norm_scales[:, None]
        latent = norm * norm_scales
    both = _project(latent, call.weight_uq_qr, call.dequant_scale_w_uq_qr).unflatten(1, (heads, -1))
    query = (both[..., :size].transpose(0, 1) @ wide(call.weight_uk)).transpose(0, 1)
    query_rope = rotate_deinterleaved(both[..., size:], cos, sin)
    query_scales, key_scale = unused, call.quant_scale_ckv
    if call.kv_cache_quant_mode == _BY_TENSOR and key_scale is not None:
        key_scale = key_scale.flatten()[0]
        # Attention scales the sum of both parts' scores, so the rope part is put in the same units.
        query, query_scales = quantise_rows(query)
        query_scales = query_scales[..., None]
        divisors = query_scales.masked_fill(query_scales == 0, 1)
        query_rope = query_rope * key_scale / divisors
    else:
        query = query.to(dtype)

    both = _project(x, call.weight_dkv_kr, call.dequant_scale_w_dkv_kr)[:, None]
    key = normalise(both[..., :rank], call.rmsnorm_gamma_ckv, call.rmsnorm_epsilon_ckv)[0]
    key_rope = rotate_deinterleaved(both[..., rank:], cos, sin)
    _store(call, affine(key * call.kc_scale, key_scale), affine(key_rope, call.quant_scale_ckr))
    if call.query_norm_flag:
        norm = norm.unflatten(0, rows)
    else:
        norm, norm_scales = norm.new_empty(0), unused
    query_rope = query_rope.to(dtype)
    return query.unflatten(0, rows), query_rope.unflatten(0, rows), query_scales, norm, norm_scales


@operator(
    f"npu_mla_prolog_v2{_OLD} -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    A2_A3,
    hidden_writes=HiddenWrites.returned(["kv_cache", "kr_cache"], new_results=3, at=2),
    check_on_npu=_check_weight_formats,
)
def prolog_v2(call: _Call) -> tuple[Tensor, Tensor, Tensor]:
    """`npu_mla_prolog_v3` with its modes inferred from the dtypes.

        weight_quant_mode = 2 if token_x is int8, else 1 if weight_uq_qr is, else 0
        kv_cache_quant_mode = 0 unless kv_cache is int8, then 1 if token_x is too, else 2

    Args:
        token_x, dequant_scale_x, dequant_scale_w_dq, dequant_scale_w_dkv_kr: as there.
        weight_dq, weight_uq_qr, weight_uk, weight_dkv_kr, rope_sin, rope_cos: as there.
        rmsnorm_gamma_cq, rmsnorm_gamma_ckv, rmsnorm_epsilon_cq, rmsnorm_epsilon_ckv: as there.
        kv_cache, kr_cache: are written in place, although the schema does not say so.
        cache_mode, cache_index: "PA_BSND" or "PA_NZ", and a slot for each token.
        dequant_scale_w_uq_qr, quant_scale_ckv, quant_scale_ckr, smooth_scales_cq: as there.

    Returns:
        The query, its rope part, both caches, and the scales of a quantised query or else one zero.

    Differences: as there. It takes that version's sizes, though its own page lists fewer.

    Evidence: op-plugin's torch_npu-npu_mla_prolog_v2.md.
    """
    checks.require_choice("cache_mode", call.cache_mode, _CACHE_MODES[:2])
    weights = 2 if call.token_x.dtype == torch.int8 else int(call.weight_uq_qr.dtype == torch.int8)
    cache = _PLAIN
    if call.kv_cache.dtype == torch.int8:
        cache = _BY_TENSOR if weights == 2 else _BY_CHANNEL
    call = replace(call, weight_quant_mode=weights, kv_cache_quant_mode=cache)
    query, rope, scales, *_ = prolog(replace(call, query_quant_mode=int(cache == _BY_TENSOR)))
    return query, rope, scales if cache == _BY_TENSOR else scales.new_zeros(1)


@operator(
    f"npu_mla_prolog{_OLD} -> (Tensor, Tensor, Tensor, Tensor)",
    A2_A3,
    hidden_writes=HiddenWrites.returned(["kv_cache", "kr_cache"], new_results=2, at=2),
    check_on_npu=_check_weight_formats,
)
def prolog_v1(call: _Call) -> tuple[Tensor, Tensor]:
    """`npu_mla_prolog_v3` for bfloat16 tokens, with its modes inferred from the dtypes.

        npu_mla_prolog_v2(...)[:4]

    Args:
        token_x: as there, but never int8.
        weight_dq, weight_uq_qr, weight_uk, weight_dkv_kr, rope_sin, rope_cos: as there.
        rmsnorm_gamma_cq, rmsnorm_gamma_ckv, rmsnorm_epsilon_cq, rmsnorm_epsilon_ckv: as there.
        kv_cache, kr_cache: are written in place, although the schema does not say so.
        cache_mode, cache_index: "PA_BSND" or "PA_NZ", and a slot for each token.
        dequant_scale_w_uq_qr, quant_scale_ckv, quant_scale_ckr, smooth_scales_cq: as there.
        dequant_scale_x, dequant_scale_w_dq, dequant_scale_w_dkv_kr: reserved, and must be None.

    Returns:
        The query, its rope part and both caches.

    Differences: as for `npu_mla_prolog_v2`.

    Evidence: op-plugin's torch_npu-npu_mla_prolog.md.
    """
    checks.require(call.token_x.is_floating_point(), "token_x must be of a floating dtype.")
    return prolog_v2(call)[:2]


def _project(x: Tensor, weight: Tensor, scale: Tensor | None) -> Tensor:
    return affine(x @ weight.to(x.dtype), scale)


def _store(call: _Call, key: Tensor, rope: Tensor) -> None:
    parts = [("kv_cache", call.kv_cache, key), ("kr_cache", call.kr_cache, rope)]
    if call.kv_cache_quant_mode == _BY_TILE:
        # int8 values, then the bytes of the rope part and of the scales
        tiles = key.unflatten(-1, (-1, call.tile_size))
        peaks = tiles.abs().amax(-1).clamp(min=1e-8)
        scales = (affine(peaks, call.k_nope_clip_alpha) / 127).float()
        values = quantise((tiles / scales[..., None]).clamp(-127, 127)).flatten(-2)
        tail = [part.view(torch.int8) for part in (rope.to(call.rope_cos.dtype), scales)]
        parts = [("kv_cache", call.kv_cache, torch.cat([values, *tail], -1))]
    for name, cache, tokens in parts:
        if cache.dtype == torch.int8 and tokens.is_floating_point():
            tokens = quantise(tokens)
        if not call.cache_mode.startswith("PA"):
            checks.require_rank("token_x", call.token_x, len(call.cache_mode) - 1)
            tokens = tokens.unflatten(0, call.token_x.shape[:-1])
            checks.require_shape(name, cache, tokens.shape)
            cache.copy_(tokens)
            continue
        checks.require_shape(name, cache, (None, None, *tokens.shape[1:]))
        if call.cache_index is None:
            checks.refuse("a paged cache_mode needs cache_index.")
        checks.limit_multiple(f"the block size of {name}", cache.shape[1], 16)
        checks.limit_range(f"the block size of {name}", cache.shape[1], 16, 1024)
        if checks.has_values(cache) and cache.numel():
            view = pages.as_nz(name, cache) if call.cache_mode.endswith("NZ") else cache
            slots = _slots(call, call.cache_index, cache.shape[1])
            pages.write(name, view, ("cache_index", slots), tokens)


def _slots(call: _Call, index: Tensor, block_size: int) -> Tensor:
    rows = call.token_x.shape[:-1]
    if "BLK" not in call.cache_mode:
        checks.require_shape("cache_index", index, rows)
        return index
    if len(rows) == 2:
        lengths = [rows[1]] * rows[0]
    elif call.actual_seq_len is None:
        checks.refuse("this cache_mode needs actual_seq_len.")
    else:
        runs = spans.packed("actual_seq_len", call.actual_seq_len.tolist(), rows[0], totals=True)
        lengths = list(map(spans.size, runs))
    return pages.block_slots(index, lengths, block_size, "cache_index")


def _check_sizes(call: _Call) -> None:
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


def _check_quantisation(call: _Call) -> None:
    weights, cache = call.weight_quant_mode, call.kv_cache_quant_mode
    if weights in (3, 4, 5):
        checks.absent(f"weight_quant_mode={weights}, which needs an Ascend 950,")
    checks.require_choice("weight_quant_mode", weights, _CACHE_QUANT_MODES)
    checks.require_choice("kv_cache_quant_mode", cache, _CACHE_QUANT_MODES[weights])
    checks.require_choice("query_quant_mode", call.query_quant_mode, [int(cache == _BY_TENSOR)])
    joined = [int(cache == _BY_TILE)]
    checks.require_choice("ckvkr_repo_mode", call.ckvkr_repo_mode, joined)
    checks.require_choice("quant_scale_repo_mode", call.quant_scale_repo_mode, joined)
    if cache == _BY_TILE:
        checks.require_choice("cache_mode", call.cache_mode, ("PA_BSND", "BSND", "TND"))
        checks.limit_choice("tile_size", call.tile_size, [128])
        rank = call.weight_uk.shape[2]
        checks.require_divides("tile_size", call.tile_size, rank, "the last size of weight_uk")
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
