"""Operators that rotate new keys and write them to a KV cache in one step."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks, dtype_codes, variants
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.cache import pages
from torch_npu._ops.npu.layers.rms_norm import normalise
from torch_npu._ops.npu.layers.rope import rotate, rotate_deinterleaved
from torch_npu._ops.npu.quant.integers import quantise

_KV_MODES = ("Norm", "PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ")
_KV = (
    "(Tensor kv, Tensor gamma, Tensor cos, Tensor sin, Tensor index, {} k_cache, {} ckv_cache, *, "
    "Tensor? k_rope_scale=None, Tensor? c_kv_scale=None, Tensor? k_rope_offset=None, "
    "Tensor? c_kv_offset=None, Tensor? v=None, float epsilon=1e-5, str cache_mode='Norm', "
    "bool is_output_kv=False"
)
_KV_DTYPES = ", int? k_cache_dtype=None, int? ckv_cache_dtype=None)"


def _for_cache(
    tokens: Tensor, given: dict[str, Any], names: tuple[str, str, str], divide: bool = True
) -> Tensor:
    """Tokens as a cache holds them. `names` are of the cache, its scale and its offset."""
    cache, scale, offset = (given[name] for name in names)
    if scale is None:
        checks.require(offset is None, f"{names[2]} needs {names[1]}.")
        checks.require(cache.is_floating_point(), f"an integer {names[0]} needs {names[1]}.")
        checks.limit_dtype([given["cos"].dtype], **{names[0]: cache})
        return tokens
    checks.require(cache.dtype == torch.int8, f"with {names[1]}, {names[0]} must be int8.")
    checks.limit_dtype([torch.float32], **{names[1]: scale, names[2]: offset})
    heads, size = tokens.shape[-2:]
    shapes = [(size,), (heads * size,), (heads, size), (1,)]
    checks.require_shape(names[1], scale, *shapes)
    checks.require_shape(names[2], offset, *shapes)
    scale = scale.reshape(-1, min(size, scale.numel()))
    tokens = tokens / scale if divide else tokens * scale
    return quantise(
        tokens if offset is None else tokens + offset.reshape(-1, min(size, offset.numel()))
    )


@operator(
    f"npu_kv_rmsnorm_rope_cache_v2{_KV.format('Tensor(a!)', 'Tensor(b!)')}{_KV_DTYPES} "
    "-> (Tensor, Tensor)"
)
@variants.operator_with_hidden_writes(
    f"npu_kv_rmsnorm_rope_cache{_KV.format('Tensor', 'Tensor')}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    written=["k_cache", "ckv_cache"],
    new_results=2,
    results=lambda arguments, *new: (arguments["k_cache"], arguments["ckv_cache"], *new),
)
def kv_rmsnorm_rope_cache(**given: Any) -> tuple[Tensor, ...]:
    kv, mode = given["kv"], given["cache_mode"]
    dtype_codes.refuse_overrides(**{n: v for n, v in given.items() if n.endswith("_dtype")})
    checks.require_choice("cache_mode", mode, _KV_MODES)
    checks.require_shape("kv", kv, (None, 1, None, None))
    checks.limit_same_dtype(
        checks.HALVES, **{name: given[name] for name in ("kv", "gamma", "cos", "sin", "v")}
    )
    checks.limit_dtype([torch.int64], index=given["index"])
    checks.limit(
        given["k_rope_offset"] is None and given["c_kv_offset"] is None,
        "k_rope_offset and c_kv_offset are not supported",
    )
    parts = _keys_and_values(kv, given)
    quantisation = ("k_cache", "k_rope"), ("ckv_cache", "c_kv")
    for part, (name, prefix) in zip(parts, quantisation, strict=True):
        cache, (batch, _, tokens, size) = given[name], part.shape
        names = name, f"{prefix}_scale", f"{prefix}_offset"
        stored = _for_cache(part.transpose(1, 2), given, names, divide=False)
        if mode == "Norm":
            checks.require_shape(name, cache, (batch, 1, None, size))
            view = pages.tokens_first(cache)
        else:
            checks.require_shape(name, cache, (None, None, 1, size))
            view = pages.as_nz(name, cache) if mode.endswith("NZ") else cache
        slots = _kv_slots(given["index"], mode, batch, tokens, view.shape[1])
        if slots is not None:
            pages.write(name, view, ("index", slots), stored)
    return tuple(
        part.to(kv.dtype) if given["is_output_kv"] else kv.new_zeros(part.shape) for part in parts
    )


def _keys_and_values(kv: Tensor, given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    gamma, cos, sin, v = (given[name] for name in ("gamma", "cos", "sin", "v"))
    batch, _, tokens, size = kv.shape
    checks.require_rank("gamma", gamma, 1)
    checks.require_shape("cos", cos, (batch, 1, tokens, None), (batch, 1, 1, None))
    checks.require_shape("sin", sin, cos.shape)
    rope_size = cos.shape[-1]
    checks.limit_choice("the last size of cos", rope_size, [64])
    checks.limit_choice("the last size of kv", size, [576 if v is None else 192])
    if v is None:
        checks.require_shape("gamma", gamma, (size - rope_size,))
        latent, rope = kv.split([size - rope_size, rope_size], -1)
        return rotate_deinterleaved(rope, cos, sin), normalise(latent, gamma, given["epsilon"])[0]
    checks.require_shape("v", v, (batch, 1, tokens, None))
    checks.limit_choice("the last size of v", v.shape[-1], [128])
    key = normalise(kv, gamma, given["epsilon"])[0]
    rotated = rotate_deinterleaved(key[..., :rope_size], cos, sin)
    return torch.cat([rotated, key[..., rope_size:]], -1), wide(v)


def _kv_slots(index: Tensor, mode: str, batch: int, tokens: int, block_size: int) -> Tensor | None:
    if mode == "Norm":  # each sequence is one block
        checks.require_shape("index", index, (batch, tokens))
        checks.require_indices("index", index.clamp(min=0), 0, block_size)
        starts = torch.arange(batch, device=index.device)[:, None] * block_size
        return (starts + index).masked_fill(index < 0, -1)
    if "BLK" not in mode:
        checks.require_shape("index", index, (batch * tokens,))
        return index
    if not checks.has_values(index):
        return None
    return pages.block_slots(index // block_size, [tokens] * batch, block_size, "index")


operator(
    f"npu_kv_rmsnorm_rope_cache_v2_functional{_KV.format('Tensor', 'Tensor')}{_KV_DTYPES} "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)(variants.on_copies(kv_rmsnorm_rope_cache, "k_cache", "ckv_cache"))

_QKV = (
    "(Tensor qkv, Tensor q_gamma, Tensor k_gamma, Tensor cos, Tensor sin, Tensor index, {} q_out, "
    "{} k_cache, {} v_cache, int[4] qkv_size, int[3] head_nums, *, Tensor? k_scale=None, "
    "Tensor? v_scale=None, Tensor? k_offset=None, Tensor? v_offset=None, float epsilon=1e-6, "
    "str cache_mode='PA_NZ', bool is_output_qkv=False)"
)


@operator(
    f"npu_qkv_rms_norm_rope_cache{_QKV.format('Tensor(a!)', 'Tensor(b!)', 'Tensor(c!)')} "
    "-> (Tensor, Tensor, Tensor)"
)
def qkv_rms_norm_rope_cache(
    *, qkv: Tensor, qkv_size: list[int], head_nums: list[int], **given: Any
) -> tuple[Tensor | None, ...]:
    checks.require(
        len(qkv_size) == 4 and len(head_nums) == 3 and sum(head_nums) == qkv_size[2],
        f"qkv_size is {qkv_size} and head_nums is {head_nums}, but they must be (batch, tokens, "
        "heads, size) and the three numbers that add up to those heads.",
    )
    batch, tokens, heads, size = qkv_size
    cos, sin, index = given["cos"], given["sin"], given["index"]
    checks.require_choice("cache_mode", given["cache_mode"], ["PA_NZ"])
    checks.require_shape("qkv", qkv, (batch * tokens, heads * size))
    checks.require_shape("cos", cos, (batch * tokens, size), (batch, size))
    checks.require_shape("sin", sin, cos.shape)
    checks.require_shape("index", index, (batch * tokens,))
    checks.limit_same_dtype(
        checks.HALVES, qkv=qkv, **{n: given[n] for n in ("q_gamma", "k_gamma", "cos", "sin")}
    )
    checks.limit_dtype([torch.int64], index=index)
    parts = list(wide(qkv).reshape(qkv_size).split(head_nums, 2))
    cos, sin = (table.reshape(batch, -1, 1, size) for table in (cos, sin))
    for i, name in enumerate(("q_gamma", "k_gamma")):
        checks.require_shape(name, given[name], (size,))
        parts[i] = rotate(normalise(parts[i], given[name], given["epsilon"])[0], cos, sin)
    flat = [part.flatten(2).flatten(0, 1).to(qkv.dtype) for part in parts]
    variants.fill("q_out", given["q_out"], flat[0])
    for letter, part in zip("kv", parts[1:], strict=True):
        names = f"{letter}_cache", f"{letter}_scale", f"{letter}_offset"
        checks.require_rank(names[0], given[names[0]], 4)
        view = pages.tokens_first(given[names[0]])
        pages.write(names[0], view, ("index", index), _for_cache(part, given, names))
    return tuple(flat) if given["is_output_qkv"] else (None, None, None)


operator(
    f"npu_qkv_rms_norm_rope_cache_functional{_QKV.format('Tensor', 'Tensor', 'Tensor')} "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)(variants.on_copies(qkv_rms_norm_rope_cache, "q_out", "k_cache", "v_cache"))


def _rope_quant_operator(name: str, more_tensors: str) -> Any:
    return variants.operator_with_hidden_writes(
        f"{name}(Tensor x, Tensor cos, Tensor sin, Tensor k_cache, Tensor v_cache, Tensor indices, "
        "Tensor scale_k, Tensor scale_v, int[3] size_splits, *, Tensor? offset_k=None, "
        f'Tensor? offset_v=None, {more_tensors}int quant_mode=0, str input_layout="BSND", '
        'bool kv_output=False, str cache_mode="contiguous") '
        "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
        written=["k_cache", "v_cache"],
        new_results=3,
        results=lambda arguments, *new: (*new, arguments["k_cache"], arguments["v_cache"]),
    )


@_rope_quant_operator(
    "npu_dequant_rope_quant_kvcache",
    "Tensor? weight_scale=None, Tensor? activation_scale=None, Tensor? bias=None, ",
)
def dequant_rope_quant_kvcache(
    x: Tensor,
    *,
    weight_scale: Tensor | None,
    activation_scale: Tensor | None,
    bias: Tensor | None,
    **given: Any,
) -> tuple[Tensor, ...]:
    checks.require_choice("the dtype of x", x.dtype, [torch.int32])
    checks.require_rank("x", x, 2, 3)
    checks.require(weight_scale is not None, "weight_scale is required.")
    assert weight_scale is not None
    checks.require_shape("weight_scale", weight_scale, x.shape[-1:])
    checks.require_shape("bias", bias, x.shape[-1:])
    checks.require_shape("activation_scale", activation_scale, x.shape[:-1], [x.shape[:-1].numel()])
    checks.limit_dtype(
        [torch.float32], weight_scale=weight_scale, activation_scale=activation_scale
    )
    if bias is not None and not bias.is_floating_point():
        x, bias = x + bias, None
    real = wide(x) * weight_scale
    if activation_scale is not None:
        real = real * activation_scale.reshape(*x.shape[:-1], 1)
    return _rope_quant(real if bias is None else real + bias, given)


@_rope_quant_operator("npu_rope_quant_kvcache", "")
def rope_quant_kvcache(x: Tensor, **given: Any) -> tuple[Tensor, ...]:
    checks.require_rank("x", x, 2, 3)
    checks.limit_dtype([given["cos"].dtype], x=x)
    return _rope_quant(wide(x), given)


def _rope_quant(x: Tensor, given: dict[str, Any]) -> tuple[Tensor, ...]:
    cos, sin, cache, splits = (given[name] for name in ("cos", "sin", "k_cache", "size_splits"))
    checks.require_choice("quant_mode", given["quant_mode"], [0])
    checks.require_choice("input_layout", given["input_layout"], ["BSND"])
    checks.require_choice("cache_mode", given["cache_mode"], ("contiguous", "page"))
    checks.require_rank("k_cache", cache, 4)
    checks.require_shape("v_cache", given["v_cache"], cache.shape)
    rows, (_, room, heads, size) = x.shape[:-1], cache.shape
    wanted = [x.shape[-1] - 2 * heads * size, heads * size, heads * size]
    checks.require(
        splits == wanted and splits[0] >= 0 and splits[0] % size == 0,
        f"size_splits is {splits}, but x and k_cache make it {wanted}, in heads of size {size}.",
    )
    checks.require_shape("cos", cos, (*rows, 1, size), (*rows, size))
    checks.require_shape("sin", sin, cos.shape)
    checks.limit_same_dtype(checks.HALVES, cos=cos, sin=sin)
    checks.limit_dtype([torch.int32], indices=given["indices"])
    checks.limit_multiple("the last size of x", x.shape[-1], 64)
    checks.limit_range("the last size of x", x.shape[-1], 64, 4096)
    parts = [part.unflatten(-1, (-1, size)) for part in x.split(splits, -1)]
    tables = cos.reshape(*rows, 1, size), sin.reshape(*rows, 1, size)
    parts[:2] = [rotate(part, *tables) for part in parts[:2]]

    slots = given["indices"]
    if given["cache_mode"] == "contiguous":  # each sequence is one block, written from its index
        tokens = rows[1:].numel()
        checks.require_shape("indices", slots, rows[:1])
        checks.require_indices("indices", slots, 0, room - tokens + 1)
        firsts = slots + torch.arange(rows[0], device=x.device) * room
        slots = firsts[:, None] + torch.arange(tokens, device=x.device)
    for letter, part in zip("kv", parts[1:], strict=True):
        names = f"{letter}_cache", f"scale_{letter}", f"offset_{letter}"
        pages.write(names[0], given[names[0]], ("indices", slots), _for_cache(part, given, names))
    query, *others = (part.to(cos.dtype) for part in parts)
    return query, *(part if given["kv_output"] else part.new_empty(0) for part in others)
