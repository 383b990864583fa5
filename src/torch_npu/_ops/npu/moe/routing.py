"""Routing for inference: copies each token to its experts."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu._ops.define import A2_A3, ALL_CHIPS, Record, checks, dtype_codes, operator
from torch_npu._ops.npu import row_groups
from torch_npu._ops.npu.quant import integers

_UNQUANTISED, _STATIC, _DYNAMIC = -1, 0, 1
_ASCEND_950_MODES = (*range(2, 10), *range(11, 18))


class _Call(Record):
    x: Tensor
    expert_idx: Tensor
    scale: Tensor | None
    offset: Tensor | None
    active_num: int
    expert_capacity: int
    expert_num: int
    drop_pad_mode: int
    quant_mode: int
    count_kind: int
    wants_counts: bool
    active_expert_range: Sequence[int] = ()
    row_idx_type: int = 0
    x_dtype: int | None = None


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


def _route(call: _Call, first: int, end: int) -> _Routes:
    checks.require_choice("drop_pad_mode", call.drop_pad_mode, (0, 1))
    active_num, capacity = call.active_num, call.expert_capacity
    (tokens, top_k), flat = call.expert_idx.shape, call.expert_idx.flatten().long()
    experts, choices = flat.masked_fill(flat < first, 1 << 62).sort(stable=True)
    edges = torch.searchsorted(experts, torch.arange(first, end + 1, device=flat.device))
    counts, ranks = edges.diff(), row_groups.inverse(choices)
    inactive = (flat < first) | (flat >= end)
    if not call.drop_pad_mode:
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


def _expand(call: _Call, routes: _Routes) -> tuple[Tensor, Tensor]:
    """The expanded x and the scale of each of its rows."""
    x, scale, offset, mode = call.x, call.scale, call.offset, call.quant_mode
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
        checks.require_shapes((1,), scale=scale, offset=offset)
        rows = integers.quantise(integers.affine(rows, scale, offset))
        rows = row_groups.blank(rows, routes.tokens < 0)
    elif mode == _DYNAMIC:
        checks.require_shape("scale", scale, (1, hidden), (routes.counts.shape[0], hidden))
        if scale is not None and scale.shape[0] > 1:
            scale = row_groups.take(scale, routes.experts)
        rows, row_scales = integers.quantise_rows(integers.affine(rows, scale))
    elif scale is not None:
        checks.require_shape("scale", scale, x.shape[:1])
        row_scales = row_groups.take(scale, routes.tokens).float()
    return rows.view(*routes.shape, hidden), row_scales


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
    ALL_CHIPS,
    aliases={"expert_tokens_num_type": "count_kind", "expert_tokens_num_flag": "wants_counts"},
    missing="the 310P's different outputs, and the Ascend 950's modes of quantisation",
)
def init_routing_v2(call: _Call) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Copies each token once for each of its experts, sorted by expert, and may quantise the rows.

        order = stable_argsort(expert_idx.flatten()), with inactive experts last
        expanded_x[i] = x[order[i] // k]
        expanded_row_idx[order[i]] = i, or -1 for an inactive expert or a dropped row

    Args:
        x: (tokens, hidden) in float16, bfloat16 or float32, or int8 if it is not to be quantised.
        expert_idx: (tokens, k) in int32.
        scale, offset: float32. See `quant_mode`.
        active_num: if positive, the most rows to keep, when `drop_pad_mode` is 0.
        expert_capacity: from 1 to the number of tokens, when `drop_pad_mode` is 1.
        expert_num: from 1 to 10240, or to 5120 when the counts are pairs.
        drop_pad_mode: 1 drops or pads each expert's rows to `expert_capacity`.
        expert_tokens_num_type: the counts are running totals (0), sizes (1), or (expert, size)
            pairs for the experts that have tokens (2).
        expert_tokens_num_flag: whether to count.
        quant_mode: -1 copies the rows, and each token's `scale` with them. 0 gives int8 of
            `x * scale + offset`, with one value of each. 1 scales each row to int8's range, after
            multiplying by `scale`, which has one row, or one for each active expert.
        active_expert_range: [start, end) of the experts that get rows. By default all, as
            `drop_pad_mode` 1 requires.
        row_idx_type: 1 returns `order` in place of expanded_row_idx. It needs `drop_pad_mode` 0.
        x_dtype: None, or the dtype of `x`.

    Returns:
        expanded_x, which is (expert_num, expert_capacity, hidden) when padded; expanded_row_idx in
        int32; the counts in int64, dropped rows included; and a float32 scale for each row.

    Differences: rows of no expert, and outputs that are turned off, are zeros. The chip leaves
    them unwritten.

    Evidence: op-plugin's torch_npu-npu_moe_init_routing_v2.md and
    MoeInitRoutingV2KernelNpuOpApi.cpp.
    """
    _check_tokens(call.x, call.expert_idx)
    experts, kind = call.expert_num, call.count_kind
    dtype_codes.decode("x_dtype", call.x_dtype, [call.x.dtype])
    if call.quant_mode in _ASCEND_950_MODES:
        checks.absent(f"quant_mode={call.quant_mode}, which needs an Ascend 950,")
    checks.require_choice("quant_mode", call.quant_mode, (_UNQUANTISED, _STATIC, _DYNAMIC))
    checks.require_choice("expert_tokens_num_type", kind, (0, 1, 2))
    checks.require_choice("row_idx_type", call.row_idx_type, (0,) if call.drop_pad_mode else (0, 1))
    checks.require(experts > 0, f"expert_num is {experts}, but it must be positive.")
    checks.limit_range("expert_num", experts, 1, 5120 if kind == row_groups.PAIRS else 10240)
    active = list(call.active_expert_range) or [0, experts]
    checks.require(
        len(active) == 2 and 0 <= active[0] < active[1] <= experts,
        f"active_expert_range is {active}, but it must be [start, end] within 0 to {experts}.",
    )
    checks.require(
        not call.drop_pad_mode or active == [0, experts],
        "active_expert_range must cover all experts when drop_pad_mode is 1.",
    )
    routes = _route(call, *active)
    expanded, scales = _expand(call, routes)
    counts = routes.counts if call.wants_counts else torch.zeros_like(routes.counts)
    if kind == row_groups.TOTALS:
        counts = counts.cumsum(0)
    elif kind == row_groups.PAIRS:
        counts = _busy_experts(counts, active[0], experts)
    return expanded, routes.choices.int() if call.row_idx_type else routes.slots, counts, scales


