"""ATB's choice of experts by groups."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks, variants
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator

_GATING = (
    "Tensor x, Tensor add_num, *, Tensor? mapping_num=None, Tensor? mapping_table=None, "
    "str? activation_type=None, int group_num=1, int group_topk=1, int n=1, int k=1, "
    "bool is_norm=True, float scale=1, bool enable_expert_mapping=False"
)


def _keep_best_groups(scores: Tensor, groups: int, kept: tuple[str, int], n: int) -> Tensor:
    """Zero the other groups. A group is worth its `n` best scores, and the first wins a tie."""
    experts, (name, count) = scores.shape[1], kept
    checks.require(
        groups > 0 and experts % groups == 0,
        f"group_num is {groups}, but it must divide the {experts} experts.",
    )
    checks.require(0 < count <= groups, f"{name} is {count}, but it must be from 1 to {groups}.")
    checks.require(
        0 < n <= experts // groups, f"n is {n}, but it must be from 1 to a group's size."
    )
    grouped = scores.unflatten(1, (groups, -1))
    order = wide(grouped).topk(n).values.sum(-1).argsort(descending=True, stable=True)
    return grouped.masked_fill((order.argsort() >= count)[..., None], 0).flatten(1)


@variants.operator_with_hidden_writes(
    "atb::_npu_group_topk(Tensor self, int k=0, int group_num=1, int n=1) -> ()",
    written=["self"],
    new_results=0,
    results=lambda arguments: None,
    exported_as=["_npu_group_topk"],
)
def group_topk(scores: Tensor, k: int, group_num: int, n: int) -> None:
    checks.require_rank("self", scores, 2)
    checks.limit_dtype(checks.HALVES, self=scores)
    checks.limit_range("the number of experts", scores.shape[1], 1, 1024)
    scores.copy_(_keep_best_groups(scores, group_num, ("k", k), n))


@operator(f"atb::npu_fused_add_topk_div({_GATING}) -> (Tensor, Tensor)")
def add_topk_div(*, x: Tensor, add_num: Tensor, k: int, **given: Any) -> tuple[Tensor, Tensor]:
    checks.require_choice("activation_type", given["activation_type"], ("activation_sigmoid", None))
    checks.require_rank("x", x, 2)
    experts, groups = x.shape[1], given["group_num"]
    checks.require_shape("add_num", add_num, (experts,))
    checks.require(0 < k <= experts, f"k is {k}, but it must be from 1 to {experts}.")
    checks.limit_same_dtype(checks.FLOATS, x=x, add_num=add_num)
    checks.limit_range("the number of experts", experts, 1, 32 * groups)
    checks.limit(experts < 32 or groups == 8, "with 32 experts or more, group_num must be 8")
    gates = wide(x).sigmoid()
    kept = "group_topk", given["group_topk"]
    scores = _keep_best_groups(gates + add_num, groups, kept, given["n"])
    chosen = scores.argsort(descending=True, stable=True)[:, :k]
    weights = gates.gather(1, chosen)
    if given["is_norm"]:
        weights = weights / weights.sum(1, keepdim=True) * given["scale"]
    if given["enable_expert_mapping"]:
        chosen = _replicas(chosen, experts, given["mapping_num"], given["mapping_table"])
    return weights, chosen.int()


def _replicas(chosen: Tensor, experts: int, counts: Tensor | None, table: Tensor | None) -> Tensor:
    """Tokens take an expert's replicas in turn."""
    checks.require(
        counts is not None and table is not None,
        "enable_expert_mapping needs mapping_num and mapping_table.",
    )
    assert counts is not None and table is not None
    checks.require_shape("mapping_num", counts, (experts,))
    checks.require_shape("mapping_table", table, (experts, None))
    checks.limit_dtype([torch.int32], mapping_num=counts, mapping_table=table)
    checks.limit_range("the last size of mapping_table", table.shape[1], 1, 128)
    checks.require_indices("mapping_num", counts, 0, table.shape[1] + 1)
    tokens = torch.arange(chosen.shape[0], device=chosen.device)[:, None]
    return table[chosen, tokens % counts[chosen].clamp(min=1)]


operator(
    f"atb::npu_fused_add_topk_div.out({_GATING}, Tensor(a!) y, Tensor(b!) indices) "
    "-> (Tensor(a!), Tensor(b!))"
)(variants.into(add_topk_div, "y", "indices"))
