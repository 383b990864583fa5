"""The layouts of `npu_fused_infer_attention_score` and its kin, and the shapes of their results."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.npu.attention import sequence as core
from torch_npu._ops.npu.cache import pages

LAYOUTS = (
    *("BSH", "BSND", "BNSD", "NSD", "TND", "NTD", "TND_NTD", "NTD_TND"),
    *("BNSD_BSND", "BSH_BNSD", "BSND_BNSD", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD"),
)


def to_bsnd(name: str, tensor: Tensor, layout: str, heads: int) -> Tensor:
    """A view as (batch, tokens, heads, size). Layouts with no batch get a batch of one."""
    checks.require_rank(name, tensor, len(layout))
    axes = layout.replace("T", "S").replace("H", "ND")
    if layout == "BSH":
        fits = tensor.shape[2] % heads == 0
    else:
        fits = tensor.shape[axes.index("N")] == heads
    checks.require(
        fits, f"{name} has shape {tuple(tensor.shape)}, which is not {layout} with {heads} heads."
    )
    if layout == "BSH":
        return tensor.unflatten(2, (heads, tensor.shape[2] // heads))
    if "B" not in axes:
        tensor, axes = tensor[None], "B" + axes
    return tensor.permute([axes.index(axis) for axis in "BSND"])


def _shape(layout: str, batch: int, tokens: int, heads: int, size: int) -> list[int]:
    sizes = {"B": batch, "S": tokens, "T": tokens, "N": heads, "D": size, "H": heads * size}
    return [sizes[axis] for axis in layout]


class Geometry:
    """What the query, the value and the layout say about a call. `call` has its arguments."""

    def __init__(self, call: Any) -> None:
        checks.require_choice("input_layout", call.input_layout, LAYOUTS)
        self.layout, _, result_layout = call.input_layout.partition("_")
        self.result_layout = result_layout or self.layout
        self.packed = "T" in self.layout
        self.paged = call.block_table is not None
        self.latent = call.query_rope is not None
        self.heads = call.num_heads
        self.kv_heads = core.check_heads(
            ("num_heads", call.num_heads), ("num_key_value_heads", call.num_key_value_heads)
        )
        query = to_bsnd("query", call.query, self.layout, self.heads)
        self.batch, self.tokens, _, self.size = query.shape
        self.value_size = self.head_size("value", call.value) or self.size
        # A plain decoding step, for which the chip disregards several arguments.
        self.decoding = not (self.packed or self.latent or call.prefill_only) and self.tokens == 1

    def keys_view(self, name: str, tensor: Tensor) -> Tensor:
        """A key, value or rope tensor as (batch or blocks, tokens, ...)."""
        if not self.paged:
            return to_bsnd(name, tensor, self.layout, self.kv_heads)
        checks.require_rank(name, tensor, 3, 4, 5)
        checks.require(
            (tensor.shape[2] % self.kv_heads == 0)
            if tensor.dim() == 3
            else (tensor.shape[1] == self.kv_heads),
            f"{name} has shape {tuple(tensor.shape)}, but a paged cache must be (blocks, "
            f"block_size, heads * size) or (blocks, heads, block_size, size), with "
            f"{self.kv_heads} heads.",
        )
        return pages.tokens_first(tensor)

    def head_size(self, name: str, tensor: Tensor) -> int:
        values_in_each = 8 if tensor.dtype == torch.int32 else 1
        return pages.token_width(self.keys_view(name, tensor)) // self.kv_heads * values_in_each

    def blank_results(self, call: Any) -> tuple[Tensor, Tensor]:
        """Results for queries that see nothing: zeros, and inf as the log-sum-exp."""
        query = call.query
        dtype = query.dtype
        if call.quant_scale2 is not None:
            dtype = torch.int8
        elif dtype == torch.int8:
            dtype = call.out_dtype or (call.query_rope.dtype if self.latent else torch.float16)
        sizes = self.batch, self.tokens, self.heads
        result = query.new_zeros(_shape(self.result_layout, *sizes, self.value_size), dtype=dtype)
        lse_shape = _shape(self.lse_layout, *sizes, 1) if call.softmax_lse_flag else [0]
        return result, query.new_full(lse_shape, torch.inf, dtype=torch.float32)

    @property
    def lse_layout(self) -> str:
        return "TND" if self.packed else "BNSD"
