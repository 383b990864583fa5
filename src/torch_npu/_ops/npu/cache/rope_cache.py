"""Operators that rotate new keys and write them to a KV cache in one step."""

import torch
from torch import Tensor

from torch_npu._ops.define import A2_A3, ALL_CHIPS, Record, checks, forms, operator, wide
from torch_npu._ops.define.twins import HiddenWrites
from torch_npu._ops.npu.cache import pages
from torch_npu._ops.npu.layers.rms_norm import normalise
from torch_npu._ops.npu.layers.rope import rotate, rotate_deinterleaved
from torch_npu._ops.npu.quant.integers import affine, quantise

_KV_MODES = ("Norm", "PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ")
_KV = (
    "(Tensor kv, Tensor gamma, Tensor cos, Tensor sin, Tensor index, {} k_cache, {} ckv_cache, *, "
    "Tensor? k_rope_scale=None, Tensor? c_kv_scale=None, Tensor? k_rope_offset=None, "
    "Tensor? c_kv_offset=None, Tensor? v=None, float epsilon=1e-5, str cache_mode='Norm', "
    "bool is_output_kv=False"
)
_ROPE_QUANT = (
    "(Tensor x, Tensor cos, Tensor sin, Tensor k_cache, Tensor v_cache, Tensor indices, "
    "Tensor scale_k, Tensor scale_v, int[3] size_splits, *, Tensor? offset_k=None, "
    'Tensor? offset_v=None, {}int quant_mode=0, str input_layout="BSND", bool kv_output=False, '
    'str cache_mode="contiguous") -> (Tensor, Tensor, Tensor, Tensor, Tensor)'
)
_DEQUANT = "Tensor? weight_scale=None, Tensor? activation_scale=None, Tensor? bias=None, "


def _for_cache(
    tokens: Tensor, dtype: torch.dtype, names: str, cache: Tensor, scale: Tensor | None,
    offset: Tensor | None, divide: bool = True,
) -> Tensor:  # fmt: skip
    """Tokens as a cache holds them. `names` are those of the cache, its scale and its offset."""
    name, scale_name, offset_name = names.split()
    if scale is None:
        checks.require(offset is None, f"{offset_name} needs {scale_name}.")
        checks.require(cache.is_floating_point(), f"an integer {name} needs {scale_name}.")
        checks.limit_dtype([dtype], **{name: cache})
        return tokens
    checks.require(cache.dtype == torch.int8, f"with {scale_name}, {name} must be int8.")
    checks.limit_dtype([torch.float32], **{scale_name: scale, offset_name: offset})
    heads, size = tokens.shape[-2:]
    for label, factor in (scale_name, scale), (offset_name, offset):
        checks.require_shape(label, factor, (size,), (heads * size,), (heads, size), (1,))
    offset = offset if offset is None else offset.reshape(-1, min(size, offset.numel()))
    return quantise(affine(tokens, scale.reshape(-1, min(size, scale.numel())), offset, divide))


