"""The older attention operators, made for BERT. Tokens are rows: (batch * length, heads * size)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.gradients import RECOMPUTED
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.bits import pack_bits
from torch_npu._ops.npu.legacy.masked_dropout import DRAWN, draw_bytes, drop

_HALF = [torch.float16]
_TRANSPOSES = "query_transpose, key_transpose and the other transposes"


def _split_heads(rows: Tensor, length: int, heads: int) -> Tensor:
    return rows.unflatten(1, (heads, -1)).unflatten(0, (-1, length)).transpose(1, 2)


def _merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2).flatten(0, 1)


def _project(rows: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    result = wide(rows) @ wide(kernel)
    return result if bias is None else result + bias


def _masked_softmax(name: str, scores: Tensor, mask: Tensor) -> Tensor:
    checks.require_broadcast(name, mask, scores.shape)
    return (scores + mask).softmax(-1)


def _through_softmax(weights: Tensor, grad: Tensor) -> Tensor:
    return weights * (grad - (grad * weights).sum(-1, keepdim=True))


_MULTI_HEAD = (
    "npu_multi_head_attention(Tensor query, Tensor key, Tensor value, Tensor query_weight, "
    "Tensor key_weight, Tensor value_weight, Tensor attn_mask, Tensor out_proj_weight, "
    "Tensor? query_bias, Tensor? key_bias, Tensor? value_bias, Tensor? out_proj_bias, "
    "Tensor? dropout_mask, int attn_head_num, int attn_dim_per_head, int src_len, int tgt_len, "
    f"float dropout_prob, bool softmax_use_float) -> ({', '.join(['Tensor'] * 8)})"
)


@operator(f"{DRAWN}::{_MULTI_HEAD}", gradient=RECOMPUTED)
def _multi_head_attention(**given: Any) -> tuple[Tensor, ...]:
    query, mask, p = given["query"], given["dropout_mask"], given["dropout_prob"]
    heads, size = given["attn_head_num"], given["attn_dim_per_head"]
    width, batch = heads * size, query.shape[0] // given["tgt_len"]
    floats = {n: t for n, t in given.items() if isinstance(t, Tensor) and n != "dropout_mask"}
    checks.limit_same_dtype(_HALF, **floats)

    def project(name: str, rows: Tensor) -> Tensor:
        weight, bias = given[f"{name}_weight"], given[f"{name}_bias"]
        checks.require_shape(f"{name}_weight", weight, (width, width))
        checks.require_shape(f"{name}_bias", bias, (width,))
        return _project(rows, weight.T, bias)

    def per_head(name: str, length: int) -> Tensor:
        checks.require_shape(name, given[name], (batch * length, width))
        return _split_heads(project(name, given[name]), length, heads)

    q = per_head("query", given["tgt_len"]) * size**-0.5
    k, v = per_head("key", given["src_len"]), per_head("value", given["src_len"])
    weights = _masked_softmax("attn_mask", q @ k.mT, given["attn_mask"])
    dropped = drop(weights, mask, p, bits=True)
    context = _merge_heads(dropped @ v)
    y = project("out_proj", context)
    y, q, k, v, dropped, context = (t.to(query.dtype) for t in (y, q, k, v, dropped, context))
    weights = weights if given["softmax_use_float"] else weights.to(query.dtype)
    return y, mask.flatten()[: (weights.numel() + 7) // 8], q, k, v, weights, dropped, context


@operator(_MULTI_HEAD, composite=True)
def multi_head_attention(**given: Any) -> tuple[Tensor, ...]:
    """Both projections and the attention between them. `dropout_mask` holds bits."""
    query, p = given["query"], given["dropout_prob"]
    checks.require_rank("query", query, 2)
    for name in "attn_head_num", "attn_dim_per_head", "src_len", "tgt_len":
        checks.require(given[name] > 0, f"{name} is {given[name]}, but it must be positive.")
        checks.limit_multiple(name, given[name], 16)
    if given["dropout_mask"] is None or p == 0:
        count = query.shape[0] * given["attn_head_num"] * given["src_len"]
        given["dropout_mask"] = pack_bits(draw_bytes(query, [count], p))
    return getattr(torch.ops, DRAWN).npu_multi_head_attention(**given)


_LAYERS = "Tensor query_layer, Tensor key_layer, Tensor value_layer"
_SCORE = (
    f"{_LAYERS}, Tensor attention_mask, Scalar scale, float keep_prob, bool query_transpose=False, "
    "bool key_transpose=False, bool bmm_score_transpose_a=False, bool bmm_score_transpose_b=False, "
    "bool value_transpose=False, bool dx_transpose=False"
)
_SCORE_BACKWARD = (
    f"(Tensor grad_output, Tensor softmax_output, {_LAYERS}, Tensor mask, Scalar scale, "
    "float keep_prob, bool query_transpose=False, bool key_transpose=False, "
    "bool value_transpose=False, bool dx_transpose=False) -> (Tensor, Tensor, Tensor)"
)


def _check_layers(q: Tensor, k: Tensor, v: Tensor, transposes: dict[str, bool]) -> None:
    for name in filter(transposes.get, transposes):
        checks.absent(f"{name}=True")
    checks.require_rank("query_layer", q, 4)
    checks.require_shape("key_layer", k, (*q.shape[:2], None, q.shape[3]))
    checks.require_shape("value_layer", v, (*k.shape[:3], None))
    checks.limit_same_dtype(_HALF, query_layer=q, key_layer=k, value_layer=v)


@operator(
    f"{DRAWN}::npu_fused_attention_score({_LAYERS}, Tensor attention_mask, Scalar scale, "
    "float keep_prob, Tensor mask) -> (Tensor, Tensor)",
    gradient=RECOMPUTED,
)
def _attention_score(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float, keep: float, mask: Tensor
) -> tuple[Tensor, Tensor]:
    checks.limit_dtype(_HALF, attention_mask=bias)
    weights = _masked_softmax("attention_mask", wide(q) @ wide(k).mT * scale, bias)
    context = drop(weights, mask, 1 - keep) @ wide(v)
    return _merge_heads(context).to(q.dtype), weights.to(q.dtype)


@operator(
    f"npu_fused_attention_score_fwd({_SCORE}) -> (Tensor, Tensor, Tensor)",
    composite=True,
    missing=_TRANSPOSES,
)
def attention_score_forward(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float, keep: float, **transposes: bool
) -> tuple[Tensor, ...]:
    _check_layers(q, k, v, transposes)
    mask = draw_bytes(q, (*q.shape[:3], k.shape[2]), 1 - keep).flatten()
    drawn = getattr(torch.ops, DRAWN).npu_fused_attention_score
    return *drawn(q, k, v, bias, scale, keep, mask), mask


@operator(f"npu_fused_attention_score({_SCORE}) -> Tensor", composite=True, missing=_TRANSPOSES)
def attention_score(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float, keep: float, **transposes: bool
) -> Tensor:
    return attention_score_forward(q, k, v, bias, scale, keep, **transposes)[0]


@operator(f"npu_fused_attention_score_backward{_SCORE_BACKWARD}", missing=_TRANSPOSES)
def attention_score_backward(
    grad: Tensor, weights: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float,
    keep: float, **transposes: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    _check_layers(q, k, v, transposes)
    batch, heads, length, _ = q.shape
    checks.require_shape("grad_output", grad, (batch * length, heads * v.shape[3]))
    checks.require_shape("softmax_output", weights, (batch, heads, length, k.shape[2]))
    grad = _split_heads(wide(grad), length, heads)
    scores = _through_softmax(wide(weights), drop(grad @ wide(v).mT, mask, 1 - keep)) * scale
    found = scores @ wide(k), scores.mT @ wide(q), drop(weights, mask, 1 - keep).mT @ grad
    return tuple(t.to(q.dtype) for t in found)


@operator(f"npu_fused_attention_score_grad{_SCORE_BACKWARD}", missing=_TRANSPOSES)
def attention_score_backward_as_rows(
    grad: Tensor, weights: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float,
    keep: float, **transposes: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    found = attention_score_backward(grad, weights, q, k, v, mask, scale, keep, **transposes)
    return tuple(map(_merge_heads, found))


@operator(
    "npu_fused_attention_layernorm_qkv_fwd(Tensor x, Tensor kernel_query, Tensor kernel_key, "
    "Tensor kernel_value, Tensor gamma, Tensor beta, Tensor? bias_query=None, "
    "Tensor? bias_key=None, Tensor? bias_value=None, int seq_len=128, int num_heads=12, "
    "float eps=1e-05) -> Tensor[]"
)
def layernorm_qkv(
    x: Tensor,
    *,
    gamma: Tensor,
    beta: Tensor,
    seq_len: int,
    num_heads: int,
    eps: float,
    **given: Any,
) -> list[Tensor]:
    """The normalised rows, their three projections, and each row's mean and variance."""
    checks.require_rank("x", x, 2)
    rows, width = x.shape
    checks.require(
        seq_len > 0 and num_heads > 0 and rows % seq_len == 0 and width % num_heads == 0,
        f"x has shape {tuple(x.shape)}, but seq_len and num_heads must divide its sizes.",
    )
    checks.require_shape("gamma", gamma, (width,))
    checks.require_shape("beta", beta, (width,))
    checks.limit_same_dtype(_HALF, x=x, **given)
    variance, mean = torch.var_mean(wide(x), 1, correction=0)
    norm = (x - mean[:, None]) * (variance[:, None] + eps).rsqrt() * gamma + beta
    layers = []
    for name in "query", "key", "value":
        kernel, bias = given[f"kernel_{name}"], given[f"bias_{name}"]
        checks.require_shape(f"kernel_{name}", kernel, (width, width))
        checks.require_shape(f"bias_{name}", bias, (width,))
        layers.append(_split_heads(_project(norm, kernel, bias), seq_len, num_heads))
    return [t.to(x.dtype) for t in (norm, *layers, mean, variance)]


