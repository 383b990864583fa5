"""Flash attention on a GPU engine.

The core lets the engine choose the attention kernel. When the choice is flash attention, PyTorch
calls the CPU's operator on every device that it does not know, and a GPU has no kernel for that.
"""

import torch
from torch import Tensor

from torch_npu._ops.bridge import engine_operators
from torch_npu._ops.library import AUTOGRAD_KEY, DEVICE_KEY, aten

_OPERATOR = "_scaled_dot_product_flash_attention_for_cpu"
_HEAD_ALIGNMENT = 8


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


def register() -> None:
    if _OPERATOR not in engine_operators():
        for key in (AUTOGRAD_KEY, DEVICE_KEY):
            aten.impl(_OPERATOR, _gpu_flash_attention, key)
