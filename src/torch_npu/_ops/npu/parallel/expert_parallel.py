"""Sends tokens to the ranks that hold their experts, and brings the results back."""

import functools

import torch
from torch import Tensor

from torch_npu._ops.define import A2_A3, A3, checks, operator, wide
from torch_npu._ops.define.forms import Refuses
from torch_npu._ops.npu import row_groups
from torch_npu._ops.npu.layers import rms_norm
from torch_npu._ops.npu.parallel import groups
from torch_npu._ops.npu.parallel.token_routes import Exchange, Routes
from torch_npu._ops.npu.quant import integers

_ASSIST_WORDS = 128  # for each row of the second version's expand_x
_RANKS_PER_SERVER = 8
_GLOBAL_BS = "but it must be ep_world_size times the largest batch"
_GROUP = "str group_ep, int ep_world_size, int ep_rank_id, int moe_expert_num"
_SHARING = (
    'str group_tp="", int tp_world_size=0, int tp_rank_id=0, int expert_shard_type=0, '
    "int shared_expert_num=1, int shared_expert_rank_num=0"
)
_SPECIAL = 'str comm_alg="", int zero_expert_num=0, int copy_expert_num=0, int const_expert_num=0'
_SEVEN = "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
_ABSENT_IN_V1 = (
    "expert_shard_type comm_quant_mode activation_scale weight_scale group_list out_dtype "
    "group_list_type"
)
_ABSENT_IN_V2 = "expert_shard_type elastic_info performance_info"


def _check_group(*, group_ep: str, ep_world_size: int, ep_rank_id: int) -> None:
    groups.check_group(group_ep, ep_world_size, ep_rank_id)


# The vendor's pages say that the arguments for tensor parallelism do nothing without it.
_dispatch = functools.partial(
    operator,
    chips=A2_A3,
    check_on_npu=_check_group,
    no_effect="group_tp tp_rank_id",
    missing="tp_world_size above 1, elastic groups and quantised combining",
)
_combine = functools.partial(_dispatch, no_effect="group_tp tp_rank_id tp_send_counts")


class _Dispatch(Exchange):
    x: Tensor
    scales: Tensor | None
    quant_mode: int
    expert_token_nums_type: int


