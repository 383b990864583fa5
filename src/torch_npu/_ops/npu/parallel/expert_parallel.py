"""Sends tokens to the ranks that hold their experts, and brings the results back.

Rank r holds the r-th share of the experts. It gets rows by expert, then by sender, then by token.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks, dtype_codes
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu import row_groups
from torch_npu._ops.npu.parallel import groups
from torch_npu._ops.npu.quant import integers

_ASSIST_WORDS = 128  # for each row of the second version's expand_x
_RANKS_PER_SERVER = 8
_ALGORITHMS = ("", "fullmesh", "fullmesh_v1", "fullmesh_v2", "hierarchy")
_MISSING = "shared-expert ranks, constant experts, elastic groups and quantised combining"
_GROUP = "str group_ep, int ep_world_size, int ep_rank_id, int moe_expert_num"
_SHARING = (
    'str group_tp="", int tp_world_size=0, int tp_rank_id=0, int expert_shard_type=0, '
    "int shared_expert_num=1, int shared_expert_rank_num=0"
)
_SPECIAL = 'str comm_alg="", int zero_expert_num=0, int copy_expert_num=0, int const_expert_num=0'
_SEVEN = "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
# Each must be None or zero.
_ABSENT = (  # noqa: SIM905
    "shared_expert_rank_num const_expert_num const_expert_alpha_1 const_expert_alpha_2 "
    "const_expert_v elastic_info performance_info comm_quant_mode activation_scale weight_scale "
    "group_list out_dtype group_list_type expert_shard_type"
).split()


@dataclass
class _Routing:
    """What this rank's choices of experts say, which both directions need."""

    group: str
    ranks: int
    experts: int
    choices: Tensor  # (tokens, k); `experts` where nothing is sent
    active: Tensor  # (tokens, k)

    @property
    def local_experts(self) -> int:
        return self.experts // self.ranks

    def counts(self) -> Tensor:
        """Rows that leave, as (rank, its expert)."""
        counts = self.choices.flatten().bincount(minlength=self.experts + 1)
        return counts[: self.experts].view(self.ranks, -1)

    def starts(self) -> Tensor:
        """For each choice, where its expert's rows start among those that leave."""
        ends = self.counts().flatten().cumsum(0)
        return torch.cat([ends.new_zeros(1), ends])[self.choices]


def _check_group(**options: Any) -> None:
    groups.check_group(options["group_ep"], options["ep_world_size"], options["ep_rank_id"])


def _route(x: Tensor, expert_ids: Tensor, options: dict[str, Any]) -> _Routing:
    for name in _ABSENT:
        if isinstance(value := options.get(name), Tensor) or value:
            checks.absent(name)
    if options["tp_world_size"] > 1:
        checks.absent("tp_world_size above 1")
    checks.require_choice("comm_alg", options.get("comm_alg", ""), _ALGORITHMS)
    checks.require_rank("x", x, 2)
    checks.require_rank("expert_ids", expert_ids, 2)
    checks.limit_dtype([torch.int32], expert_ids=expert_ids)
    checks.limit_range("the number of experts for a token", expert_ids.shape[1], 1, 16)
    checks.limit_range("the number of tokens", expert_ids.shape[0], 1, 512)
    checks.require_shape("expert_scales", options["expert_scales"], expert_ids.shape)
    checks.limit_dtype([torch.float32], expert_scales=options["expert_scales"])
    ranks, experts = options["ep_world_size"], options["moe_expert_num"]
    checks.limit(ranks > 1, "ep_world_size must be at least 2")
    checks.limit_range("moe_expert_num", experts, 1, 1024)
    checks.require(
        ranks > 0 and experts > 0 and experts % ranks == 0,
        f"moe_expert_num is {experts}, but it must be a multiple of ep_world_size, {ranks}.",
    )
    active = torch.ones_like(expert_ids, dtype=torch.bool)
    if (mask := options["x_active_mask"]) is not None:
        checks.require_shape("x_active_mask", mask, expert_ids.shape[:1], expert_ids.shape)
        checks.limit_dtype([torch.bool], x_active_mask=mask)
        active = active & mask.bool().reshape(mask.shape[0], -1)
    special = options.get("zero_expert_num", 0) + options.get("copy_expert_num", 0)
    checks.require_indices("expert_ids", expert_ids * active, 0, experts + special)
    choices = expert_ids.long().clamp(max=experts).masked_fill(~active, experts)
    return _Routing(options["group_ep"], ranks, experts, choices, active)


