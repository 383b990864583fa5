"""Flash attention: on a GPU engine, and its causal gradient on the CPU.

The core lets the engine choose the attention kernel. When the choice is flash attention, PyTorch
calls the CPU's operator on every device that it does not know, and a GPU has no kernel for that.
"""

from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.aten.kernels import HALF_TYPES
from torch_npu._ops.bridge import engine_operators, replace
from torch_npu._ops.library import AUTOGRAD_KEY, DEVICE_KEY, aten

_OPERATOR = "_scaled_dot_product_flash_attention_for_cpu"
_HEAD_ALIGNMENT = 8
_KEYS_AT_A_TIME = 128
_CPU_KEY_BLOCK = 512  # ATen skips masked scores only in blocks of this many keys
_SMALLEST_SPLIT = 1 << 17  # elements of the query


def _gpu_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    if attn_mask is not None:
        raise NotImplementedError("The GPU engine's flash attention takes no attn_mask.")
    width = query.shape[-1]
    if padding := -width % _HEAD_ALIGNMENT:
        query, key, value = (torch.constant_pad_nd(x, (0, padding)) for x in (query, key, value))
    output, logsumexp, *_ = torch.ops.aten._scaled_dot_product_flash_attention(
        query, key, value, dropout_p, is_causal, scale=width**-0.5 if scale is None else scale
    )
    return output[..., :width] if padding else output, logsumexp


def _cpu_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, logsumexp: Tensor,
    dropout_p: float, is_causal: bool, **options: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    """For a short causal sequence, show each run of keys only the queries that can see it."""
    backward = getattr(torch.ops.aten, f"{_OPERATOR}_backward").default
    splits = (
        is_causal
        and options.get("attn_mask") is None
        and query.numel() >= _SMALLEST_SPLIT
        and query.dim() == key.dim() == 4
        and query.dtype not in HALF_TYPES  # their sums would be rounded between the runs
        and 2 * _KEYS_AT_A_TIME <= query.shape[2] == key.shape[2] <= _CPU_KEY_BLOCK
    )
    if not splits:
        return backward(grad, query, key, value, out, logsumexp, dropout_p, is_causal, **options)
    parts = []
    for start in range(0, key.shape[2], _KEYS_AT_A_TIME):
        k, v = (x[:, :, start : start + _KEYS_AT_A_TIME] for x in (key, value))
        dy, q, y, lse = (x[:, :, start:] for x in (grad, query, out, logsumexp))
        parts.append(backward(dy, q, k, v, y, lse, dropout_p, is_causal, **options))
        if start:
            parts[0][0][:, :, start:] += parts[-1][0]
    # ATen's results have the tokens outside the heads.
    joined = (torch.cat([part[i].transpose(1, 2) for part in parts], 1) for i in (1, 2))
    return parts[0][0], *(x.transpose(1, 2) for x in joined)


def register() -> None:
    if _OPERATOR in engine_operators():
        replace(f"{_OPERATOR}_backward", _cpu_backward)
    else:
        for key in (AUTOGRAD_KEY, DEVICE_KEY):
            aten.impl(_OPERATOR, _gpu_flash_attention, key)