def _outgoing(call: _Dispatch, routes: Routes, order: Tensor) -> tuple[Tensor, Tensor | None]:
    """The rows to send for the choices in `order`, and the scale of each."""
    tokens = order // routes.seats.shape[1]
    if not call.quant_mode:  # only packed int4 has scales then, which pass through
        return call.x[tokens], None if call.scales is None else call.scales[tokens]
    seats, hosts = routes.seats.flatten()[order], call.shared_expert_rank_num
    experts = torch.where(seats < hosts, seats // routes.copies, seats - hosts + routes.shared)
    smoothing = 1 if call.scales is None else call.scales[experts]
    return integers.quantise_rows(wide(call.x[tokens]) * smoothing)


@_dispatch(
    f"npu_moe_distribute_dispatch(Tensor x, Tensor expert_ids, {_GROUP}, *, Tensor? scales=None, "
    f"Tensor? x_active_mask=None, Tensor? expert_scales=None, {_SHARING}, int quant_mode=0, "
    f"int global_bs=0, int expert_token_nums_type=1) -> {_SEVEN}",
    form=Refuses(absent="expert_shard_type"),
)
@_dispatch(
    f"npu_moe_distribute_dispatch_v2(Tensor x, Tensor expert_ids, {_GROUP}, *, "
    "Tensor? scales=None, Tensor? x_active_mask=None, Tensor? expert_scales=None, "
    f"Tensor? elastic_info=None, Tensor? performance_info=None, {_SHARING}, int quant_mode=0, "
    f"int global_bs=0, int expert_token_nums_type=1, {_SPECIAL}, int? y_dtype=None, "
    f"int? x_dtype=None, int? scales_dtype=None) -> {_SEVEN}",
    form=Refuses(absent=_ABSENT_IN_V2, overrides="y_dtype x_dtype scales_dtype"),
)
def dispatch(call: _Dispatch) -> tuple[Tensor, ...]:
    """Sends each token to the ranks that hold its experts, for `npu_moe_distribute_combine`.

        expand_x = the rows of every rank's x that chose this rank's experts,
            by expert, then by sender, then by token
        expand_x, dynamic_scales = quantise_each_row(row * scales[expert]), for quant_mode 2

    The `_v2` form pairs with the combine's, and alone has `comm_alg` and special experts.

    Args:
        x: (tokens, hidden) in float16 or bfloat16, with 1 to 512 tokens. The `_v2` form also passes
            on int4, packed in int32.
        expert_ids: (tokens, k) in int32, with k from 1 to 16, and no expert twice in a row.
        group_ep, ep_world_size, ep_rank_id: the group's name, from `get_hccl_comm_name`, its size
            of 2 or more, and this rank.
        moe_expert_num: at most 1024. The ranks without a shared expert hold equal shares, in order.
        scales: float32. For `quant_mode` 2, a row for each shared and then each routed expert. For
            int4, one value for each token, which travels with it.
        x_active_mask: bool, (tokens,) or (tokens, k). Only what it marks is sent.
        expert_scales: (tokens, k) float32 weights, which travel with the rows. "hierarchy"
            needs them.
        tp_world_size: 0 or 1, which both mean no tensor parallelism.
        shared_expert_num, shared_expert_rank_num: on an Atlas A3, the first
            `shared_expert_rank_num` ranks hold c copies of each shared expert. Rank r sends every
            token to copy r % c of each. There are at most 4, or 1 in the first version or with no
            such ranks.
        quant_mode: 0 for none, or 2 for int8 with a scale for each row.
        global_bs: `ep_world_size` times the largest batch. 0 will do if the batches are equal.
        expert_token_nums_type: return running totals (0) or sizes (1).
        comm_alg: "", "fullmesh", "fullmesh_v1", "fullmesh_v2" or "hierarchy". All give the
            same rows.
        zero_expert_num, copy_expert_num: special experts, numbered after the routed ones, which
            give zeros or the token itself. Nothing is sent to them.
        const_expert_num: on an Atlas A3, further special experts, which the combine computes.

    Returns:
        expand_x, with room for all that could arrive; dynamic_scales; a tensor for the combine;
        this rank's experts' numbers of rows, in int64; running totals by expert and sender, for
        the combine; a reserved tensor; and expand_scales, the weight of each row.

    Differences: rows that did not arrive, and outputs that are turned off, are zeros. The chip's
    limits on hidden size, group size and buffer size, and those of each `comm_alg`, are not
    enforced. These are guesses: that a shared expert's copies are on neighbouring ranks, and that
    its row of `scales` comes first.

    Evidence: op-plugin's torch_npu-npu_moe_distribute_dispatch.md, its _v2 page,
    MoeDistributeDispatchV2KernelOpApi.cpp and test_moe_distribute_combine_v2.py, and vllm-ascend's
    ops/fused_moe/token_dispatcher.py.
    """
    x, scales, ranks, routes = call.x, call.scales, call.ep_world_size, Routes(call)
    (tokens, k), is_v2 = call.expert_ids.shape, call.comm_alg is not None
    quantises = call.quant_mode == 2
    checks.require_rank("x", x, 2)
    checks.require_shape("x", x, (tokens, None))
    checks.limit_dtype((*checks.HALVES, torch.int32) if is_v2 else checks.HALVES, x=x)
    checks.limit_dtype([torch.float32], scales=scales)
    checks.require_choice("quant_mode", call.quant_mode, [0, 2])
    checks.require_choice("expert_token_nums_type", call.expert_token_nums_type, [0, 1])
    if x.dtype == torch.int32:
        checks.require(scales is not None and not quantises, "int32 needs scales and quant_mode=0.")
        checks.require_shape("scales", scales, (tokens,))
    else:
        checks.require(scales is None or quantises, "scales needs quant_mode=2.")
        checks.require_shape("scales", scales, (routes.shared + call.moe_expert_num, x.shape[1]))
    everyones, seats = call.global_bs or tokens * ranks, routes.own_seats
    checks.require(everyones >= tokens * ranks, f"global_bs is {everyones}, {_GLOBAL_BS}.")
    room = everyones * min(seats, k)
    if call.ep_rank_id < call.shared_expert_rank_num:
        room = everyones // ranks * -(-ranks // routes.copies)
    spare = 0 if routes.weights is None else 2 * everyones * k * (ranks // _RANKS_PER_SERVER)
    expanded = x.new_zeros(room, x.shape[1], dtype=torch.int8 if quantises else x.dtype)
    row_scales, row_weights = (x.new_zeros(room, dtype=torch.float32) for _ in range(2))
    places = x.new_zeros(room * _ASSIST_WORDS if is_v2 else tokens * k, dtype=torch.int32)
    totals = x.new_zeros(seats, dtype=torch.int64)
    ends, unused = places.new_zeros(ranks * seats + spare), places.new_zeros(call.tp_world_size)
    results = expanded, row_scales, places, totals, ends, unused, row_weights
    if not checks.has_values(x):
        return results

    group = call.group_ep
    arriving = groups.all_to_all(group, routes.counts(), [seats] * ranks, routes.seats_by_rank)
    arriving = arriving.view(ranks, seats)
    received, sent = arriving.sum(1).tolist(), routes.counts_by_rank()
    places[: tokens * k] = routes.positions()[1][:, :k].flatten()
    order = routes.order[: sum(sent)]
    regrouping = row_groups.by_expert("the counts that arrived", arriving, sum(received))
    weights = None if routes.weights is None else routes.weights.flatten()[order]
    parts = *_outgoing(call, routes, order), weights
    arrivals = [p if p is None else groups.all_to_all(group, p, received, sent) for p in parts]
    checks.require(
        sum(received) <= room,
        f"{sum(received)} rows arrived, but there is room for {room}. Set global_bs if the ranks' "
        "batches differ, and choose an expert only once for each token.",
    )
    for target, rows in zip((expanded, row_scales, row_weights), arrivals, strict=True):
        if rows is not None:
            target[: len(rows)] = rows[regrouping]
    totals.copy_(arriving.sum(0) if call.expert_token_nums_type else arriving.sum(0).cumsum(0))
    ends[: ranks * seats] = arriving.T.flatten().cumsum(0)
    return results


class _Combine(Exchange):
    expert_scales: Tensor
    expand_x: Tensor
    expand_idx: Tensor
    ep_send_counts: Tensor
    expand_scales: Tensor | None
    shared_expert_x: Tensor | None
    ori_x: Tensor | None = None
    const_expert_alpha_1: Tensor | None = None
    const_expert_alpha_2: Tensor | None = None
    const_expert_v: Tensor | None = None


def _check_constants(call: _Combine) -> None:
    tables = {
        "const_expert_alpha_1": call.const_expert_alpha_1,
        "const_expert_alpha_2": call.const_expert_alpha_2,
        "const_expert_v": call.const_expert_v,
    }
    for name, table in (tables | {"ori_x": call.ori_x}).items():
        checks.require(table is not None, f"constant experts need {name}.")
    for name, table in tables.items():
        checks.require_shape(name, table, (call.const_expert_num, call.expand_x.shape[1]))
    checks.limit_dtype([call.expand_x.dtype], **tables)


def _special_experts(call: _Combine, original: Tensor, active: Tensor) -> Tensor:
    """What the copy experts and the constant experts add to each token."""
    first_copy = call.moe_expert_num + call.zero_expert_num
    ids, weights = call.expert_ids - first_copy - call.copy_expert_num, call.expert_scales * active
    total = (weights * ((call.expert_ids >= first_copy) & (ids < 0))).sum(1, True) * original
    if call.const_expert_num:
        gain, scale, vector = (
            call.const_expert_alpha_1,
            call.const_expert_alpha_2,
            call.const_expert_v,
        )
        assert gain is not None and scale is not None and vector is not None
        chosen = ids[..., None] == torch.arange(call.const_expert_num, device=ids.device)
        shares = (weights[..., None] * chosen).sum(1).to(wide(gain).dtype)
        total += shares @ wide(gain) * original + shares @ (wide(scale) * vector)
    return total


def _row_weights(call: _Combine) -> Tensor:
    """`expand_scales`, or zeros if a run that goes on past the chip's limits lacks them."""
    rows, given = call.expand_x.shape[:1], call.expand_scales
    if given is not None and given.dtype == torch.float32 and given.shape == rows:
        return given
    checks.limit(False, "comm_alg 'hierarchy' needs the dispatch's last result as expand_scales")
    return call.expand_x.new_zeros(rows, dtype=torch.float32)


@_combine(
    "npu_moe_distribute_combine(Tensor expand_x, Tensor expert_ids, Tensor expand_idx, "
    f"Tensor ep_send_counts, Tensor expert_scales, {_GROUP}, *, Tensor? tp_send_counts=None, "
    "Tensor? x_active_mask=None, Tensor? activation_scale=None, Tensor? weight_scale=None, "
    "Tensor? group_list=None, Tensor? expand_scales=None, Tensor? shared_expert_x=None, "
    f"{_SHARING}, int global_bs=0, int out_dtype=0, int comm_quant_mode=0, "
    "int group_list_type=0) -> Tensor",
    form=Refuses(absent=_ABSENT_IN_V1),
)
@_combine(
    "npu_moe_distribute_combine_v2(Tensor expand_x, Tensor expert_ids, "
    f"Tensor assist_info_for_combine, Tensor ep_send_counts, Tensor expert_scales, {_GROUP}, *, "
    "Tensor? tp_send_counts=None, Tensor? x_active_mask=None, Tensor? expand_scales=None, "
    "Tensor? shared_expert_x=None, Tensor? elastic_info=None, Tensor? ori_x=None, "
    "Tensor? const_expert_alpha_1=None, Tensor? const_expert_alpha_2=None, "
    f"Tensor? const_expert_v=None, Tensor? performance_info=None, {_SHARING}, int global_bs=0, "
    f"int comm_quant_mode=0, {_SPECIAL}) -> Tensor",
    form=Refuses(absent=f"{_ABSENT_IN_V2} comm_quant_mode"),
    aliases={"assist_info_for_combine": "expand_idx"},
)
def combine(call: _Combine) -> Tensor:
    """Brings the experts' results back after `npu_moe_distribute_dispatch`, and sums them by token.

        y[t] = sum over j of expert_scales[t, j] * the row that expert_ids[t, j] made of token t
        y[t] += the shared experts' rows for token t, and shared_expert_x[t]

    Args:
        expand_x: the experts' results in the dispatch's order, in float16 or bfloat16.
        expand_idx, assist_info_for_combine: the dispatch's third result, in either version.
        ep_send_counts: the dispatch's fifth result.
        expert_scales: (tokens, k) float32 weights.
        expand_scales: the dispatch's last result. Only `comm_alg` "hierarchy" uses it, because it
            sums within a server before the rows go back. It must then match `expert_scales`.
        shared_expert_x: (tokens, hidden), in the dtype of `expand_x`.
        ori_x: the dispatch's `x`, which copy experts and constant experts need.
        const_expert_alpha_1, const_expert_alpha_2, const_expert_v: (const_expert_num, hidden), in
            the dtype of `expand_x`. Constant expert c gives alpha_1[c] * ori_x + alpha_2[c] * v[c].
        expert_ids, group_ep, ep_world_size, ep_rank_id, moe_expert_num: the dispatch's.
        x_active_mask, tp_world_size, shared_expert_num, shared_expert_rank_num: likewise.
        global_bs, comm_alg, zero_expert_num, copy_expert_num, const_expert_num: likewise.

    Returns:
        y, in the dtype of `expand_x`.

    Differences: every `comm_alg` gives the same numbers, summed in float32. If `expand_scales` does
    not match, there is a warning, and `expert_scales` is used. The HCCL_INTRA_* variables do not
    select "hierarchy", as they do on an Atlas A2. The limits on sizes are not enforced.

    Evidence: op-plugin's torch_npu-npu_moe_distribute_combine.md and its _v2 page, and
    vllm-ascend's ops/fused_moe/token_dispatcher.py.
    """
    x, places, ends, routes = call.expand_x, call.expand_idx, call.ep_send_counts, Routes(call)
    (tokens, k), shared, original = call.expert_ids.shape, call.shared_expert_x, call.ori_x
    ranks, seats = call.ep_world_size, routes.own_seats
    checks.require_rank("expand_x", x, 2)
    checks.limit_same_dtype(checks.HALVES, expand_x=x, shared_expert_x=shared, ori_x=original)
    checks.require_shapes((tokens, x.shape[1]), shared_expert_x=shared, ori_x=original)
    checks.require(original is not None or not call.copy_expert_num, "copy experts need ori_x.")
    if call.const_expert_num:
        _check_constants(call)
    checks.require(
        places.dim() == ends.dim() == 1
        and places.shape[0] >= tokens * k
        and ends.shape[0] >= ranks * seats,
        "the third and fourth arguments must be the third and fifth results of the dispatch.",
    )
    everyones = call.global_bs or tokens * ranks
    checks.limit(everyones >= tokens * ranks, f"global_bs is {everyones}, {_GLOBAL_BS}")
    row_weights = _row_weights(call) if call.comm_alg == "hierarchy" else None
    if not checks.has_values(x):
        return x.new_empty(tokens, x.shape[1])

    ends = ends[: ranks * seats].long()
    arrived = ends.diff(prepend=ends.new_zeros(1)).view(seats, ranks).T
    back, home = arrived.sum(1).tolist(), routes.counts_by_rank()
    checks.require(sum(back) <= len(x), f"expand_x has {len(x)} rows, but {sum(back)} came.")
    by_sender = row_groups.inverse(
        row_groups.by_expert("ep_send_counts", arrived, sum(back))
    ).long()
    rows = groups.all_to_all(call.group_ep, x[by_sender], home, back)
    starts, index = routes.positions()
    index[:, :k] = places[: tokens * k].view(tokens, k)
    index = (starts + index).masked_fill(routes.seats == routes.nowhere, -1)
    assert routes.weights is not None
    if row_weights is not None:
        returned = groups.all_to_all(call.group_ep, row_weights[by_sender], home, back)
        expected = routes.weights.flatten()[routes.order[: len(returned)]].float()
        checks.relies_on(
            returned.allclose(expected, equal_nan=True),
            "With comm_alg 'hierarchy', the dispatch must get the combine's expert_scales, and the "
            "combine must get the dispatch's expand_scales",
        )
    total = row_groups.combine(rows, index, routes.weights)
    if original is not None:
        total += _special_experts(call, original, routes.active)
    return (total if shared is None else total + shared).to(x.dtype)


class _CombineAndNormalise(_Combine):
    residual_x: Tensor
    gamma: Tensor
    norm_eps: float


@_combine(
    "npu_moe_distribute_combine_add_rms_norm(Tensor expand_x, Tensor expert_ids, "
    "Tensor expand_idx, Tensor ep_send_counts, Tensor expert_scales, Tensor residual_x, "
    f"Tensor gamma, {_GROUP}, *, Tensor? tp_send_counts=None, Tensor? x_active_mask=None, "
    "Tensor? activation_scale=None, Tensor? weight_scale=None, Tensor? group_list=None, "
    "Tensor? expand_scales=None, Tensor? shared_expert_x=None, Tensor? elastic_info=None, "
    "Tensor? ori_x=None, Tensor? const_expert_alpha_1=None, Tensor? const_expert_alpha_2=None, "
    f"Tensor? const_expert_v=None, {_SHARING}, int global_bs=0, int out_dtype=0, "
    'int comm_quant_mode=0, int group_list_type=0, str comm_alg="", float norm_eps=1e-06, '
    "int zero_expert_num=0, int copy_expert_num=0, int const_expert_num=0) "
    "-> (Tensor, Tensor, Tensor)",
    chips=A3,
    form=Refuses(absent=f"{_ABSENT_IN_V1} elastic_info"),
)
def combine_add_rms_norm(call: _CombineAndNormalise) -> tuple[Tensor, Tensor, Tensor]:
    """`npu_moe_distribute_combine_v2`, then a residual sum and its normalisation.

        x = the combine's result + residual_x
        y, rstd = npu_rms_norm(x, gamma, norm_eps)

    Args:
        expand_x: as in the combine, but only in bfloat16.
        residual_x, gamma: (tokens, 1, hidden) and (hidden,), in bfloat16.
        norm_eps: is added to the mean square.
        expert_ids, expand_idx, ep_send_counts, expert_scales, expand_scales: the combine's.
        group_ep, ep_world_size, ep_rank_id, moe_expert_num, x_active_mask, tp_world_size: likewise.
        shared_expert_x, shared_expert_num, shared_expert_rank_num, global_bs, comm_alg: likewise.
        zero_expert_num, copy_expert_num, const_expert_num, ori_x: likewise.
        const_expert_alpha_1, const_expert_alpha_2, const_expert_v: likewise.

    Returns:
        y; rstd, of shape (tokens, 1, 1) in float32; and x. Both y and x are like `residual_x`.

    Evidence: op-plugin's torch_npu-npu_moe_distribute_combine_add_rms_norm.md.
    """
    rows, residual, gamma = call.expand_x, call.residual_x, call.gamma
    checks.require_shape("residual_x", residual, (call.expert_ids.shape[0], 1, rows.shape[-1]))
    checks.require_shape("gamma", gamma, rows.shape[-1:])
    checks.limit_dtype([torch.bfloat16], expand_x=rows, residual_x=residual, gamma=gamma)
    total = wide(combine(call))[:, None] + residual
    y, rstd = rms_norm.normalise(total, gamma, call.norm_eps)
    return y.to(residual.dtype), rstd, total.to(residual.dtype)
