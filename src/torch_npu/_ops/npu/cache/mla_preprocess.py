"""ATB's int8 projections, norms, rope and cache writes before multi-head latent attention."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, checks, forms, operator, wide
from torch_npu._ops.npu.cache import pages
from torch_npu._ops.npu.cache.latent import CACHE_MODES, latent_pages
from torch_npu._ops.npu.layers.rms_norm import normalise
from torch_npu._ops.npu.layers.rope import rotate
from torch_npu._ops.npu.quant.atb_layers import normalise_with_bias
from torch_npu._ops.npu.quant.integers import quantise, quantise_rows, scale_values

_EPSILON = 1e-5
_STATIC = "per_tensor_quant_asymm"
_ARGUMENTS = (
    "Tensor input, Tensor gamma0, Tensor beta0, Tensor wdqkv, Tensor descale0, Tensor gamma1, "
    "Tensor beta1, Tensor wuq, Tensor descale1, Tensor gamma2, Tensor cos, Tensor sin, Tensor wuk, "
    "Tensor kv_cache, Tensor kv_cache_rope, Tensor slotmapping, *, Tensor? quant_scale0=None, "
    "Tensor? quant_offset0=None, Tensor? bias0=None, Tensor? quant_scale1=None, "
    "Tensor? quant_offset1=None, Tensor? bias1=None, Tensor? ctkv_scale=None, "
    "Tensor? q_nope_scale=None, str? cache_mode=None, str? quant_mode=None"
)


def _matrices(weight: Tensor) -> Tensor:
    """A weight with four dimensions is in NZ order: (batch, columns / lanes, rows, lanes)."""
    return weight.movedim(2, 1).flatten(2) if weight.dim() == 4 else weight


def _layer(
    x: Tensor, number: int, outputs: int, quant_mode: str | None, gamma: Tensor, beta: Tensor,
    weight: Tensor, descale: Tensor, static: tuple[Any, Any, Any],
) -> Tensor:  # fmt: skip
    """Normalise, quantise, multiply by the int8 weight and dequantise."""
    name, weight, size = ("wdqkv", "wuq")[number], _matrices(weight), x.shape[1]
    checks.require_shape(name, weight, (outputs, size), (1, outputs, size))
    checks.require_shape(f"gamma{number}", gamma, (size,))
    checks.require_shape(f"beta{number}", beta, (size,))
    checks.require_shape(f"descale{number}", descale, (outputs,))
    checks.limit_dtype([torch.int8], **{name: weight})
    checks.limit_dtype([torch.float32, torch.int64], **{f"descale{number}": descale})
    x = normalise_with_bias(x, gamma, beta, _EPSILON)
    matrix = weight.reshape(outputs, size).T.to(x.dtype)
    if quant_mode != _STATIC:
        steps, scales = quantise_rows(x)
        return steps.to(x.dtype) @ matrix * scales[:, None] * scale_values(descale)
    for kind, tensor in zip(("quant_scale", "quant_offset", "bias"), static, strict=True):
        checks.require(tensor is not None, f"quant_mode {_STATIC!r} needs {kind}{number}.")
        shapes = [(outputs,), (1, outputs)] if kind == "bias" else [(1,)]
        checks.require_shape(f"{kind}{number}", tensor, *shapes)
    scale, offset, bias = static
    return (quantise(x / scale + offset).to(x.dtype) @ matrix + bias) * scale_values(descale)


@operator(
    f"atb::npu_mla_preprocess.out({_ARGUMENTS}, Tensor(a!) q_out0, Tensor(b!) kv_cache_out0, "
    "Tensor(c!) q_out1, Tensor(d!) kv_cache_out1) -> (Tensor(a!), Tensor(b!), Tensor(c!), "
    "Tensor(d!))",
    ALL_CHIPS,
)
@operator(f"atb::npu_mla_preprocess({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)", ALL_CHIPS)
def mla_preprocess(
    x: Tensor, gamma0: Tensor, beta0: Tensor, wdqkv: Tensor, descale0: Tensor, gamma1: Tensor,
    beta1: Tensor, wuq: Tensor, descale1: Tensor, gamma2: Tensor, cos: Tensor, sin: Tensor,
    wuk: Tensor, kv_cache: Tensor, rope_cache: Tensor, slots: Tensor,
    scale0: Tensor | None, offset0: Tensor | None, bias0: Tensor | None,
    scale1: Tensor | None, offset1: Tensor | None, bias1: Tensor | None,
    ctkv_scale: Tensor | None, q_nope_scale: Tensor | None, mode: str | None,
    quant_mode: str | None, *, q_out0: Tensor | None = None, kv_cache_out0: Tensor | None = None,
    q_out1: Tensor | None = None, kv_cache_out1: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """ATB's int8 projections, norms, rope and cache writes before latent attention.

        layer(x, w) = (int8((rms_norm(x, gamma) + beta) / scale + offset) @ w.T + bias) * descale
        key, key_rope, latent = layer(input, wdqkv).split([512, 64, len(gamma1)], 1)
        query, query_rope = layer(latent, wuq), split within each head
        kv_cache[slotmapping], kv_cache_rope[slotmapping] = rms_norm(key, gamma2), rope(key_rope)

    Args:
        input: (tokens, hidden) in float16 or bfloat16, with 1 to 1,024 tokens.
        gamma0, beta0, gamma1, beta1, gamma2: the norms' weights and biases, in that dtype.
        wdqkv, wuq: int8 (outputs, inputs), or in NZ order (1, inputs / 32, outputs, 32).
        descale0, descale1: one for each output, in float32 or packed into int64.
        cos, sin: (tokens, 64). The rope pairs the two halves.
        wuk: (heads, head size, 512), or that in NZ order.
        kv_cache, kv_cache_rope: the two caches, as `cache_mode` says. They are not written.
        slotmapping: an int32 slot for each token. A negative one is left out.
        quant_scale0, quant_offset0, bias0, quant_scale1, quant_offset1, bias1: each layer's, for
            "per_tensor_quant_asymm".
        ctkv_scale, q_nope_scale: for "int8_nzcache". The key is divided by the first, (1,), and
            the query multiplied by the second, (heads,).
        cache_mode: None or "krope_ctkv" for caches (blocks, block size, 1, size). "nzcache" and
            "int8_nzcache" take (blocks, size / lanes, block size, lanes).
        quant_mode: "per_tensor_quant_asymm", or None or "per_token_quant_symm", which scales each
            token by its own peak and has no offset or bias.
        q_out0, kv_cache_out0, q_out1, kv_cache_out1: receive the results. Tokens go straight to
            these two caches, whose other slots stay as they are.

    Returns:
        query @ wuk, a written copy of `kv_cache`, rope(query_rope), and one of `kv_cache_rope`.

    Differences: the vendor's test checks no values, so the formula is inferred from the weights
    that vllm-ascend prepares for its own kernel of this name. The direction of the two scales of
    "int8_nzcache" is a guess. Products stay in float32, where the chip rounds them. Any hidden
    size and block size is taken, and a slot beyond the cache is an error.

    Evidence: op-plugin's MLAPreprocessAtb.cpp and test_atb_mlapo.py, and vllm-ascend's
    attention/mla_v1.py.
    """
    checks.require_choice("cache_mode", mode, CACHE_MODES)
    checks.require_choice("quant_mode", quant_mode, (None, "per_token_quant_symm", _STATIC))
    checks.require_rank("input", x, 2)
    checks.require_rank("wuk", wuk, 3, 4)
    checks.require_rank("gamma1", gamma1, 1)
    up = _matrices(wuk)
    tokens, (heads, size, rank), query_rank = x.shape[0], up.shape, gamma1.shape[0]
    checks.require_shape("cos", cos, (tokens, None))
    checks.require_shape("sin", sin, cos.shape)
    checks.require_shape("gamma2", gamma2, (rank,))
    checks.require_shape("slotmapping", slots, (tokens,))
    rope = cos.shape[1]
    checks.limit_same_dtype(
        checks.HALVES, input=x, gamma0=gamma0, gamma1=gamma1, gamma2=gamma2, cos=cos, sin=sin,
        wuk=wuk, kv_cache_rope=rope_cache,
    )  # fmt: skip
    checks.limit_dtype([torch.int32], slotmapping=slots)
    checks.limit_range("the number of tokens", tokens, 1, 1024)
    checks.limit_choice("the last size of cos", rope, [64])
    checks.limit_choice("the number of wuk's columns", rank, [512])

    first = gamma0, beta0, wdqkv, descale0, (scale0, offset0, bias0)
    down = _layer(x, 0, rank + rope + query_rank, quant_mode, *first)
    key, key_rope, latent = down.split([rank, rope, query_rank], 1)
    second = gamma1, beta1, wuq, descale1, (scale1, offset1, bias1)
    both = _layer(latent, 1, heads * (size + rope), quant_mode, *second).unflatten(1, (heads, -1))
    query = (both[..., :size].transpose(0, 1) @ wide(up)).transpose(0, 1)
    key = normalise(key, gamma2, _EPSILON)[0]
    if mode == "int8_nzcache":
        if ctkv_scale is None or q_nope_scale is None:
            checks.refuse("cache_mode 'int8_nzcache' needs ctkv_scale and q_nope_scale.")
        checks.require_shape("ctkv_scale", ctkv_scale, (1,))
        checks.require_shape("q_nope_scale", q_nope_scale, (heads,))
        query, key = quantise(query * q_nope_scale[:, None]), quantise(key / ctkv_scale)
    else:
        query, key = query.to(x.dtype), key.to(x.dtype)

    def cached(part: Tensor, name: str, given: Tensor, out_name: str, out: Tensor | None) -> Tensor:
        name, cache = (name, given.clone()) if out is None else (out_name, out)
        checks.limit_dtype([part.dtype], **{name: cache})
        view = latent_pages(name, cache, mode, part.shape[1])
        pages.write(name, view, ("slotmapping", slots), part)
        return cache

    key_rope = rotate(key_rope, cos, sin).to(x.dtype)
    kv_cache = cached(key, "kv_cache", kv_cache, "kv_cache_out0", kv_cache_out0)
    rope_cache = cached(key_rope, "kv_cache_rope", rope_cache, "kv_cache_out1", kv_cache_out1)
    query_rope = rotate(both[..., size:], cos[:, None], sin[:, None]).to(x.dtype)
    if q_out0 is None or q_out1 is None:
        return query, kv_cache, query_rope, rope_cache
    forms.fill("q_out0", q_out0, query)
    forms.fill("q_out1", q_out1, query_rope)
    return q_out0, kv_cache, q_out1, rope_cache