@operator(
    f"npu_kv_rmsnorm_rope_cache_v2{_KV.format('Tensor(a!)', 'Tensor(b!)')}, "
    "int? k_cache_dtype=None, int? ckv_cache_dtype=None) -> (Tensor, Tensor)",
    A2_A3,
    form=forms.Refuses(overrides="k_cache_dtype ckv_cache_dtype"),
    functional=True,
)
@operator(
    f"npu_kv_rmsnorm_rope_cache{_KV.format('Tensor', 'Tensor')}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    A2_A3,
    hidden_writes=HiddenWrites.returned(["k_cache", "ckv_cache"], new_results=2, at=0),
)
def kv_rmsnorm_rope_cache(
    kv: Tensor, gamma: Tensor, cos: Tensor, sin: Tensor, index: Tensor, k_cache: Tensor,
    ckv_cache: Tensor, k_scale: Tensor | None, c_scale: Tensor | None, k_offset: Tensor | None,
    c_offset: Tensor | None, v: Tensor | None, epsilon: float, mode: str, is_output_kv: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Normalise latent attention's keys, rotate their rope part, and write both to caches.

        c_kv = npu_rms_norm(kv[..., :512], gamma, epsilon)
        k_rope = npu_interleave_rope(kv[..., 512:], cos, sin)
        k_cache[index], ckv_cache[index] = k_rope * k_rope_scale, c_kv * c_kv_scale

    Args:
        kv: (batch, 1, tokens, 576) in float16 or bfloat16, like `gamma`, `cos`, `sin` and `v`.
        gamma, epsilon: the norm's weight, and what keeps its root above zero.
        cos, sin: (batch, 1, tokens, 64) or (batch, 1, 1, 64).
        index: int64 places in the caches, as `cache_mode` says. A negative one is left out.
        k_cache, ckv_cache: are written in place. They have the dtype of `kv`, or int8 with a scale.
        k_rope_scale, c_kv_scale: float32 factors for an int8 cache, one for each value.
        k_rope_offset, c_kv_offset: are added after the scales. Only `generic` takes them.
        v: (batch, 1, tokens, 128), stored in place of c_kv. The last size of `kv` is then 192: it
            is all normalised and goes to `k_cache`, with its first 64 values rotated.
        cache_mode: "Norm" takes caches (batch, 1, length, size) and positions (batch, tokens).
            The rest take (blocks, block size, 1, size): "PA" and "PA_BNSD" with a slot for each
            token, and "PA_BLK_BNSD" with the first slot of each block that a sequence fills.
            "PA_NZ" and "PA_BLK_NZ" do the same, but fill the blocks in NZ order.
        is_output_kv: whether to fill k_rope and c_kv.

    Returns:
        k_rope and c_kv, before quantisation. The first version returns both caches before them.

    Differences: an index beyond the cache is an error. Without `is_output_kv` the two results are
    zeros, where the chip's are uninitialised.

    Evidence: op-plugin's torch_npu-npu_kv_rmsnorm_rope_cache.md and
    test_npu_kv_rms_norm_rope_cache.py.
    """
    checks.require_choice("cache_mode", mode, _KV_MODES)
    checks.require_shape("kv", kv, (None, 1, None, None))
    checks.limit_same_dtype(checks.HALVES, kv=kv, gamma=gamma, cos=cos, sin=sin, v=v)
    checks.limit_dtype([torch.int64], index=index)
    checks.limit(
        k_offset is None and c_offset is None, "k_rope_offset and c_kv_offset are not supported"
    )
    parts = _keys_and_values(kv, gamma, cos, sin, v, epsilon)
    k, c = (part.transpose(1, 2) for part in parts)
    k_side = "k_cache k_rope_scale k_rope_offset", k_cache, k_scale, k_offset
    c_side = "ckv_cache c_kv_scale c_kv_offset", ckv_cache, c_scale, c_offset
    _write_kv("k_cache", k_cache, _for_cache(k, cos.dtype, *k_side, divide=False), index, mode)
    _write_kv("ckv_cache", ckv_cache, _for_cache(c, cos.dtype, *c_side, divide=False), index, mode)
    return tuple(part.to(kv.dtype) if is_output_kv else kv.new_zeros(part.shape) for part in parts)


def _keys_and_values(
    kv: Tensor, gamma: Tensor, cos: Tensor, sin: Tensor, v: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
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
        return rotate_deinterleaved(rope, cos, sin), normalise(latent, gamma, epsilon)[0]
    checks.require_shape("v", v, (batch, 1, tokens, None))
    checks.limit_choice("the last size of v", v.shape[-1], [128])
    return rotate_deinterleaved(normalise(kv, gamma, epsilon)[0], cos, sin), wide(v)


def _write_kv(name: str, cache: Tensor, stored: Tensor, index: Tensor, mode: str) -> None:
    batch, tokens, _, size = stored.shape
    if mode == "Norm":  # each sequence is one block
        checks.require_shape(name, cache, (batch, 1, None, size))
        checks.require_shape("index", index, (batch, tokens))
        checks.require_indices("index", index.clamp(min=0), 0, cache.shape[2])
        starts = torch.arange(batch, device=index.device)[:, None] * cache.shape[2]
        view, slots = pages.tokens_first(cache), (starts + index).masked_fill(index < 0, -1)
    else:
        checks.require_shape(name, cache, (None, None, 1, size))
        view, slots = pages.as_nz(name, cache) if mode.endswith("NZ") else cache, index
        if "BLK" not in mode:
            checks.require_shape("index", index, (batch * tokens,))
        elif checks.has_values(index):
            block_size = cache.shape[1]
            slots = pages.block_slots(index // block_size, [tokens] * batch, block_size, "index")
        else:
            return
    pages.write(name, view, ("index", slots), stored)


@operator(
    "npu_qkv_rms_norm_rope_cache(Tensor qkv, Tensor q_gamma, Tensor k_gamma, Tensor cos, "
    "Tensor sin, Tensor index, Tensor(a!) q_out, Tensor(b!) k_cache, Tensor(c!) v_cache, "
    "int[4] qkv_size, int[3] head_nums, *, Tensor? k_scale=None, Tensor? v_scale=None, "
    "Tensor? k_offset=None, Tensor? v_offset=None, float epsilon=1e-6, str cache_mode='PA_NZ', "
    "bool is_output_qkv=False) -> (Tensor, Tensor, Tensor)",
    ALL_CHIPS,
    functional=True,
)
def qkv_rms_norm_rope_cache(
    qkv: Tensor, q_gamma: Tensor, k_gamma: Tensor, cos: Tensor, sin: Tensor, index: Tensor,
    q_out: Tensor, k_cache: Tensor, v_cache: Tensor, qkv_size: list[int], head_nums: list[int],
    k_scale: Tensor | None, v_scale: Tensor | None, k_offset: Tensor | None,
    v_offset: Tensor | None, epsilon: float, cache_mode: str, is_output_qkv: bool,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """Split a joint projection, normalise and rotate its queries and keys, and fill the caches.

        q, k, v = qkv.view(qkv_size).split(head_nums, 2)
        q, k = rope(rms_norm(q, q_gamma)), rope(rms_norm(k, k_gamma))    pairing the two halves
        k_cache[index], v_cache[index] = k / k_scale + k_offset, v / v_scale + v_offset

    Args:
        qkv: (batch * tokens, heads * size) in float16 or bfloat16, like the gammas and tables.
        q_gamma, k_gamma, epsilon: the norms' weights, (size,), and what keeps a root above zero.
        cos, sin: (batch * tokens, size) or (batch, size).
        index: an int64 slot for each token. A negative one is left out.
        q_out: receives q, as (batch * tokens, query heads * size).
        k_cache, v_cache: (blocks, heads * size / lanes, block size, lanes), written in place. They
            have the dtype of `qkv`, or int8 with a scale.
        qkv_size: (batch, tokens, heads, size).
        head_nums: how many of those heads are queries, keys and values.
        k_scale, v_scale, k_offset, v_offset: float32, for an int8 cache: (heads, size) or (size,).
        cache_mode: must be "PA_NZ".
        is_output_qkv: whether to return anything.

    Returns:
        q, k and v before quantisation, each with a row for each token, or else three Nones.

    Differences: a slot beyond the cache is an error. The chip would write to other memory.

    Evidence: op-plugin's test_npu_qkv_rms_norm_rope_cache.py.
    """
    checks.require(
        len(qkv_size) == 4 and len(head_nums) == 3 and sum(head_nums) == qkv_size[2],
        f"qkv_size is {qkv_size} and head_nums is {head_nums}, but they must be (batch, tokens, "
        "heads, size) and the three numbers that add up to those heads.",
    )
    batch, tokens, heads, size = qkv_size
    checks.require_choice("cache_mode", cache_mode, ["PA_NZ"])
    checks.require_shape("qkv", qkv, (batch * tokens, heads * size))
    checks.require_shape("cos", cos, (batch * tokens, size), (batch, size))
    checks.require_shape("sin", sin, cos.shape)
    checks.require_shape("index", index, (batch * tokens,))
    gammas = {"q_gamma": q_gamma, "k_gamma": k_gamma}
    checks.limit_same_dtype(checks.HALVES, qkv=qkv, **gammas, cos=cos, sin=sin)
    checks.limit_dtype([torch.int64], index=index)
    parts = list(wide(qkv).reshape(qkv_size).split(head_nums, 2))
    cos, sin = (table.reshape(batch, -1, 1, size) for table in (cos, sin))
    for i, (name, gamma) in enumerate(gammas.items()):
        checks.require_shape(name, gamma, (size,))
        parts[i] = rotate(normalise(parts[i], gamma, epsilon)[0], cos, sin)
    flat = [part.flatten(2).flatten(0, 1).to(qkv.dtype) for part in parts]
    forms.fill("q_out", q_out, flat[0])
    k = _for_cache(parts[1], cos.dtype, "k_cache k_scale k_offset", k_cache, k_scale, k_offset)
    v = _for_cache(parts[2], cos.dtype, "v_cache v_scale v_offset", v_cache, v_scale, v_offset)
    for name, cache, stored in ("k_cache", k_cache, k), ("v_cache", v_cache, v):
        checks.require_rank(name, cache, 4)
        pages.write(name, pages.tokens_first(cache), ("index", index), stored)
    return tuple(flat) if is_output_qkv else (None, None, None)


class _RopeQuant(Record):
    x: Tensor
    cos: Tensor
    sin: Tensor
    k_cache: Tensor
    v_cache: Tensor
    indices: Tensor
    scale_k: Tensor
    scale_v: Tensor
    size_splits: list[int]
    offset_k: Tensor | None
    offset_v: Tensor | None
    quant_mode: int
    input_layout: str
    kv_output: bool
    cache_mode: str
    weight_scale: Tensor | None = None
    activation_scale: Tensor | None = None
    bias: Tensor | None = None


_CACHES_LAST = HiddenWrites.returned(["k_cache", "v_cache"], new_results=3, at=3)


@operator(f"npu_rope_quant_kvcache{_ROPE_QUANT.format('')}", ALL_CHIPS, hidden_writes=_CACHES_LAST)
def rope_quant_kvcache(call: _RopeQuant) -> tuple[Tensor, ...]:
    """Split a joint projection, rotate its queries and keys, and fill int8 caches.

        q, k, v = x.split(size_splits, -1)
        q, k = rope(q), rope(k)    pairing the two halves of each head
        k_cache[indices], v_cache[indices] = k / scale_k + offset_k, v / scale_v + offset_v

    Args:
        x: (batch, tokens, width) or (batch, width), in float16 or bfloat16.
        cos, sin: have its dtype and rows, each of shape (1, size) or (size,).
        k_cache, v_cache: int8, (batch or blocks, length, heads, size), written in place.
        indices: int32 places in the caches, as `cache_mode` says.
        scale_k, scale_v, offset_k, offset_v: float32: (size,), (heads * size,) or (1,).
        size_splits: the widths of q, k and v.
        quant_mode, input_layout: must be 0 and "BSND".
        kv_output: whether to return k and v.
        cache_mode: "contiguous" takes each sequence's first position in its own row of the
            caches, and "page" a slot for each token.

    Returns:
        q; k and v before quantisation, or two empty tensors; and both caches.

    Differences: dividing by the scales is a guess, which follows `npu_qkv_rms_norm_rope_cache`.
    The reference in the vendor's test multiplies, but that test is skipped, and compares each
    cache with itself. An index beyond the cache is an error.

    Evidence: op-plugin's RopeQuantKVCacheKernelNpuOpApi.cpp and test_npu_rope_quant_kvcache.py.
    """
    checks.require_rank("x", call.x, 2, 3)
    checks.limit_dtype([call.cos.dtype], x=call.x)
    return _rope_quant(wide(call.x), call)


@operator(
    f"npu_dequant_rope_quant_kvcache{_ROPE_QUANT.format(_DEQUANT)}",
    ALL_CHIPS,
    hidden_writes=_CACHES_LAST,
)
def dequant_rope_quant_kvcache(call: _RopeQuant) -> tuple[Tensor, ...]:
    """`npu_rope_quant_kvcache` on the int32 result of a quantised matrix product.

        npu_rope_quant_kvcache(x * weight_scale * activation_scale + bias, ...)

    Args:
        x: int32, (batch, tokens, width) or (batch, width).
        weight_scale: float32, (width,). It is required.
        activation_scale: float32, one for each row.
        bias: (width,). One of an integer dtype is added before the scales.
        cos, sin, k_cache, v_cache, indices, scale_k, scale_v, offset_k, offset_v: as there.
        size_splits, quant_mode, input_layout, kv_output, cache_mode: as there.

    Returns:
        The same five tensors, with q, k and v in the dtype of `cos`.

    Differences: as there. The place of `bias` is a guess too.

    Evidence: op-plugin's DequantRopeQuantKVCacheKernelNpuOpApi.cpp.
    """
    x, bias, by_column, by_row = call.x, call.bias, call.weight_scale, call.activation_scale
    checks.require_choice("the dtype of x", x.dtype, [torch.int32])
    checks.require_rank("x", x, 2, 3)
    checks.require(by_column is not None, "weight_scale is required.")
    checks.require_shapes(x.shape[-1:], weight_scale=by_column, bias=bias)
    checks.require_shape("activation_scale", by_row, x.shape[:-1], [x.shape[:-1].numel()])
    checks.limit_dtype([torch.float32], weight_scale=by_column, activation_scale=by_row)
    if bias is not None and not bias.is_floating_point():
        x, bias = x + bias, None
    by_row = by_row if by_row is None else by_row.reshape(*x.shape[:-1], 1)
    real = affine(wide(x), by_column)
    return _rope_quant(affine(real, by_row, bias), call)


def _rope_quant(x: Tensor, call: _RopeQuant) -> tuple[Tensor, ...]:
    cos, sin, splits, slots = call.cos, call.sin, call.size_splits, call.indices
    checks.require_choice("quant_mode", call.quant_mode, [0])
    checks.require_choice("input_layout", call.input_layout, ["BSND"])
    checks.require_choice("cache_mode", call.cache_mode, ("contiguous", "page"))
    checks.require_rank("k_cache", call.k_cache, 4)
    checks.require_shape("v_cache", call.v_cache, call.k_cache.shape)
    rows, (_, room, heads, size) = x.shape[:-1], call.k_cache.shape
    wanted = [x.shape[-1] - 2 * heads * size, heads * size, heads * size]
    checks.require(
        splits == wanted and splits[0] >= 0 and splits[0] % size == 0,
        f"size_splits is {splits}, but x and k_cache make it {wanted}, in heads of size {size}.",
    )
    checks.require_shape("cos", cos, (*rows, 1, size), (*rows, size))
    checks.require_shape("sin", sin, cos.shape)
    checks.limit_same_dtype(checks.HALVES, cos=cos, sin=sin)
    checks.limit_dtype([torch.int32], indices=slots)
    q, k, v = (part.unflatten(-1, (-1, size)) for part in x.split(splits, -1))
    q, k = (rotate(t, cos.reshape(*rows, 1, size), sin.reshape(*rows, 1, size)) for t in (q, k))
    if call.cache_mode == "contiguous":  # each sequence is one block, written from its index
        tokens = rows[1:].numel()
        checks.require_shape("indices", slots, rows[:1])
        checks.require_indices("indices", slots, 0, room - tokens + 1)
        firsts = slots + torch.arange(rows[0], device=x.device) * room
        slots = firsts[:, None] + torch.arange(tokens, device=x.device)
    k_side = "k_cache scale_k offset_k", call.k_cache, call.scale_k, call.offset_k
    v_side = "v_cache scale_v offset_v", call.v_cache, call.scale_v, call.offset_v
    pages.write("k_cache", call.k_cache, ("indices", slots), _for_cache(k, cos.dtype, *k_side))
    pages.write("v_cache", call.v_cache, ("indices", slots), _for_cache(v, cos.dtype, *v_side))
    q, k, v = (part.to(cos.dtype) for part in (q, k, v))
    return (q, k, v) if call.kv_output else (q, k.new_empty(0), v.new_empty(0))
