"""`scaled_dot_product_attention` as the vendor runs it: on a fused kernel, or score by score."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._chips import rules
from torch_npu._chips.catalogue import A2_A3
from torch_npu._chips.quirks import Quirk
from torch_npu._chips.settings import settings
from torch_npu._core import native
from torch_npu._ops.aten.faults import is_compatible
from torch_npu._ops.aten.kernels import aten_operator
from torch_npu._ops.define import checks
from torch_npu._ops.library import AUTOGRAD_KEY, DEVICE_KEY, aten, never_traced

_NAME = "scaled_dot_product_attention"
_PYTHON_KEY = "PrivateUse3"  # otherwise unused
_MOST_HEADS = 2048
_ANY_WIDTH = 256  # heads up to this size are fused, whichever kernels are chosen
_FEWEST_REPORTED_SCORES = 1 << 20  # below this, the two paths cost much the same


def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    tensors = query, key, value
    is_dense = not any(x.is_nested for x in tensors)
    is_sound = is_dense and all(x.dtype == query.dtype and x.dim() >= 2 for x in tensors)
    if not (Quirk.ATTENTION_HAS_TWO_PATHS.holds and is_sound):
        return _pytorchs(*tensors, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if mask is not None and mask.dtype not in (torch.bool, query.dtype):
        problem = f"attn_mask has dtype {mask.dtype}, but the query has {query.dtype}."
        rules.breaks("attention-mask-dtype", problem)
    if has_broken_rule := mask is not None and is_causal:
        assert mask is not None
        problem = "The attn_mask should be none when is_causal is true."
        rules.breaks("attention-mask-and-causal", problem)
        mask, is_causal = _with_causal(mask, query.shape[-2], key.shape[-2]), False
    obstacle = _obstacle(query, key, value, mask)
    if obstacle and checks.has_values(query):
        _report(obstacle, query.shape[:-1].numel() * key.shape[-2])
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, -torch.inf)
        arguments = *tensors, mask, dropout_p, is_causal
        return torch._scaled_dot_product_attention_math(
            *arguments, scale=scale, enable_gqa=enable_gqa
        )[0]
    enable_gqa = enable_gqa or (not obstacle and bool(query.shape[1] != key.shape[1]))
    is_clean = not (obstacle or has_broken_rule) and max(x.shape[-1] for x in tensors) <= _ANY_WIDTH
    if is_clean and settings().chip.family in A2_A3:
        native.repeat_attention(enable_gqa)
    outer = native.stand_in_for_kernel(True)
    try:
        result = _pytorchs(*tensors, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    finally:
        native.stand_in_for_kernel(outer)
    return result.contiguous()


def _pytorchs(*args: Any, **kwargs: Any) -> Tensor:
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return aten_operator(_NAME)._op_dk(composite, *args, **kwargs)


def _with_causal(mask: Tensor, queries: int, keys: int) -> Tensor:
    visible = torch.ones(queries, keys, dtype=torch.bool, device=mask.device).tril()
    return torch.where(visible, mask, False if mask.dtype == torch.bool else -torch.inf)


def _obstacle(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> str:
    """What keeps the call from the fused kernel, or ""."""
    widths = [x.shape[-1] for x in (query, key, value)]
    if not rules.chip_is(A2_A3):
        return "the chip has no other"
    if query.dtype not in checks.FLOATS:
        return f"the dtype is {query.dtype}"
    if mask is not None and mask.dtype != torch.bool:
        return "the mask is not bool"
    if not query.dim() == key.dim() == value.dim() == 4:
        return "the tensors do not have four dimensions"
    if query.dtype == torch.float32 and any(width % 4 for width in widths):
        return "a float32 head's size is no multiple of 4"
    if widths[0] > 512 or (is_compatible() and max(widths) > _ANY_WIDTH):
        return "the heads are too wide"
    heads, key_heads = query.shape[1], key.shape[1]
    if not 0 < key_heads <= heads <= _MOST_HEADS or heads % key_heads:
        return f"there are {heads} heads for {key_heads} heads of keys"
    return ""


def _report(obstacle: str, scores: int) -> None:
    if scores >= _FEWEST_REPORTED_SCORES:
        problem = f"Attention takes the path that keeps every score in memory, since {obstacle}."
        rules.breaks("attention-quadratic", problem)


never_traced(_attention)


def register() -> None:
    aten.impl(_NAME, _attention, _PYTHON_KEY)
    for key in (AUTOGRAD_KEY, DEVICE_KEY):
        native.front_attention(key, _PYTHON_KEY)