def _by_expert(arriving: Tensor) -> Tensor:
    """The order that regroups rows which came by sender. `arriving` is (sender, local expert)."""
    experts = torch.arange(arriving.shape[1], device=arriving.device).repeat(arriving.shape[0])
    return experts.repeat_interleave(arriving.flatten()).argsort(stable=True)


def _outgoing(
    x: Tensor, routing: _Routing, order: Tensor, scales: Tensor | None, quantises: bool
) -> tuple[Tensor, Tensor | None]:
    """The rows to send for the choices in `order`, and the scale of each."""
    tokens = order // routing.choices.shape[1]
    if x.dtype == torch.int32:  # packed int4, which passes through with its scales
        assert scales is not None
        return x[tokens], scales[tokens]
    if not quantises:
        return x[tokens], None
    smoothing = 1 if scales is None else scales[routing.choices.flatten()[order]]
    return integers.quantise_rows(wide(x[tokens]) * smoothing)


@operator(
    f"npu_moe_distribute_dispatch(Tensor x, Tensor expert_ids, {_GROUP}, *, Tensor? scales=None, "
    f"Tensor? x_active_mask=None, Tensor? expert_scales=None, {_SHARING}, int quant_mode=0, "
    f"int global_bs=0, int expert_token_nums_type=1) -> {_SEVEN}",
    check_on_npu=_check_group,
    missing=_MISSING,
)
@operator(
    f"npu_moe_distribute_dispatch_v2(Tensor x, Tensor expert_ids, {_GROUP}, *, "
    "Tensor? scales=None, Tensor? x_active_mask=None, Tensor? expert_scales=None, "
    f"Tensor? elastic_info=None, Tensor? performance_info=None, {_SHARING}, int quant_mode=0, "
    f"int global_bs=0, int expert_token_nums_type=1, {_SPECIAL}, int? y_dtype=None, "
    f"int? x_dtype=None, int? scales_dtype=None) -> {_SEVEN}",
    check_on_npu=_check_group,
    missing=_MISSING,
)
def dispatch(x: Tensor, expert_ids: Tensor, **options: Any) -> tuple[Tensor, ...]:
    """Rows beyond those received are zero."""
    dtype_codes.refuse_overrides(
        **{name: options.get(name) for name in ("y_dtype", "x_dtype", "scales_dtype")}
    )
    routing = _route(x, expert_ids, options)
    (tokens, k), width = expert_ids.shape, x.shape[1]
    scales, weights = options["scales"], options["expert_scales"]
    quantises, is_v2 = options["quant_mode"] == 2, "comm_alg" in options
    checks.require_shape("x", x, (tokens, None))
    checks.limit_dtype((*checks.HALVES, torch.int32) if is_v2 else checks.HALVES, x=x)
    checks.limit_dtype([torch.float32], scales=scales)
    checks.require_choice("quant_mode", options["quant_mode"], [0, 2])
    checks.require_choice("expert_token_nums_type", options["expert_token_nums_type"], [0, 1])
    if x.dtype == torch.int32:
        checks.require(scales is not None and not quantises, "int32 needs scales and quant_mode=0.")
        checks.require_shape("scales", scales, (tokens,))
    else:
        checks.require(scales is None or quantises, "scales needs quant_mode=2.")
        checks.require_shape("scales", scales, (routing.experts, width))
    everyones = options["global_bs"] or tokens * routing.ranks
    checks.require(
        everyones >= tokens * routing.ranks,
        f"global_bs is {everyones}, but it must be ep_world_size times the largest batch.",
    )
    room = everyones * min(routing.local_experts, k)
    spare = 0 if weights is None else 2 * everyones * k * (routing.ranks // _RANKS_PER_SERVER)
    expanded = x.new_zeros(room, width, dtype=torch.int8 if quantises else x.dtype)
    row_scales, row_weights = (x.new_zeros(room, dtype=torch.float32) for _ in range(2))
    places = x.new_zeros(room * _ASSIST_WORDS if is_v2 else tokens * k, dtype=torch.int32)
    totals = x.new_zeros(routing.local_experts, dtype=torch.int64)
    ends = places.new_zeros(routing.experts + spare)
    unused = places.new_zeros(options["tp_world_size"])
    results = expanded, row_scales, places, totals, ends, unused, row_weights
    if not checks.has_values(x):
        return results

    leaving, ones = routing.counts(), [1] * routing.ranks
    arriving = groups.all_to_all(routing.group, leaving, ones, ones)
    received, sent = arriving.sum(1).tolist(), leaving.sum(1).tolist()
    order = routing.choices.flatten().argsort(stable=True)
    places[: tokens * k] = row_groups.inverse(order) - routing.starts().flatten()
    order, regrouping = order[: sum(sent)], _by_expert(arriving)
    chosen_weights = None if weights is None else weights.flatten()[order]
    parts = *_outgoing(x, routing, order, scales, quantises), chosen_weights
    arrivals = [
        p if p is None else groups.all_to_all(routing.group, p, received, sent) for p in parts
    ]
    checks.require(
        sum(received) <= room,
        f"{sum(received)} rows arrived, but there is room for {room}. Set global_bs if the ranks' "
        "batches differ, and choose an expert only once for each token.",
    )
    for target, rows in zip((expanded, row_scales, row_weights), arrivals, strict=True):
        if rows is not None:
            target[: len(rows)] = rows[regrouping]
    totals.copy_(
        arriving.sum(0) if options["expert_token_nums_type"] else arriving.sum(0).cumsum(0)
    )
    ends[: routing.experts] = arriving.T.flatten().cumsum(0)
    return results


@operator(
    "npu_moe_distribute_combine(Tensor expand_x, Tensor expert_ids, Tensor expand_idx, "
    f"Tensor ep_send_counts, Tensor expert_scales, {_GROUP}, *, Tensor? tp_send_counts=None, "
    "Tensor? x_active_mask=None, Tensor? activation_scale=None, Tensor? weight_scale=None, "
    "Tensor? group_list=None, Tensor? expand_scales=None, Tensor? shared_expert_x=None, "
    f"{_SHARING}, int global_bs=0, int out_dtype=0, int comm_quant_mode=0, "
    "int group_list_type=0) -> Tensor",
    check_on_npu=_check_group,
    missing=_MISSING,
)
@operator(
    "npu_moe_distribute_combine_v2(Tensor expand_x, Tensor expert_ids, "
    f"Tensor assist_info_for_combine, Tensor ep_send_counts, Tensor expert_scales, {_GROUP}, *, "
    "Tensor? tp_send_counts=None, Tensor? x_active_mask=None, Tensor? expand_scales=None, "
    "Tensor? shared_expert_x=None, Tensor? elastic_info=None, Tensor? ori_x=None, "
    "Tensor? const_expert_alpha_1=None, Tensor? const_expert_alpha_2=None, "
    f"Tensor? const_expert_v=None, Tensor? performance_info=None, {_SHARING}, int global_bs=0, "
    f"int comm_quant_mode=0, {_SPECIAL}) -> Tensor",
    check_on_npu=_check_group,
    missing=_MISSING,
)
def combine(
    expanded: Tensor, expert_ids: Tensor, places: Tensor, ends: Tensor, **options: Any
) -> Tensor:
    routing = _route(expanded, expert_ids, options)
    (tokens, k), width = expert_ids.shape, expanded.shape[1]
    shared, original = options["shared_expert_x"], options.get("ori_x")
    checks.limit_same_dtype(
        checks.HALVES, expand_x=expanded, shared_expert_x=shared, ori_x=original
    )
    checks.require_shape("shared_expert_x", shared, (tokens, width))
    checks.require_shape("ori_x", original, (tokens, width))
    checks.require(
        original is not None or not options.get("copy_expert_num"), "copy experts need ori_x."
    )
    checks.require(
        places.dim() == ends.dim() == 1
        and places.shape[0] >= tokens * k
        and ends.shape[0] >= routing.experts,
        "the third and fourth arguments must be the third and fifth results of the dispatch.",
    )
    if not checks.has_values(expanded):
        return expanded.new_empty(tokens, width)

    ends = ends[: routing.experts].long()
    arrived = ends.diff(prepend=ends.new_zeros(1)).view(-1, routing.ranks).T
    back, home = arrived.sum(1).tolist(), routing.counts().sum(1).tolist()
    checks.require(
        sum(back) <= len(expanded), f"expand_x has {len(expanded)} rows, but {sum(back)} came."
    )
    rows = expanded[row_groups.inverse(_by_expert(arrived)).long()]
    rows = groups.all_to_all(routing.group, rows, home, back)
    index = routing.starts() + places[: tokens * k].view(tokens, k)
    index = index.masked_fill(routing.choices == routing.experts, -1)
    weights = options["expert_scales"]
    total = row_groups.combine(rows, index, weights)
    if original is not None:
        copies = routing.active & (expert_ids >= routing.experts + options["zero_expert_num"])
        total += (weights * copies).sum(1, keepdim=True) * original
    return (total if shared is None else total + shared).to(expanded.dtype)
