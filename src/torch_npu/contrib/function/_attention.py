"""The pieces of BERT's attention."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_npu._chips import rules
from torch_npu._formats import Format
from torch_npu._ops.formats import get_npu_format

_HEAD_SIZE = 64
_WIDTHS = (768, 1024)


def matmul_transpose(tensor1: Tensor, tensor2: Tensor) -> Tensor:
    """`tensor1` times the transpose of `tensor2`."""
    return tensor1 @ tensor2.mT


def fuse_add_softmax_dropout(
    training: bool,
    dropout: Callable[[Tensor], Tensor],
    attn_mask: Tensor,
    attn_scores: Tensor,
    attn_head_size: int,
    p: float = 0.5,
    dim: int = -1,
) -> Tensor:
    """Shapes that the fused operator takes drop with `p`, and all others through `dropout`."""
    batch, heads, length, _ = attn_scores.shape
    scale = 1 / math.sqrt(attn_head_size)
    if length in (128, 256, 384, 512) and batch * heads % 32 == 0:
        fused = torch.ops.npu.npu_dropout_with_add_softmax
        return fused(attn_scores, attn_mask, scale, p if training else 0.0, dim)[2]
    return dropout(attn_mask.add(attn_scores, alpha=scale).softmax(dim))


def npu_fused_attention(
    hidden_states: Tensor,
    attention_mask: Tensor,
    query_kernel: Tensor,
    key_kernel: Tensor,
    value_kernel: Tensor,
    query_bias: Tensor,
    key_bias: Tensor,
    value_bias: Tensor,
    scale: float = 1,
    keep_prob: float = 0,
) -> Tensor:
    """Self-attention over (batch * length, width) rows. A kernel multiplies them from the right."""
    kernels, biases = (query_kernel, key_kernel, value_kernel), (query_bias, key_bias, value_bias)
    _check(hidden_states, attention_mask, kernels)
    return _attend(hidden_states, attention_mask, kernels, biases, scale, keep_prob)


def npu_fused_attention_with_layernorm(
    hidden_states: Tensor,
    attention_mask: Tensor,
    query_kernel: Tensor,
    key_kernel: Tensor,
    value_kernel: Tensor,
    query_bias: Tensor,
    key_bias: Tensor,
    value_bias: Tensor,
    gamma: Tensor,
    beta: Tensor,
    scale: float = 1,
    keep_prob: float = 0,
) -> tuple[Tensor, Tensor]:
    """The attention of the normalised rows, and those rows."""
    kernels, biases = (query_kernel, key_kernel, value_kernel), (query_bias, key_bias, value_bias)
    _check(hidden_states, attention_mask, kernels)
    rows = F.layer_norm(hidden_states, hidden_states.shape[1:], gamma, beta)
    return _attend(rows, attention_mask, kernels, biases, scale, keep_prob), rows


def _check(rows: Tensor, mask: Tensor, kernels: tuple[Tensor, ...]) -> None:
    rules.limit(
        all(get_npu_format(tensor) == Format.FRACTAL_NZ for tensor in (rows, mask, *kernels)),
        "Fused attention needs its states, mask and kernels in FRACTAL_NZ.",
    )
    rules.limit(
        rows.dim() == 2 and len(rows) % 32 == 0 and rows.shape[1] in _WIDTHS,
        f"hidden_states is {tuple(rows.shape)}, but fused attention needs a multiple of 32 rows, "
        f"and a width in {_WIDTHS}.",
    )
    rules.limit(
        mask.dim() == 4 and mask.shape[1] == 1 and mask.shape[2] == mask.shape[3],
        f"attention_mask is {tuple(mask.shape)}, but must be (batch, 1, s, s).",
    )


def _attend(
    rows: Tensor,
    mask: Tensor,
    kernels: tuple[Tensor, ...],
    biases: tuple[Tensor, ...],
    scale: float,
    keep_prob: float,
) -> Tensor:
    shape = len(mask), len(rows) // len(mask), -1, _HEAD_SIZE
    pairs = zip(kernels, biases, strict=True)
    layers = (bias.addmm(rows, kernel).view(shape).transpose(1, 2) for kernel, bias in pairs)
    return torch.ops.npu.npu_fused_attention_score(*layers, mask, scale, keep_prob)