@operator(
    "npu_moe_init_routing_quant(Tensor x, Tensor expert_idx, *, Tensor? scale=None, "
    "Tensor? offset=None, int active_num=1024, int expert_capacity=0, int expert_num=256, "
    "int drop_pad_mode=0, int expert_tokens_num_mode=0, "
    "bool expert_tokens_before_capacity_flag=False, int quant_mode=1) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    ALL_CHIPS,
    aliases={
        "expert_tokens_num_mode": "count_kind",
        "expert_tokens_before_capacity_flag": "wants_counts",
    },
)
def init_routing_quant(call: _Call) -> tuple[Tensor | None, ...]:
    """An older `npu_moe_init_routing_v2`, which always quantises.

        expanded_x[i] = int8(x[stable_argsort(expert_idx.flatten())[i] // k])

    Args:
        x, scale, offset, active_num, expert_capacity, expert_num, drop_pad_mode: as for
            `npu_moe_init_routing_v2`.
        expert_idx: (tokens, k) in int32. `expert_num` stands for no expert.
        expert_tokens_num_mode: without padding, return no counts (0), running totals (1) or
            sizes (2).
        expert_tokens_before_capacity_flag: with padding, return the sizes before any drop.
        quant_mode: 0 or 1, as for `npu_moe_init_routing_v2`.

    Returns:
        expanded_x, expanded_row_idx, the int32 counts of either kind, and each row's scale for
        `quant_mode` 1. Those that the call does not ask for are None.

    Differences: rows of no expert are zeros. The chip leaves them unwritten.

    Evidence: op-plugin's MoeInitRoutingQuantKernelNpuOpApi.cpp.
    """
    _check_tokens(call.x, call.expert_idx)
    experts, kind = call.expert_num, call.count_kind
    checks.require_choice("quant_mode", call.quant_mode, (_STATIC, _DYNAMIC))
    checks.require_choice("expert_tokens_num_mode", kind, (0, 1, 2))
    checks.require(experts > 0, f"expert_num is {experts}, but it must be positive.")
    checks.require_indices("expert_idx", call.expert_idx, 0, experts + 1)
    routes = _route(call, 0, experts)
    expanded, scales = _expand(call, routes)
    counts = routes.counts.cumsum(0) if kind == 1 else routes.counts
    return (
        expanded,
        routes.slots,
        counts.int() if kind and not call.drop_pad_mode else None,
        routes.counts.int() if call.wants_counts and call.drop_pad_mode else None,
        scales if call.quant_mode == _DYNAMIC else None,
    )


@operator(
    "npu_moe_init_routing(Tensor x, Tensor row_idx, Tensor expert_idx, int active_num) "
    "-> (Tensor, Tensor, Tensor)",
    A2_A3,
)
def init_routing(
    x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Copies each token once for each of its experts, sorted by expert.

        expanded_expert_idx, order = stable_sort(expert_idx.flatten())
        rows = row_idx.flatten()[order]
        expanded_x[i] = x[rows[i] % tokens]
        expanded_row_idx[rows[i]] = i

    Args:
        x: (tokens, hidden) in float16, bfloat16 or float32.
        row_idx, expert_idx: (tokens, k) in int32, from `npu_moe_gating_top_k_softmax`.
        active_num: expanded_x has at most `active_num * k` rows.

    Returns:
        expanded_x, expanded_row_idx and expanded_expert_idx.

    Evidence: op-plugin's torch_npu-npu_moe_init_routing.md.
    """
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
    "npu_moe_compute_expert_tokens(Tensor sorted_expert_for_source_row, int num_expert) -> Tensor",
    A2_A3,
)
def compute_expert_tokens(experts: Tensor, num_expert: int) -> Tensor:
    """Where each expert's rows end.

        ends[e] = count(sorted_expert_for_source_row <= e)

    Args:
        sorted_expert_for_source_row: each row's expert, in int32 and in rising order.
        num_expert: from 1 to 2048.

    Returns:
        ends, in int32.

    Evidence: op-plugin's torch_npu-npu_moe_compute_expert_tokens.md.
    """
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
