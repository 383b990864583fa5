"""ATB's choice of experts by groups."""

import torch
from torch import Tensor

from torch_npu._ops.define import A2_A3, ALL_CHIPS, checks, operator, wide
from torch_npu._ops.define.forms import Out
from torch_npu._ops.define.twins import HiddenWrites
from torch_npu._ops.npu.moe.gating import best, keep_best_groups


def _zero_other_groups(scores: Tensor, groups: int, name: str, kept: int, n: int) -> Tensor:
    experts = scores.shape[1]
    checks.require_divides("group_num", groups, experts, "the {} experts")
    checks.require(0 < kept <= groups, f"{name} is {kept}, but it must be from 1 to {groups}.")
    checks.require(
        0 < n <= experts // groups, f"n is {n}, but it must be from 1 to a group's size."
    )
    return keep_best_groups(scores, groups, kept, n, 0)


@operator(
    "atb::_npu_group_topk(Tensor self, int k=0, int group_num=1, int n=1) -> ()",
    ALL_CHIPS,
    hidden_writes=HiddenWrites(["self"], 0, lambda arguments: None),
    exported_as=["_npu_group_topk"],
)
def group_topk(scores: Tensor, k: int, group_num: int, n: int) -> None:
    """Zeroes, in place, each token's scores outside its k best groups of experts.

        worth[group] = the sum of the group's n best scores
        self[token, expert] = 0, unless the expert's group is among the k worth most

    Args:
        self: (tokens, experts) scores, with at most 1024 experts.
        k: from 1 to `group_num`.
        group_num: divides the experts into equal groups.
        n: from 1 to a group's size.

    Returns:
        Nothing.

    Differences: op-plugin does not describe this operator, or its dtypes. That an `n` above 1
    sums, as in `npu_fused_add_topk_div`, and that the first group wins a tie, are guesses.

    Evidence: op-plugin's GroupTopkAtb.cpp, which numbers 1024 experts, and the PyTorch code that
    stands in for the operator in vllm-ascend's ops/fused_moe/router/grouped_topk_router.py.
    """
    checks.require_rank("self", scores, 2)
    checks.limit_range("the number of experts", scores.shape[1], 1, 1024)
    scores.copy_(_zero_other_groups(scores, group_num, "k", k, n))


@operator(
    "atb::npu_fused_add_topk_div(Tensor x, Tensor add_num, *, Tensor? mapping_num=None, "
    "Tensor? mapping_table=None, str? activation_type=None, int group_num=1, int group_topk=1, "
    "int n=1, int k=1, bool is_norm=True, float scale=1, "
    "bool enable_expert_mapping=False) -> (Tensor, Tensor)",
    A2_A3,
    out=Out("y", "indices"),
)
def add_topk_div(
    x: Tensor,
    add_num: Tensor,
    counts: Tensor | None,
    table: Tensor | None,
    activation_type: str | None,
    groups: int,
    group_topk: int,
    n: int,
    k: int,
    is_norm: bool,
    scale: float,
    enable_expert_mapping: bool,
) -> tuple[Tensor, Tensor]:
    """DeepSeek-V3's choice of experts, with an optional mapping to their replicas.

        gates = sigmoid(x)
        indices = the k best of gates + add_num, with zeros outside the group_topk best groups
        y = gates[indices]
        y = y / sum(y) * scale, if is_norm

    Args:
        x: (tokens, experts) logits in float16, bfloat16 or float32.
        add_num: a bias for each expert, in the dtype of `x`.
        mapping_num, mapping_table: int32. Expert e's replicas are the first `mapping_num[e]`
            entries of `mapping_table[e]`, which has at most 128.
        activation_type: "activation_sigmoid" or None.
        group_num: the number of equal groups, each of at most 32. From 32 experts up it is 8.
        group_topk: how many groups to keep.
        n: a group is worth the sum of its `n` best scores.
        k: how many experts to choose.
        is_norm, scale: see the formula.
        enable_expert_mapping: whether to return replicas in place of experts.

    Returns:
        y in float32 and indices in int32, both (tokens, k).

    Differences: the chip picks a replica pseudo-randomly; here tokens take them in turn. These are
    guesses: that dropped groups score 0, that `scale` needs `is_norm`, and that ties go to the
    lower index.

    Evidence: op-plugin's _atb_api_docs.py and FusedAddDivAtb.cpp.
    """
    checks.require_choice("activation_type", activation_type, ("activation_sigmoid", None))
    checks.require_rank("x", x, 2)
    experts = x.shape[1]
    checks.require_shape("add_num", add_num, (experts,))
    checks.require(0 < k <= experts, f"k is {k}, but it must be from 1 to {experts}.")
    checks.limit_same_dtype(checks.FLOATS, x=x, add_num=add_num)
    checks.limit_range("the number of experts", experts, 1, 32 * groups)
    checks.limit(experts < 32 or groups == 8, "with 32 experts or more, group_num must be 8")
    gates = wide(x).sigmoid()
    chosen = best(_zero_other_groups(gates + add_num, groups, "group_topk", group_topk, n), k)
    weights = gates.gather(1, chosen)
    if is_norm:
        weights = weights / weights.sum(1, keepdim=True) * scale
    if enable_expert_mapping:
        chosen = _replicas(chosen, experts, counts, table)
    return weights, chosen.int()


def _replicas(chosen: Tensor, experts: int, counts: Tensor | None, table: Tensor | None) -> Tensor:
    """Tokens take an expert's replicas in turn."""
    if counts is None or table is None:
        checks.refuse("enable_expert_mapping needs mapping_num and mapping_table.")
    checks.require_shape("mapping_num", counts, (experts,))
    checks.require_shape("mapping_table", table, (experts, None))
    checks.limit_dtype([torch.int32], mapping_num=counts, mapping_table=table)
    checks.limit_range("the last size of mapping_table", table.shape[1], 1, 128)
    checks.require_indices("mapping_num", counts, 0, table.shape[1] + 1)
    tokens = torch.arange(chosen.shape[0], device=chosen.device)[:, None]
    return table[chosen, tokens % counts[chosen].clamp(min=1)]
