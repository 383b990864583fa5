"""The functions of `sgl_kernel_npu` that are no operator of `torch_npu` under another name."""

import torch
from torch import Tensor

from torch_npu._ops.define import Record, checks, wide
from torch_npu._stand_ins.extensions import operator


class _Extension(Record):
    prefix_lens: Tensor
    seq_lens: Tensor
    last_loc: Tensor
    free_pages: Tensor
    page_size: int
    out_indices: Tensor
    max_tokens: int


class _Projection(Record):
    qkv: Tensor
    sin: Tensor
    cos: Tensor
    q_size: int
    kv_size: int
    head_dim: int
    eps: float | None
    q_weight: Tensor | None
    k_weight: Tensor | None
    q_bias: Tensor | None
    k_bias: Tensor | None
    is_neox_style: bool


@operator(
    "sgl_kernel_npu::alloc_extend_indices(Tensor prefix_lens, Tensor seq_lens, Tensor last_loc, "
    "Tensor free_pages, int page_size, Tensor(a!) out_indices, int max_tokens) -> ()",
    fake=lambda *arguments: None,
)
def alloc_extend_indices(call: _Extension) -> None:
    """The slots of each sequence's new tokens: the rest of its last page, and then free pages."""
    size, taken, slots = call.page_size, 0, []
    columns = (tensor.tolist() for tensor in (call.prefix_lens, call.seq_lens, call.last_loc))
    for start, stop, slot in zip(*columns, strict=True):
        for position in range(start, stop):
            if position % size:
                slot += 1
            else:
                checks.require(taken < len(call.free_pages), "There are too few free pages.")
                slot, taken = int(call.free_pages[taken]) * size, taken + 1
            slots.append(slot)
    room = min(call.max_tokens, len(call.out_indices))
    checks.require(len(slots) <= room, f"There are {len(slots)} new tokens, and room for {room}.")
    call.out_indices[: len(slots)] = call.out_indices.new_tensor(slots)


@operator(
    "sgl_kernel_npu::split_qkv_rmsnorm_rope(Tensor qkv, Tensor sin, Tensor cos, int q_size, "
    "int kv_size, int head_dim, *, float? eps=None, Tensor? q_weight=None, Tensor? k_weight=None, "
    "Tensor? q_bias=None, Tensor? k_bias=None, bool is_neox_style=True) -> (Tensor, Tensor, Tensor)"
)
def split_qkv_rmsnorm_rope(call: _Projection) -> tuple[Tensor, Tensor, Tensor]:
    """Each head of q and k is normalised, if there are weights, and then turned."""
    if not call.is_neox_style or call.q_bias is not None or call.k_bias is not None:
        checks.absent("split_qkv_rmsnorm_rope with a bias, or with interleaved pairs")
    checks.require_together(eps=call.eps, q_weight=call.q_weight, k_weight=call.k_weight)
    checks.require_shape("qkv", call.qkv, (None, call.q_size + 2 * call.kv_size))
    checks.require_shapes((call.qkv.shape[0], 1, 1, call.head_dim), sin=call.sin, cos=call.cos)

    def turned(x: Tensor, weight: Tensor | None) -> Tensor:
        heads = wide(x).unflatten(1, (-1, call.head_dim))
        if weight is not None:
            heads = torch.rms_norm(heads, [call.head_dim], wide(weight), call.eps)
        first, second = heads.chunk(2, 2)
        heads = heads * call.cos[:, 0] + torch.cat([-second, first], 2) * call.sin[:, 0]
        return heads.flatten(1).to(x.dtype)

    q, k, v = call.qkv.split([call.q_size, call.kv_size, call.kv_size], 1)
    return turned(q, call.q_weight), turned(k, call.k_weight), v


@operator("sgl_kernel_npu::row_argmax(Tensor logits) -> Tensor")
def row_argmax(logits: Tensor) -> Tensor:
    checks.require_rank("logits", logits, 2)
    return logits.argmax(1)
