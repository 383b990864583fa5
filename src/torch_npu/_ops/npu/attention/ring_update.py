"""Merges the results of attention over two sets of keys."""

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.attention import layouts


@operator(
    "npu_ring_attention_update(Tensor prev_attn_out, Tensor prev_softmax_max, "
    "Tensor prev_softmax_sum, Tensor cur_attn_out, Tensor cur_softmax_max, Tensor cur_softmax_sum, "
    '*, Tensor? actual_seq_qlen=None, str input_layout="SBH", str input_softmax_layout="")'
    " -> (Tensor, Tensor, Tensor)"
)
def ring_attention_update(
    old: Tensor, old_max: Tensor, old_sum: Tensor, new: Tensor, new_max: Tensor, new_sum: Tensor,
    ends: Tensor | None, layout: str, softmax_layout: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    checks.require_choice("input_layout", layout, ("SBH", "TND"))
    checks.require_choice("input_softmax_layout", softmax_layout, ("", "SBH", "TND"))
    checks.require(layout == "SBH" or ends is not None, "layout TND needs actual_seq_qlen.")
    checks.require_rank("prev_softmax_max", old_max, 4 if layout == "SBH" else 3)
    checks.require_shape("cur_attn_out", new, old.shape)
    heads = old_max.shape[1]
    by_head = layouts.by_head("prev_attn_out", old, layout, heads)
    shape = layouts.shape_in(layout.replace("SBH", "BNSD"), (*by_head.shape[:3], layouts.COPIES))
    statistics = {"prev_softmax_max": old_max, "prev_softmax_sum": old_sum}
    statistics |= {"cur_softmax_max": new_max, "cur_softmax_sum": new_sum}
    for name, tensor in statistics.items():
        checks.require_shape(name, tensor, shape)
    checks.limit_same_dtype(checks.FLOATS, prev_attn_out=old, cur_attn_out=new)
    checks.limit_dtype([torch.float32], **statistics)
    checks.limit_dtype([torch.int64], actual_seq_qlen=ends)

    maximum = old_max.maximum(new_max)
    parts = old_sum * (old_max - maximum).exp(), new_sum * (new_max - maximum).exp()
    total = parts[0] + parts[1]
    out = torch.zeros_like(wide(old), memory_format=torch.contiguous_format)
    for part, result in zip(parts, (old, new), strict=True):
        share = (part / total)[..., :1].contiguous()
        if layout == "TND":
            share = _by_token(share, ends if softmax_layout != "TND" else None)
        layouts.by_head("out", out, layout, heads).addcmul_(
            share, layouts.by_head("out", result, layout, heads)
        )
    return out.to(old.dtype), maximum, total


def _by_token(share: Tensor, ends: Tensor | None) -> Tensor:
    """As (1, N, T, 1). With `ends`, each sequence's part is stored head by head."""
    ordered = share.transpose(0, 1)[None].clone()
    if ends is not None and checks.has_values(ends):
        for rows in layouts.sequences("actual_seq_qlen", ends.flatten().tolist(), len(share)):
            span = layouts.Span(slice(0, 1), rows, rows)
            span.queries(ordered).copy_(layouts.statistics_of(span, share))
    return ordered
