"""The layer norm and the projections that come before BERT's attention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, checks, operator, wide
from torch_npu._ops.npu.legacy.bert_attention import HALF, split_heads
from torch_npu._ops.npu.legacy.linear import product


@operator(
    "npu_fused_attention_layernorm_qkv_fwd(Tensor x, Tensor kernel_query, Tensor kernel_key, "
    "Tensor kernel_value, Tensor gamma, Tensor beta, Tensor? bias_query=None, "
    "Tensor? bias_key=None, Tensor? bias_value=None, int seq_len=128, int num_heads=12, "
    "float eps=1e-05) -> Tensor[]",
    ALL_CHIPS,
)
def layernorm_qkv(
    x: Tensor, w_q: Tensor, w_k: Tensor, w_v: Tensor, gamma: Tensor, beta: Tensor,
    b_q: Tensor | None, b_k: Tensor | None, b_v: Tensor | None, seq_len: int, num_heads: int,
    eps: float,
) -> list[Tensor]:  # fmt: skip
    """Layer normalisation, then the projections to queries, keys and values.

        norm = (x - mean) / sqrt(variance + eps) * gamma + beta
        q = split_heads(norm @ kernel_query + bias_query), and likewise k and v

    Args:
        x: (batch * seq_len, width). It, the kernels and the biases are float16.
        kernel_query, kernel_key, kernel_value: (width, width).
        gamma, beta, bias_query, bias_key, bias_value: (width,).
        seq_len, num_heads: divide the rows and the columns of `x`.
        eps: keeps the root above zero.

    Returns:
        A list: norm; q, k and v as (batch, num_heads, seq_len, size); each row's mean and variance.

    Evidence: op-plugin's FusedAttentionLnQKV.cpp.
    """
    checks.require_rank("x", x, 2)
    rows, width = x.shape
    checks.require(
        seq_len > 0 and num_heads > 0 and rows % seq_len == 0 and width % num_heads == 0,
        f"x has shape {tuple(x.shape)}, but seq_len and num_heads must divide its sizes.",
    )
    checks.require_shapes((width,), gamma=gamma, beta=beta)
    variance, mean = torch.var_mean(wide(x), 1, correction=0)
    norm = (x - mean[:, None]) * (variance[:, None] + eps).rsqrt() * gamma + beta
    layers = []
    for name, kernel, bias in ("query", w_q, b_q), ("key", w_k, b_k), ("value", w_v, b_v):
        checks.limit_same_dtype(HALF, x=x, **{f"kernel_{name}": kernel, f"bias_{name}": bias})
        checks.require_shape(f"kernel_{name}", kernel, (width, width))
        checks.require_shape(f"bias_{name}", bias, (width,))
        layers.append(split_heads(product(norm, kernel, bias), seq_len, num_heads))
    return [t.to(x.dtype) for t in (norm, *layers, mean, variance)]


@operator(
    "npu_fused_attention_qkv_grad(Tensor grad_output_query, Tensor grad_output_key, "
    "Tensor grad_output_value, Tensor query_kernel, Tensor key_kernel, Tensor value_kernel, "
    "Tensor hidden_states, Tensor grad_output_ln) -> Tensor[]",
    ALL_CHIPS,
)
def qkv_backward(
    d_q: Tensor, d_k: Tensor, d_v: Tensor, w_q: Tensor, w_k: Tensor, w_v: Tensor, x: Tensor,
    grad_output_ln: Tensor,
) -> list[Tensor]:  # fmt: skip
    """The gradients of the projections in `npu_fused_attention_layernorm_qkv_fwd`.

        grad_norm = grad_output_ln + sum(grad @ kernel.T for the three projections)
        grad_kernel, grad_bias = hidden_states.T @ grad, sum(grad, 0)

    Args:
        grad_output_query, grad_output_key, grad_output_value: (rows, width). All tensors are
            float16.
        query_kernel, key_kernel, value_kernel: (width, width).
        hidden_states, grad_output_ln: the normalised rows, and their gradient from elsewhere.

    Returns:
        A list: grad_norm, the three kernels' gradients, and the three biases'.

    Evidence: op-plugin's FusedAttentionQKVGradKernelNpu.cpp.
    """
    checks.require_rank("hidden_states", x, 2)
    checks.require_shape("grad_output_ln", grad_output_ln, x.shape)
    checks.limit_same_dtype(HALF, hidden_states=x, grad_output_ln=grad_output_ln)
    grad_x, kernels, biases = wide(grad_output_ln), [], []
    for name, grad, kernel in ("query", d_q, w_q), ("key", d_k, w_k), ("value", d_v, w_v):
        pair = {f"grad_output_{name}": grad, f"{name}_kernel": kernel}
        checks.limit_same_dtype(HALF, hidden_states=x, **pair)
        checks.require_shape(f"grad_output_{name}", grad, x.shape)
        checks.require_shape(f"{name}_kernel", kernel, (x.shape[1], x.shape[1]))
        grad = wide(grad)
        grad_x = grad_x + grad @ wide(kernel).T
        kernels.append(wide(x).T @ grad)
        biases.append(grad.sum(0))
    return [t.to(x.dtype) for t in (grad_x, *kernels, *biases)]


@operator(
    "npu_layernorm_grad(Tensor grad_out, Tensor input, int[] normalized_shape, Tensor mean, "
    "Tensor rstd, Tensor? weight, Tensor? bias) -> (Tensor, Tensor, Tensor)",
    ALL_CHIPS,
    no_effect="bias",
)
def layernorm_backward(
    grad: Tensor, x: Tensor, shape: Sequence[int], mean: Tensor, variance: Tensor,
    weight: Tensor | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The gradients of a layer normalisation, from each row's mean and variance.

        y = (input - mean) / sqrt(rstd + 1e-5) * weight + bias

    Args:
        grad_out, input: of one shape, which ends with `normalized_shape`.
        normalized_shape, weight: the normalised sizes, and a tensor of that shape.
        mean, rstd: a value for each row. Despite its name, `rstd` is the variance.

    Returns:
        The gradients of input, weight and bias.

    Evidence: op-plugin's LayerNormBackwardKernelNpu.cpp.
    """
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
