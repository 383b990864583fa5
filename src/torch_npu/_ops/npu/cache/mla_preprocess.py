"""ATB's int8 projections, norms, rope and cache writes before multi-head latent attention."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks, variants
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator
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


def _layer(x: Tensor, given: dict[str, Any], number: int, name: str, outputs: int) -> Tensor:
    """Normalise, quantise, multiply by the int8 weight `name` and dequantise."""
    kinds = ("gamma", "beta", "descale", "quant_scale", "quant_offset", "bias")
    gamma, beta, descale, scale, offset, bias = (given[f"{kind}{number}"] for kind in kinds)
    weight, size = _matrices(given[name]), x.shape[1]
    checks.require_shape(name, weight, (outputs, size), (1, outputs, size))
    checks.require_shape(f"gamma{number}", gamma, (size,))
    checks.require_shape(f"beta{number}", beta, (size,))
    checks.require_shape(f"descale{number}", descale, (outputs,))
    checks.limit_dtype([torch.int8], **{name: weight})
    checks.limit_dtype([torch.float32, torch.int64], **{f"descale{number}": descale})
    x = normalise_with_bias(x, gamma, beta, _EPSILON)
    matrix = weight.reshape(outputs, size).T.to(x.dtype)
    if given["quant_mode"] != _STATIC:
        steps, scales = quantise_rows(x)
        return steps.to(x.dtype) @ matrix * scales[:, None] * scale_values(descale)
    for kind, tensor in zip(kinds[3:], (scale, offset, bias), strict=True):
        checks.require(tensor is not None, f"quant_mode {_STATIC!r} needs {kind}{number}.")
        shapes = [(outputs,), (1, outputs)] if kind == "bias" else [(1,)]
        checks.require_shape(f"{kind}{number}", tensor, *shapes)
    return (quantise(x / scale + offset).to(x.dtype) @ matrix + bias) * scale_values(descale)


def _preprocess(given: dict[str, Any], caches: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Write to the two caches, and return the two parts of the queries."""
    x, cos, sin, mode = (given[name] for name in ("input", "cos", "sin", "cache_mode"))
    checks.require_choice("cache_mode", mode, CACHE_MODES)
    checks.require_choice(
        "quant_mode", given["quant_mode"], (None, "per_token_quant_symm", _STATIC)
    )
    checks.require_rank("input", x, 2)
    checks.require_rank("wuk", given["wuk"], 3, 4)
    checks.require_rank("gamma1", given["gamma1"], 1)
    up = _matrices(given["wuk"])
    (tokens, hidden), (heads, size, rank), query_rank = x.shape, up.shape, given["gamma1"].shape[0]
    checks.require_shape("cos", cos, (tokens, None))
    checks.require_shape("sin", sin, cos.shape)
    checks.require_shape("gamma2", given["gamma2"], (rank,))
    checks.require_shape("slotmapping", given["slotmapping"], (tokens,))
    rope = cos.shape[1]
    halves = ("input", "gamma0", "gamma1", "gamma2", "cos", "sin", "wuk", "kv_cache_rope")
    checks.limit_same_dtype(checks.HALVES, **{name: given[name] for name in halves})
    checks.limit_dtype([torch.int32], slotmapping=given["slotmapping"])
    checks.limit_range("the number of tokens", tokens, 1, 1024)
    checks.limit_choice("the last size of input", hidden, [7168])
    checks.limit_choice("the size of gamma1", query_rank, [1536])
    checks.limit_choice("the last size of cos", rope, [64])
    checks.limit(size == 128 and rank == 512, "wuk must hold a (128, 512) matrix for each head")

    down = _layer(x, given, 0, "wdqkv", rank + rope + query_rank)
    key, key_rope, latent = down.split([rank, rope, query_rank], 1)
    both = _layer(latent, given, 1, "wuq", heads * (size + rope)).unflatten(1, (heads, -1))
    query = (both[..., :size].transpose(0, 1) @ wide(up)).transpose(0, 1)
    key = normalise(key, given["gamma2"], _EPSILON)[0]
    if mode == "int8_nzcache":
        for name, shape in {"ctkv_scale": (1,), "q_nope_scale": (heads,)}.items():
            checks.require(given[name] is not None, f"cache_mode 'int8_nzcache' needs {name}.")
            checks.require_shape(name, given[name], shape)
        query = quantise(query * given["q_nope_scale"][:, None])
        key = quantise(key / given["ctkv_scale"])
    else:
        query, key = query.to(x.dtype), key.to(x.dtype)
    parts = key, rotate(key_rope, cos, sin).to(x.dtype)
    for (name, cache), part in zip(caches.items(), parts, strict=True):
        checks.limit_dtype([part.dtype], **{name: cache})
        view = latent_pages(name, cache, mode, part.shape[1])
        block_size = view.shape[1]
        checks.limit(
            block_size == 128
            or (mode != "int8_nzcache" and (block_size < 128 or block_size == 256)),
            f"{name} has blocks of {block_size}, but they must be 128, or with floating caches "
            "smaller or 256,",
        )
        pages.write(name, view, ("slotmapping", given["slotmapping"]), part)
    return query, rotate(both[..., size:], cos[:, None], sin[:, None]).to(x.dtype)


@operator(f"atb::npu_mla_preprocess({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)")
def mla_preprocess(**given: Any) -> tuple[Tensor, ...]:
    caches = {name: given[name].clone() for name in ("kv_cache", "kv_cache_rope")}
    query, query_rope = _preprocess(given, caches)
    return query, caches["kv_cache"], query_rope, caches["kv_cache_rope"]


@operator(
    f"atb::npu_mla_preprocess.out({_ARGUMENTS}, Tensor(a!) q_out0, Tensor(b!) kv_cache_out0, "
    "Tensor(c!) q_out1, Tensor(d!) kv_cache_out1) -> (Tensor(a!), Tensor(b!), Tensor(c!), "
    "Tensor(d!))"
)
def mla_preprocess_into(**given: Any) -> tuple[Tensor, ...]:
    caches = {name: given[name] for name in ("kv_cache_out0", "kv_cache_out1")}
    for name, part in zip(("q_out0", "q_out1"), _preprocess(given, caches), strict=True):
        variants.fill(name, given[name], part)
    return tuple(given[name] for name in ("q_out0", "kv_cache_out0", "q_out1", "kv_cache_out1"))
