"""Operators that combine the attention of the same queries to separate sets of keys."""

import math

import torch
from torch import Tensor

from torch_npu._ops.define import A2_A3, checks, operator
from torch_npu._ops.npu.attention import core, layouts


@operator(
    "npu_attention_update(Tensor[] lse, Tensor[] local_out, int update_type) -> (Tensor, Tensor)",
    A2_A3,
)
def attention_update(
    lse: list[Tensor], local_out: list[Tensor], update_type: int
) -> tuple[Tensor, Tensor | None]:
    """Merges partial results of attention, weighted by their log-sum-exps.

        total = log(sum over i of exp(lse[i]))
        out = sum over i of exp(lse[i] - total) * local_out[i]

    Args:
        lse: up to 16 float32 vectors. An infinity marks a row that saw no key, and is left out.
        local_out: a (rows, width) matrix for each. The width is a multiple of 8, up to 512.
        update_type: 1 to get `total` too, or 0.

    Returns:
        out, and total or None.

    Evidence: op-plugin's torch_npu-npu_attention_update.md.
    """
    checks.require_choice("update_type", update_type, (0, 1))
    checks.require(
        len(lse) == len(local_out) > 0,
        f"lse has {len(lse)} tensors and local_out {len(local_out)}, but they must pair up.",
    )
    first, parts = local_out[0], []
    checks.require_rank("local_out[0]", first, 2)
    for i, (logs, part) in enumerate(zip(lse, local_out, strict=True)):
        checks.require_shape(f"local_out[{i}]", part, first.shape)
        checks.require_shape(f"lse[{i}]", logs, first.shape[:1])
        checks.limit_same_dtype(checks.FLOATS, **{"local_out[0]": first, f"local_out[{i}]": part})
        checks.limit_dtype([torch.float32], **{f"lse[{i}]": logs})
        logs = logs.masked_fill(logs == math.inf, -math.inf)
        parts.append(core.Result.from_log_total(part, logs[:, None]))
    checks.limit_range("the length of lse", len(lse), 1, 16)
    checks.limit_range("the last size of local_out", first.shape[1], 8, 512)
    checks.limit_multiple("the last size of local_out", first.shape[1], 8)
    merged = core.merge(parts)
    return merged.out.to(first.dtype), merged.log_total()[:, 0] if update_type == 1 else None


@operator(
    "npu_ring_attention_update(Tensor prev_attn_out, Tensor prev_softmax_max, "
    "Tensor prev_softmax_sum, Tensor cur_attn_out, Tensor cur_softmax_max, Tensor cur_softmax_sum, "
    '*, Tensor? actual_seq_qlen=None, str input_layout="SBH", str input_softmax_layout="")'
    " -> (Tensor, Tensor, Tensor)",
    A2_A3,
)
def ring_attention_update(
    old: Tensor, old_max: Tensor, old_sum: Tensor, new: Tensor, new_max: Tensor, new_sum: Tensor,
    ends: Tensor | None, layout: str, softmax_layout: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Merges two results of `npu_fusion_attention` for the same queries and different keys.

        max = maximum(prev_max, cur_max)
        a, b = prev_sum * exp(prev_max - max), cur_sum * exp(cur_max - max)
        out = (a * prev_out + b * cur_out) / (a + b)

    Args:
        prev_attn_out, cur_attn_out: float16, bfloat16 or float32, in `input_layout`.
        prev_softmax_max, prev_softmax_sum, cur_softmax_max, cur_softmax_sum: float32,
            (B, N, S, 8) or (T, N, 8).
        actual_seq_qlen: int64 running totals of the lengths, from 0. Layout TND needs them.
        input_layout: "SBH" or "TND".
        input_softmax_layout: "TND" if the statistics are ordered by token, and not by head
            within each sequence.

    Returns:
        out, max and a + b.

    Differences: a row whose two sums are zero, as for padding, gives zeros.

    Evidence: op-plugin's _op_plugin_docs.py.
    """
    checks.require_choice("input_layout", layout, ("SBH", "TND"))
    checks.require_choice("input_softmax_layout", softmax_layout, ("", "SBH", "TND"))
    checks.require(layout == "SBH" or ends is not None, "layout TND needs actual_seq_qlen.")
    checks.require_rank("prev_softmax_max", old_max, 4 if layout == "SBH" else 3)
    checks.require_shape("cur_attn_out", new, old.shape)
    outs = [layouts.by_head("prev_attn_out", x, layout, old_max.shape[1]) for x in (old, new)]
    shape = layouts.shape_in(layout.replace("SBH", "BNSD"), (*outs[0].shape[:3], layouts.COPIES))
    statistics = {"prev_softmax_max": old_max, "prev_softmax_sum": old_sum}
    statistics |= {"cur_softmax_max": new_max, "cur_softmax_sum": new_sum}
    checks.require_shapes(shape, **statistics)
    checks.limit_same_dtype(checks.FLOATS, prev_attn_out=old, cur_attn_out=new)
    checks.limit_dtype([torch.float32], **statistics)
    checks.limit_dtype([torch.int64], actual_seq_qlen=ends)

    runs = []
    if layout == "TND":
        if softmax_layout != "TND" and ends is not None and checks.has_values(ends):
            runs = layouts.sequences("actual_seq_qlen", ends.flatten().tolist(), len(old))
        outs = [layouts.reorder(x, runs) for x in (old, new)]
    parts = core.Result(outs[0], old_max, old_sum), core.Result(outs[1], new_max, new_sum)
    out, maximum, total = core.merge(parts)
    out = layouts.from_heads(out, "SBH") if layout == "SBH" else layouts.reorder(out, runs, True)
    return out.to(old.dtype), maximum, total
