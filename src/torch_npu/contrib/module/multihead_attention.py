"""Fairseq's attention layer, on `npu_multi_head_attention`."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from torch_npu.contrib.function import matmul_transpose as Matmul_transpose

__all__ = ["Matmul_transpose", "MultiheadAttention"]


class _MHAConfig:
    use_fussion_mha = False

    @classmethod
    def set_fussion(cls) -> None:
        cls.use_fussion_mha = True


class MultiheadAttention(nn.Module):
    """Takes (batch * length, embed_dim) rows. Call `_MHAConfig.set_fussion()` before using it."""

    batch_size: int

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        kdim: int | None = None,
        vdim: int | None = None,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        self_attention: bool = False,
        encoder_decoder_attention: bool = False,
        q_noise: float = 0.0,
        qn_block_size: int = 8,
    ) -> None:
        super().__init__()
        _refuse(add_bias_kv=add_bias_kv, add_zero_attn=add_zero_attn, q_noise=q_noise)
        if embed_dim % num_heads:
            raise ValueError(f"num_heads is {num_heads}, but it must divide {embed_dim}.")
        if {kdim, vdim} - {None, embed_dim}:
            raise ValueError(f"The fused operator needs kdim and vdim to be {embed_dim} too.")
        self.embed_dim, self.num_heads, self.dropout_prob = embed_dim, num_heads, dropout
        self.head_dim = embed_dim // num_heads
        self.k_proj, self.v_proj, self.q_proj, self.out_proj = (
            nn.Linear(embed_dim, embed_dim, bias) for _ in range(4)
        )
        self.onnx_trace = self.tpu = False
        self.reset_parameters()

    def prepare_for_onnx_export_(self) -> None:
        """Fairseq calls this and the next. The fused operator reads neither flag."""
        self.onnx_trace = True

    def prepare_for_tpu_(self, **kwargs: Any) -> None:
        self.tpu = True

    def reset_parameters(self) -> None:
        for layer in self.k_proj, self.v_proj, self.q_proj, self.out_proj:
            nn.init.xavier_uniform_(layer.weight, 1 if layer is self.out_proj else math.sqrt(0.5))
        if self.out_proj.bias is not None:
            nn.init.zeros_(self.out_proj.bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bsz: int,
        tgt_len: int,
        s_len: int,
        key_padding_mask: Tensor | None = None,
        incremental_state: Any = None,
        need_weights: bool = True,
        static_kv: bool = False,
        attn_mask: Tensor | None = None,
        before_softmax: bool = False,
        need_head_weights: bool = False,
    ) -> tuple[Tensor, None]:
        """`key_padding_mask` is added to the scores. No attention weights are returned."""
        if not _MHAConfig.use_fussion_mha:
            raise RuntimeError(
                "MultiheadAttention computes nothing before _MHAConfig.set_fussion()."
            )
        _refuse(
            incremental_state=incremental_state is not None,
            attn_mask=attn_mask is not None,
            static_kv=static_kv,
            before_softmax=before_softmax,
            need_head_weights=need_head_weights,
        )
        return self.multi_attn(query, key, value, key_padding_mask, bsz, tgt_len), None

    def multi_attn(
        self, query: Tensor, key: Tensor, value: Tensor, key_padding_mask: Tensor | None,
        bsz: int, tgt_len: int,
    ) -> Tensor:  # fmt: skip
        """The fused operator's result."""
        layers = self.q_proj, self.k_proj, self.v_proj, self.out_proj
        *weights, out_weight = (layer.weight.to(query.dtype) for layer in layers)
        biases = (
            layer.bias if layer.bias is None else layer.bias.to(query.dtype) for layer in layers
        )
        sizes = self.num_heads, self.head_dim, len(key) // bsz, tgt_len
        results = torch.ops.npu.npu_multi_head_attention(
            query, key, value, *weights, key_padding_mask, out_weight, *biases, None, *sizes,
            self.dropout_prob if self.training else 0.0, True,
        )  # fmt: skip
        return results[0]

    def transpose_for_scores(self, x: Tensor) -> Tensor:
        """Rows as (batch, heads, length, head size).

        Rows do not tell their batch, so the caller sets `batch_size` first, or gives three
        dimensions.
        """
        batch = len(x) if x.dim() == 3 else self.batch_size
        return x.reshape(batch, -1, self.num_heads, self.head_dim).transpose(1, 2).contiguous()

    def apply_sparse_mask(
        self, attn_weights: Tensor, tgt_len: int, src_len: int, bsz: int
    ) -> Tensor:
        """Fairseq's hook for sparse subclasses. This layer is dense."""
        return attn_weights

    def upgrade_state_dict_named(self, state_dict: dict[str, Tensor], name: str) -> None:
        """Split, in place, the joint projection of an older checkpoint into the three of today."""
        prefix = name and f"{name}."
        for kind in "weight", "bias":
            if (joint := state_dict.pop(f"{prefix}in_proj_{kind}", None)) is not None:
                for role, part in zip("qkv", joint.chunk(3), strict=True):
                    state_dict[f"{prefix}{role}_proj.{kind}"] = part


def _refuse(**options: object) -> None:
    for name in filter(options.get, options):
        raise NotImplementedError(f"MultiheadAttention: the fused operator cannot apply {name}.")
