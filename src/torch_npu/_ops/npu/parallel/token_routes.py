"""Where a rank's tokens go under expert parallelism, which both directions need to know.

Each expert has a seat on a rank. The first ranks may each seat one copy of a shared expert, and the
others seat equal shares of the routed experts. A rank gets rows by seat, then sender, then token.
"""

import torch
from torch import Tensor

from torch_npu._chips import rules
from torch_npu._ops.define import A3, Record, checks
from torch_npu._ops.npu import row_groups

_ALGORITHMS = ("", "fullmesh", "fullmesh_v1", "fullmesh_v2", "hierarchy")


class Exchange(Record):
    """The arguments that a dispatch and a combine share."""

    expert_ids: Tensor
    group_ep: str
    ep_world_size: int
    ep_rank_id: int
    moe_expert_num: int
    x_active_mask: Tensor | None
    expert_scales: Tensor | None
    tp_world_size: int
    shared_expert_num: int
    shared_expert_rank_num: int
    global_bs: int
    comm_alg: str | None = None  # None in the first version
    zero_expert_num: int = 0
    copy_expert_num: int = 0
    const_expert_num: int = 0


def _check(call: Exchange) -> None:
    if call.tp_world_size > 1:
        checks.absent("tp_world_size above 1")
    checks.require_choice("comm_alg", call.comm_alg or "", _ALGORITHMS)
    checks.require_rank("expert_ids", call.expert_ids, 2)
    checks.limit_dtype([torch.int32], expert_ids=call.expert_ids)
    checks.limit_range("the number of experts for a token", call.expert_ids.shape[1], 1, 16)
    checks.limit_range("the number of tokens", call.expert_ids.shape[0], 1, 512)
    checks.require_shape("expert_scales", call.expert_scales, call.expert_ids.shape)
    checks.limit_dtype([torch.float32], expert_scales=call.expert_scales)
    ranks, experts = call.ep_world_size, call.moe_expert_num
    checks.limit(ranks > 1, "ep_world_size must be at least 2")
    checks.limit_range("moe_expert_num", experts, 1, 1024)
    if call.const_expert_num:
        rules.limit_chips(A3, "const_expert_num above 0")
    shared, hosts = call.shared_expert_num, call.shared_expert_rank_num
    if hosts:
        rules.limit_chips(A3, "shared_expert_rank_num above 0")
        checks.require(
            0 < shared <= hosts < ranks and hosts % shared == 0,
            f"shared_expert_rank_num is {hosts}, but it must be a multiple of a positive "
            f"shared_expert_num, which is {shared}, and below ep_world_size, {ranks}.",
        )
    most = 4 if hosts and call.comm_alg is not None else 1
    checks.limit_range("shared_expert_num", shared, 0, most)
    divisor = "ep_world_size less shared_expert_rank_num" if hosts else "ep_world_size"
    checks.require(
        ranks > 0 and experts > 0 and experts % (ranks - hosts) == 0,
        f"moe_expert_num is {experts}, but it must be a multiple of {divisor}, {ranks - hosts}.",
    )


class Routes:
    """Checks a call. A choice is one of a token's k experts or, after them, a shared expert."""

    def __init__(self, call: Exchange) -> None:
        _check(call)
        ids, experts, hosts = call.expert_ids, call.moe_expert_num, call.shared_expert_rank_num
        self.active = torch.ones_like(ids, dtype=torch.bool)
        if (mask := call.x_active_mask) is not None:
            checks.require_shape("x_active_mask", mask, ids.shape[:1], ids.shape)
            checks.limit_dtype([torch.bool], x_active_mask=mask)
            self.active &= mask.bool().reshape(mask.shape[0], -1)
        special = call.zero_expert_num + call.copy_expert_num + call.const_expert_num
        checks.require_indices("expert_ids", ids * self.active, 0, experts + special)

        others = call.ep_world_size - hosts
        self.seats_by_rank = [1] * hosts + [experts // others] * others
        self.own_seats = 1 if 0 <= call.ep_rank_id < hosts else experts // others
        self.shared = call.shared_expert_num if hosts else 0
        self.copies = hosts // self.shared if hosts else 1  # of each shared expert
        self.nowhere = hosts + experts  # the seat of a choice that is not sent
        routed = torch.where(self.active & (ids < experts), ids.long() + hosts, self.nowhere)
        shared = torch.arange(self.shared, device=ids.device) * self.copies
        shared = shared + call.ep_rank_id % self.copies
        shared = torch.where(self.active.any(1, keepdim=True), shared, self.nowhere)
        self.seats = torch.cat([routed, shared], 1)  # (tokens, choices)
        self.order = self.seats.flatten().argsort(stable=True)  # of the choices, as they leave
        self.weights = call.expert_scales  # of the choices
        if self.weights is not None:
            self.weights = torch.constant_pad_nd(self.weights, (0, self.shared), 1)

    def counts(self) -> Tensor:
        """How many rows leave for each seat."""
        return self.seats.flatten().bincount(minlength=self.nowhere + 1)[:-1]

    def counts_by_rank(self) -> list[int]:
        return [int(part.sum()) for part in self.counts().split(self.seats_by_rank)]

    def positions(self) -> tuple[Tensor, Tensor]:
        """For each choice, where its seat's rows start as they leave, and its place among them."""
        starts = torch.constant_pad_nd(self.counts().cumsum(0), (1, 0))[self.seats]
        return starts, row_groups.inverse(self.order).view(starts.shape) - starts