@operator(
    "npu_fused_attention_qkv_grad(Tensor grad_output_query, Tensor grad_output_key, "
    "Tensor grad_output_value, Tensor query_kernel, Tensor key_kernel, Tensor value_kernel, "
    "Tensor hidden_states, Tensor grad_output_ln) -> Tensor[]"
)
def qkv_backward(*, hidden_states: Tensor, grad_output_ln: Tensor, **given: Tensor) -> list[Tensor]:
    """The gradients of the normalised rows, of the three kernels and of the three biases."""
    x = hidden_states
    checks.require_rank("hidden_states", x, 2)
    checks.require_shape("grad_output_ln", grad_output_ln, x.shape)
    checks.limit_same_dtype(_HALF, hidden_states=x, grad_output_ln=grad_output_ln, **given)
    grad_x, kernels, biases = wide(grad_output_ln), [], []
    for name in "query", "key", "value":
        grad, kernel = wide(given[f"grad_output_{name}"]), given[f"{name}_kernel"]
        checks.require_shape(f"grad_output_{name}", grad, x.shape)
        checks.require_shape(f"{name}_kernel", kernel, (x.shape[1], x.shape[1]))
        grad_x = grad_x + grad @ wide(kernel).T
        kernels.append(wide(x).T @ grad)
        biases.append(grad.sum(0))
    return [t.to(x.dtype) for t in (grad_x, *kernels, *biases)]


