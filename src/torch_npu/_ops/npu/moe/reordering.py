"""Routing for inference: moves rows that were copied for experts on to their next order."""

import torch
from torch import Tensor

from torch_npu._ops.define import A2_A3, checks, operator, wide
from torch_npu._ops.define.forms import Refuses
from torch_npu._ops.npu import row_groups


@operator(
    "npu_moe_finalize_routing(Tensor expanded_permuted_rows, Tensor? skip1, Tensor? skip2, "
    "Tensor? bias, Tensor? scales, Tensor expanded_src_to_dst_row, Tensor? export_for_source_row, "
    "int? drop_pad_mode=0, int? k=1) -> Tensor",
    A2_A3,
)
def finalize_routing(
    rows: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    slots: Tensor,
    experts: Tensor | None,
    drop_pad_mode: int | None,
    k: int | None,
) -> Tensor:
    """Sums each token's rows from its experts.

        y[t] = skip1[t] + skip2[t] + sum over j of scales[t, j] * (rows[slot[t, j]] + bias[e[t, j]])

    Args:
        expanded_permuted_rows: the rows, in float16, bfloat16 or float32. When padded, they are
            (experts, capacity, hidden).
        skip1, skip2: (tokens, hidden) in the rows' dtype. `skip2` needs `skip1`.
        bias: (experts, hidden) in the rows' dtype.
        scales: (tokens, k) weights. A row whose weight is 0 is not read, so it may hold NaN.
        expanded_src_to_dst_row: the flattened int32 slots. -1 stands for a dropped row.
        export_for_source_row: e, in int32. Only `bias` needs it.
        drop_pad_mode: the slots are flattened from (k, tokens) for 0 and 1, and from (tokens, k)
            for 2 and 3. 1 and 3 mean padded rows.
        k: the number of experts for each token, where `scales` is None.

    Returns:
        y, in the rows' dtype.

    Evidence: op-plugin's torch_npu-npu_moe_finalize_routing.md.
    """
    checks.require_choice("drop_pad_mode", drop_pad_mode or 0, range(4))
    by_token, padded = divmod(drop_pad_mode or 0, 2)
    checks.require_rank("expanded_permuted_rows", rows, 3 if padded else 2)
    checks.require_rank("expanded_src_to_dst_row", slots, 1)
    checks.require_rank("scales", scales, 2)
    top_k = (1 if k is None else k) if scales is None else scales.shape[1]
    checks.require(top_k > 0, f"k is {top_k}, but it must be positive.")
    tokens = slots.shape[0] // top_k if scales is None else scales.shape[0]
    rows, hidden = rows.flatten(0, -2), rows.shape[-1]
    checks.require_shape("expanded_src_to_dst_row", slots, (tokens * top_k,))
    checks.require_shapes((tokens, hidden), skip1=skip1, skip2=skip2)
    checks.require_shape("bias", bias, (None, hidden))
    checks.limit(skip1 is not None or skip2 is None, "skip2 needs skip1")
    checks.limit_same_dtype(
        checks.FLOATS, expanded_permuted_rows=rows, skip1=skip1, skip2=skip2, bias=bias
    )
    checks.limit_dtype(checks.FLOATS, scales=scales)
    checks.limit_dtype([torch.int32], expanded_src_to_dst_row=slots, export_for_source_row=experts)
    checks.require_indices("expanded_src_to_dst_row", slots, -1, rows.shape[0])

    index = slots.reshape(tokens, top_k) if by_token else slots.reshape(top_k, tokens).T
    total = row_groups.combine(rows, index, scales)
    if bias is not None:
        if experts is None:
            checks.refuse("bias needs export_for_source_row.")
        checks.require_shape("export_for_source_row", experts, (tokens, top_k))
        checks.require_indices("export_for_source_row", experts, 0, bias.shape[0])
        total += row_groups.combine(bias, experts, scales)
    for skip in (skip1, skip2):
        if skip is not None:
            total += wide(skip)
    return total.to(rows.dtype)


def _within(name: str, counts: Tensor, rows: int) -> Tensor:
    """The counts, cut off where the rows end."""
    if not checks.has_values(counts) or (covered := int(counts.sum())) <= rows:
        return counts
    checks.require(bool(counts.min() >= 0), f"{name} holds a negative size.")
    checks.relies_on(False, f"{name} covers {covered} rows, but there are only {rows}")
    ends = counts.flatten().cumsum(0).clamp(max=rows)
    return ends.diff(prepend=ends.new_zeros(1)).view(counts.shape)


@operator(
    "npu_moe_re_routing(Tensor tokens, Tensor expert_token_num_per_rank, *, "
    "Tensor? per_token_scales=None, int expert_token_num_type=1, int idx_type=0, "
    "int? tokens_dtype=None) -> (Tensor, Tensor, Tensor, Tensor)",
    A2_A3,
    form=Refuses(overrides="tokens_dtype"),
)
def re_routing(
    tokens: Tensor, counts: Tensor, scales: Tensor | None, expert_token_num_type: int, idx_type: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Reorders rows that arrived rank by rank, so that they lie expert by expert.

        order = stable_argsort(each row's expert)
        y = tokens[order]

    Args:
        tokens: (rows, hidden) in float16, bfloat16 or int8, with hidden below 16384.
        expert_token_num_per_rank: (ranks, experts) numbers of rows, in int32 or int64.
        per_token_scales: float32, one for each row.
        expert_token_num_type: return sizes (1), or running totals (0), which the chip refuses.
        idx_type: return `order` (0), or its inverse (1), which the chip refuses.

    Returns:
        y, the reordered scales, `order` in int32, and each expert's number of rows.

    Differences: without `per_token_scales` the scales are zeros. The chip leaves them unwritten.
        Where the counts exceed the rows, the rows that exist are reordered, with a warning. The
        chip does not check the counts, and would go past the end of its tensors.

    Evidence: op-plugin's torch_npu-npu_moe_re_routing.md and MoeReRoutingOpApi.cpp. Its
        test_npu_moe_re_routing.py passes such counts to a 910B, and looks only at the shapes.
    """
    name = "expert_token_num_per_rank"
    checks.require_rank("tokens", tokens, 2)
    checks.require(counts.dim() == 2 and counts.numel() > 0, f"{name} must be (ranks, experts).")
    checks.require_shape("per_token_scales", scales, tokens.shape[:1])
    checks.require_choice("expert_token_num_type", expert_token_num_type, (0, 1))
    checks.require_choice("idx_type", idx_type, (0, 1))
    checks.limit_choice("expert_token_num_type", expert_token_num_type, [row_groups.SIZES])
    checks.limit_choice("idx_type", idx_type, [0])
    checks.limit_dtype((*checks.HALVES, torch.int8), tokens=tokens)
    checks.limit_dtype(checks.INDICES, expert_token_num_per_rank=counts)
    checks.limit_dtype([torch.float32], per_token_scales=scales)
    checks.limit_range("the last size of tokens", tokens.shape[1], 1, 16383)
    order = row_groups.by_expert(name, _within(name, counts, tokens.shape[0]), tokens.shape[0])
    totals = counts.sum(0) if expert_token_num_type else counts.sum(0).cumsum(0)
    return (
        tokens.index_select(0, order),
        order.new_zeros(order.shape, dtype=torch.float32) if scales is None else scales[order],
        row_groups.inverse(order) if idx_type else order.int(),
        totals.to(counts.dtype),
    )
