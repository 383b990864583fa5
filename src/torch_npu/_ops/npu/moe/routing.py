"""Routing for inference: copies each token to its experts, and combines what they return."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu._ops.define import checks, dtype_codes
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu import row_groups
from torch_npu._ops.npu.quant import integers

_UNQUANTISED, _STATIC, _DYNAMIC = -1, 0, 1
_ASCEND_950_MODES = (*range(2, 10), *range(11, 18))


class _Routes(NamedTuple):
    """A choice is a position in the flattened `expert_idx`. A slot is a row of the expanded x."""

    choices: Tensor  # all of them, sorted by expert, with those of inactive experts last
    slots: Tensor  # for each choice, its slot or -1
    tokens: Tensor  # for each slot, its token or -1
    experts: Tensor  # for each slot, its expert, counted from the first active one
    counts: Tensor  # for each active expert, its choices, dropped ones included
    shape: tuple[int, ...]  # of the expanded x, without the last dimension


def _check_tokens(x: Tensor, expert_idx: Tensor) -> None:
    checks.require_rank("x", x, 2)
    checks.require_shape("expert_idx", expert_idx, (x.shape[0], None))
    checks.limit_dtype([torch.int32], expert_idx=expert_idx)


def _route(
    expert_idx: Tensor, first: int, end: int, active_num: int, capacity: int | None
) -> _Routes:
    tokens, top_k = expert_idx.shape
    flat = expert_idx.flatten().long()
    experts, choices = flat.masked_fill(flat < first, 1 << 62).sort(stable=True)
    edges = torch.searchsorted(experts, torch.arange(first, end + 1, device=flat.device))
    counts, ranks = edges.diff(), row_groups.inverse(choices)
    inactive = (flat < first) | (flat >= end)
    if capacity is None:
        checks.require(active_num >= -1, f"active_num is {active_num}, but it must be -1 or more.")
        kept = slice(active_num if active_num > 0 else None)
        sources = (choices // top_k).masked_fill(experts >= end, -1)[kept]
        slots = ranks.masked_fill(inactive, -1)
        return _Routes(choices, slots, sources, experts[kept] - first, counts, sources.shape)

    checks.require(capacity > 0, f"expert_capacity is {capacity}, but it must be positive.")
    checks.limit(
        capacity <= tokens, f"expert_capacity is {capacity}, but it must be at most {tokens}"
    )
    places = torch.arange(capacity, device=flat.device)
    sources = row_groups.take(choices // top_k, (edges[:-1, None] + places).flatten())
    sources = sources.masked_fill((places >= counts[:, None]).flatten(), -1)
    place = ranks - row_groups.take(edges, flat)
    slots = (flat * capacity + place).masked_fill(inactive | (place >= capacity), -1)
    owners = torch.arange(end, device=flat.device).repeat_interleave(capacity)
    return _Routes(choices, slots.int(), sources, owners, counts, (end, capacity))


def _expand(
    x: Tensor, routes: _Routes, scale: Tensor | None, offset: Tensor | None, mode: int
) -> tuple[Tensor, Tensor]:
    """The expanded x and the scale of each of its rows."""
    hidden = x.shape[1]
    checks.limit_dtype((*checks.FLOATS, torch.int8) if mode == _UNQUANTISED else checks.FLOATS, x=x)
    checks.limit_dtype([torch.float32], scale=scale, offset=offset)
    checks.require(offset is None or mode == _STATIC, "offset is only for quant_mode 0.")
    if x.shape[0] == 0 and mode != _STATIC:
        scale = None  # the vendor returns before it looks at the scale
    rows = row_groups.take(x, routes.tokens)
    row_scales = x.new_zeros(rows.shape[0], dtype=torch.float32)
    if mode == _STATIC:
        checks.require(
            scale is not None and offset is not None, "quant_mode 0 needs scale and offset."
        )
        checks.require_shape("scale", scale, (1,))
        checks.require_shape("offset", offset, (1,))
        rows = integers.quantise(integers.affine(rows, scale, offset, divide=False))
        rows = row_groups.blank(rows, routes.tokens < 0)
    elif mode == _DYNAMIC:
        checks.require_shape("scale", scale, (1, hidden), (routes.counts.shape[0], hidden))
        if scale is not None and scale.shape[0] > 1:
            scale = row_groups.take(scale, routes.experts)
        rows, row_scales = integers.quantise_rows(integers.affine(rows, scale, None, divide=False))
    elif scale is not None:
        checks.require_shape("scale", scale, x.shape[:1])
        row_scales = row_groups.take(scale, routes.tokens).float()
    return rows.view(*routes.shape, hidden), row_scales


def _capacity(drop_pad_mode: int, expert_capacity: int) -> int | None:
    checks.require_choice("drop_pad_mode", drop_pad_mode, (0, 1))
    return expert_capacity if drop_pad_mode else None


def _busy_experts(counts: Tensor, first: int, expert_num: int) -> Tensor:
    """(expert, count) for each expert that has tokens, and then zeros."""
    order = (counts == 0).to(torch.int8).argsort(stable=True)
    pairs = row_groups.blank(torch.stack([order + first, counts[order]], 1), counts[order] == 0)
    return torch.nn.functional.pad(pairs, (0, 0, 0, expert_num - counts.shape[0]))


@operator(
    "npu_moe_init_routing_v2(Tensor x, Tensor expert_idx, *, Tensor? scale=None, "
    "Tensor? offset=None, int active_num=-1, int expert_capacity=-1, int expert_num=-1, "
    "int drop_pad_mode=0, int expert_tokens_num_type=0, bool expert_tokens_num_flag=False, "
    "int quant_mode=-1, int[2] active_expert_range=[], int row_idx_type=0, int? x_dtype=None) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    missing="the 310P's different outputs",
)
def init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    active_num: int,
    expert_capacity: int,
    expert_num: int,
    drop_pad_mode: int,
    expert_tokens_num_type: int,
    expert_tokens_num_flag: bool,
    quant_mode: int,
    active_expert_range: list[int],
    row_idx_type: int,
    x_dtype: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _check_tokens(x, expert_idx)
    dtype_codes.decode("x_dtype", x_dtype, [x.dtype])
    if quant_mode in _ASCEND_950_MODES:
        checks.absent(f"quant_mode={quant_mode}, which needs an Ascend 950,")
    checks.require_choice("quant_mode", quant_mode, (_UNQUANTISED, _STATIC, _DYNAMIC))
    checks.require_choice("expert_tokens_num_type", expert_tokens_num_type, (0, 1, 2))
    checks.require_choice("row_idx_type", row_idx_type, (0,) if drop_pad_mode else (0, 1))
    checks.require(expert_num > 0, f"expert_num is {expert_num}, but it must be positive.")
    checks.limit_range("expert_num", expert_num, 1, 5120 if expert_tokens_num_type == 2 else 10240)
    active = list(active_expert_range) or [0, expert_num]
    checks.require(
        len(active) == 2 and 0 <= active[0] < active[1] <= expert_num,
        f"active_expert_range is {active}, but it must be [start, end] within 0 to {expert_num}.",
    )
    checks.require(
        not drop_pad_mode or active == [0, expert_num],
        "active_expert_range must cover all experts when drop_pad_mode is 1.",
    )
    capacity = _capacity(drop_pad_mode, expert_capacity)
    routes = _route(expert_idx, active[0], active[1], active_num, capacity)
    expanded, scales = _expand(x, routes, scale, offset, quant_mode)
    counts = routes.counts if expert_tokens_num_flag else torch.zeros_like(routes.counts)
    if expert_tokens_num_type == row_groups.TOTALS:
        counts = counts.cumsum(0)
    elif expert_tokens_num_type == row_groups.PAIRS:
        counts = _busy_experts(counts, active[0], expert_num)
    return expanded, routes.choices.int() if row_idx_type else routes.slots, counts, scales


@operator(
    "npu_moe_init_routing_quant(Tensor x, Tensor expert_idx, *, Tensor? scale=None, "
    "Tensor? offset=None, int active_num=1024, int expert_capacity=0, int expert_num=256, "
    "int drop_pad_mode=0, int expert_tokens_num_mode=0, "
    "bool expert_tokens_before_capacity_flag=False, int quant_mode=1) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def init_routing_quant(
    x: Tensor,
    expert_idx: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    active_num: int,
    expert_capacity: int,
    expert_num: int,
    drop_pad_mode: int,
    count_mode: int,
    counts_before_capacity: bool,
    quant_mode: int,
) -> tuple[Tensor | None, ...]:
    _check_tokens(x, expert_idx)
    checks.require_choice("quant_mode", quant_mode, (_STATIC, _DYNAMIC))
    checks.require_choice("expert_tokens_num_mode", count_mode, (0, 1, 2))
    checks.require(expert_num > 0, f"expert_num is {expert_num}, but it must be positive.")
    checks.require_indices("expert_idx", expert_idx, 0, expert_num + 1)
    routes = _route(
        expert_idx, 0, expert_num, active_num, _capacity(drop_pad_mode, expert_capacity)
    )
    expanded, scales = _expand(x, routes, scale, offset, quant_mode)
    counts = routes.counts.cumsum(0) if count_mode == 1 else routes.counts
    return (
        expanded,
        routes.slots,
        counts.int() if count_mode and not drop_pad_mode else None,
        routes.counts.int() if counts_before_capacity and drop_pad_mode else None,
        scales if quant_mode == _DYNAMIC else None,
    )


@operator(
    "npu_moe_init_routing(Tensor x, Tensor row_idx, Tensor expert_idx, int active_num) "
    "-> (Tensor, Tensor, Tensor)"
)
def init_routing(
    x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int
) -> tuple[Tensor, Tensor, Tensor]:
    _check_tokens(x, expert_idx)
    checks.require_shape("row_idx", row_idx, expert_idx.shape)
    checks.require(active_num >= 0, f"active_num is {active_num}, but it must be 0 or more.")
    checks.limit_dtype(checks.FLOATS, x=x)
    checks.limit_dtype([torch.int32], row_idx=row_idx)
    checks.require_indices("row_idx", row_idx, 0, row_idx.numel())
    experts, order = expert_idx.flatten().sort(stable=True)
    rows = row_idx.flatten()[order]
    kept = rows[: active_num * expert_idx.shape[1]]
    return x.index_select(0, kept % x.shape[0]), row_groups.inverse(rows), experts


@operator(
    "npu_moe_compute_expert_tokens(Tensor sorted_expert_for_source_row, int num_expert) -> Tensor"
)
def compute_expert_tokens(experts: Tensor, num_expert: int) -> Tensor:
    checks.require_rank("sorted_expert_for_source_row", experts, 1)
    checks.require(num_expert > 0, f"num_expert is {num_expert}, but it must be positive.")
    checks.limit_dtype([torch.int32], sorted_expert_for_source_row=experts)
    checks.limit_range("num_expert", num_expert, 1, 2048)
    checks.require(
        not checks.has_values(experts) or (experts.diff() >= 0).all(),
        "sorted_expert_for_source_row is not sorted.",
    )
    ids = torch.arange(num_expert, dtype=experts.dtype, device=experts.device)
    return torch.searchsorted(experts.contiguous(), ids, right=True).to(experts.dtype)


@operator(
    "npu_moe_finalize_routing(Tensor expanded_permuted_rows, Tensor? skip1, Tensor? skip2, "
    "Tensor? bias, Tensor? scales, Tensor expanded_src_to_dst_row, Tensor? export_for_source_row, "
    "int? drop_pad_mode=0, int? k=1) -> Tensor"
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
    checks.require_shape("skip1", skip1, (tokens, hidden))
    checks.require_shape("skip2", skip2, (tokens, hidden))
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
        checks.require(experts is not None, "bias needs export_for_source_row.")
        assert experts is not None
        checks.require_shape("export_for_source_row", experts, (tokens, top_k))
        checks.require_indices("export_for_source_row", experts, 0, bias.shape[0])
        total += row_groups.combine(bias, experts, scales)
    for skip in (skip1, skip2):
        if skip is not None:
            total += wide(skip)
    return total.to(rows.dtype)


@operator(
    "npu_moe_re_routing(Tensor tokens, Tensor expert_token_num_per_rank, *, "
    "Tensor? per_token_scales=None, int expert_token_num_type=1, int idx_type=0, "
    "int? tokens_dtype=None) -> (Tensor, Tensor, Tensor, Tensor)"
)
def re_routing(
    tokens: Tensor,
    counts: Tensor,
    scales: Tensor | None,
    expert_token_num_type: int,
    idx_type: int,
    tokens_dtype: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Reorder tokens from rank by rank to expert by expert."""
    name = "expert_token_num_per_rank"
    dtype_codes.refuse_overrides(tokens_dtype=tokens_dtype)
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
    blocks = row_groups.owners(name, counts.flatten(), row_groups.SIZES, tokens.shape[0])
    experts = torch.where(blocks < counts.numel(), blocks % counts.shape[1], counts.shape[1])
    order = experts.argsort(stable=True)
    totals = counts.sum(0) if expert_token_num_type else counts.sum(0).cumsum(0)
    return (
        tokens.index_select(0, order),
        order.new_zeros(order.shape, dtype=torch.float32) if scales is None else scales[order],
        row_groups.inverse(order) if idx_type else order.int(),
        totals.to(counts.dtype),
    )