@operator(
    "npu_layernorm_grad(Tensor grad_out, Tensor input, int[] normalized_shape, Tensor mean, "
    "Tensor rstd, Tensor? weight, Tensor? bias) -> (Tensor, Tensor, Tensor)"
)
def layernorm_backward(
    grad: Tensor, x: Tensor, shape: Sequence[int], mean: Tensor, variance: Tensor,
    weight: Tensor | None, _bias: Tensor | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The argument named `rstd` is the variance that `layernorm_qkv` returns."""
    rows = x.shape[: x.dim() - len(shape)]
    checks.require_shape("input", x, (*rows, *shape))
    checks.require_shape("grad_out", grad, x.shape)
    checks.require_shape("weight", weight, shape)
    checks.require(
        mean.numel() == variance.numel() == rows.numel(),
        "mean and rstd need an entry for each row.",
    )
    values, kept = wide(x), (*rows, *[1] * len(shape))
    mean, rstd = mean.to(values).reshape(kept), (variance.to(values).reshape(kept) + 1e-5).rsqrt()
    weight = values.new_ones(shape) if weight is None else weight.to(values)
    found = torch.ops.aten.native_layer_norm_backward(
        grad.to(values), values, shape, mean, rstd, weight, weight, [True] * 3
    )
    return tuple(t.to(x.dtype) for t in found)
