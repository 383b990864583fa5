"""Chooses each token's experts from the router's logits. Ties go to the lower index."""

import math

import torch
from torch import Tensor

from torch_npu._ops.define import A2_A3, ALL_CHIPS, checks, operator, wide
from torch_npu._ops.define.gradients import through

_SOFTMAX, _SIGMOID, _SQRT_SOFTPLUS = 0, 1, 2
_MAX_EXPERTS = 2048


def best(scores: Tensor, k: int) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :k]


def keep_best_groups(scores: Tensor, groups: int, kept: int, n: int, filler: float) -> Tensor:
    """Fill all but `kept` groups of each row. A group is worth the sum of its `n` best scores."""
    grouped = scores.unflatten(1, (groups, -1))
    merit = wide(grouped).topk(n).values.sum(-1)
    dropped = torch.ones_like(merit, dtype=torch.bool).scatter(1, best(merit, kept), False)
    return grouped.masked_fill(dropped.unsqueeze(-1), filler).flatten(1)


@operator(
    "npu_moe_gating_top_k_softmax(Tensor x, Tensor? finished=None, int k=1) "
    "-> (Tensor, Tensor, Tensor)",
    ALL_CHIPS,
)
def top_k_softmax(x: Tensor, finished: Tensor | None, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's k likeliest experts. Ties go to the lower index.

        y, expert_idx = topk(softmax(x), k)
        row_idx[token, j] = j * tokens + token

    Args:
        x: float16, bfloat16 or float32 logits, with 2 or 3 dimensions and the experts last.
        finished: bool, one for each token. A finished token's indices equal the number of experts.
        k: at most the number of experts, and at most 1024.

    Returns:
        y in the dtype of `x`, and expert_idx and row_idx in int32, for `npu_moe_init_routing`.

    Evidence: op-plugin's torch_npu-npu_moe_gating_top_k_softmax.md. vllm-ascend calls it on the
    310P, in _310p/fused_moe/grouped_topk_router.py.
    """
    weights, experts, _ = top_k_softmax_v2(x, k, finished, renorm=0, output_softmax=False)
    positions = torch.arange(experts.numel(), dtype=torch.int32, device=x.device)
    return weights, experts, positions.view(k, *x.shape[:-1]).movedim(0, -1)


@operator(
    "npu_moe_gating_top_k_softmax_v2(Tensor x, *, int k=1, Tensor? finished=None, int? renorm=0, "
    "bool? output_softmax=False) -> (Tensor, Tensor, Tensor)",
    A2_A3,
)
def top_k_softmax_v2(
    x: Tensor, k: int, finished: Tensor | None, renorm: int | None, output_softmax: bool | None
) -> tuple[Tensor, Tensor, Tensor]:
    """`npu_moe_gating_top_k_softmax`, with a choice of which step comes first.

        y, expert_idx = topk(softmax(x), k)                     if renorm is 0
        top, expert_idx = topk(x, k); y = softmax(top)          if renorm is 1

    Args:
        x, k, finished: as for `npu_moe_gating_top_k_softmax`.
        renorm: 0 or 1.
        output_softmax: whether to return softmax(x), which only renorm 0 computes.

    Returns:
        y in the dtype of `x`, expert_idx in int32, and softmax(x) in float32 or an empty tensor.

    Evidence: op-plugin's _op_plugin_docs.py.
    """
    checks.require_rank("x", x, 2, 3)
    checks.require_shape("finished", finished, x.shape[:-1])
    checks.require(0 <= k <= x.shape[-1], f"k is {k}, but it must be from 0 to {x.shape[-1]}.")
    checks.limit_range("k", k, 0, 1024)
    checks.limit_dtype(checks.FLOATS, x=x)
    checks.limit_dtype([torch.bool], finished=finished)
    checks.require_choice("renorm", renorm or 0, (0, 1))
    scores = wide(x) if renorm else wide(x).softmax(-1)
    experts = best(scores, k)
    weights = scores.gather(-1, experts).softmax(-1) if renorm else scores.gather(-1, experts)
    if finished is not None:
        experts = experts.masked_fill(finished.bool().unsqueeze(-1), x.shape[-1])
    softmax = scores if output_softmax and not renorm else scores.new_zeros(0)
    return weights.to(x.dtype), experts.int(), softmax.float()


def _renormalises(norm_type: int, renorm: int) -> bool:
    checks.require_choice("norm_type", norm_type, (_SOFTMAX, _SIGMOID, _SQRT_SOFTPLUS))
    checks.require_choice("renorm", renorm, (0, 1))
    return norm_type != _SOFTMAX or renorm == 1


def _within_best_groups(scores: Tensor, k: int, kept: int, groups: int, mode: int) -> Tensor:
    """The scores, with -inf outside each token's `kept` best groups."""
    experts = scores.shape[1]
    checks.require_choice("group_select_mode", mode, (0, 1))
    checks.require(
        groups > 0 and experts % groups == 0 and experts // groups > mode,
        f"group_count is {groups}, but it must split the {experts} experts into equal groups of "
        f"at least {mode + 1}.",
    )
    size = experts // groups
    checks.require(1 <= kept <= groups, f"k_group is {kept}, but it must be from 1 to {groups}.")
    checks.require(1 <= k <= size * kept, f"k is {k}, but it must be from 1 to {size * kept}.")
    if kept == groups:
        return scores
    padded = (size + 31) // 32 * 32 * groups
    checks.limit_range("group_count times the group size rounded up to 32", padded, 0, _MAX_EXPERTS)
    return keep_best_groups(scores, groups, kept, mode + 1, -math.inf)


def _looked_up(x: Tensor, k: int, input_ids: Tensor | None, table: Tensor | None) -> Tensor:
    if input_ids is None or table is None:
        checks.refuse("input_ids and tid2eid go together.")
    checks.require_shape("input_ids", input_ids, x.shape[:1])
    checks.require_shape("tid2eid", table, (None, k))
    checks.limit_dtype(checks.INDICES, input_ids=input_ids, tid2eid=table)
    checks.limit_range("k, with tid2eid,", k, 1, 64)
    checks.require_indices("input_ids", input_ids, 0, table.shape[0])
    experts = table[input_ids.long()]
    checks.require_indices("tid2eid", experts, 0, x.shape[1])
    return experts.long()


@operator(
    "npu_moe_gating_top_k(Tensor x, int k, *, Tensor? bias=None, Tensor? input_ids=None, "
    "Tensor? tid2eid=None, int k_group=1, int group_count=1, int group_select_mode=0, "
    "int renorm=0, int norm_type=0, bool out_flag=False, float routed_scaling_factor=1.0, "
    "float eps=1e-20) -> (Tensor, Tensor, Tensor)",
    A2_A3,
    gradient=through(
        "npu_moe_gating_top_k_backward", "x", shape_only=["x", "bias"], expertIdx=1, x_norm=2
    ),
    no_effect="out_flag",
)
def top_k(
    x: Tensor,
    k: int,
    bias: Tensor | None,
    input_ids: Tensor | None,
    tid2eid: Tensor | None,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    renorm: int,
    norm_type: int,
    routed_scaling_factor: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's k best experts within its best groups of experts. Ties go to the lower index.

        scores = softmax(x), sigmoid(x) or sqrt(softplus(x))
        expert_idx = the k best of scores + bias, within the k_group best groups
        y = scores[expert_idx]
        y = y / (sum(y) + eps), except after a softmax with renorm 0
        y = y * routed_scaling_factor

    Args:
        x: (tokens, experts) logits in float16, bfloat16 or float32, with at most 2048 experts.
        k: at most the number of experts in the kept groups.
        bias: one for each expert, in the dtype of `x`. It steers the choice, but not the weights.
        input_ids, tid2eid: int32 or int64. Together they replace the choice, with its bias and
            groups, by `tid2eid[input_ids]`. k is then at most 64.
        k_group, group_count: keep `k_group` of `group_count` equal groups. If any is dropped,
            the groups must fit in 2048 places when each is padded to a multiple of 32.
        group_select_mode: a group is worth its best score (0), or the sum of its best two (1).
        renorm: 1 makes a softmax's chosen weights sum to 1.
        norm_type: 0 for softmax, 1 for sigmoid, 2 for the root of softplus.
        routed_scaling_factor, eps: see the formula.

    Returns:
        y in the dtype of `x`, expert_idx in int32, and the scores in float32. y has a gradient.

    Differences: the scores are always returned, because the gradient needs them. The chip leaves
    them unwritten without `out_flag`. The vendor's page lists neither renorm 1 nor norm_type 2, so
    their formulas are unconfirmed.

    Evidence: op-plugin's torch_npu-npu_moe_gating_top_k.md and MoeGatingTopKKernelNpuOpApi.cpp.
    """
    checks.require_rank("x", x, 2)
    checks.require_shape("bias", bias, x.shape[1:])
    checks.limit_same_dtype(checks.FLOATS, x=x, bias=bias)
    checks.limit_range("the number of experts", x.shape[1], 1, _MAX_EXPERTS)
    renormalises = _renormalises(norm_type, renorm)
    if norm_type == _SQRT_SOFTPLUS:
        scores = torch.nn.functional.softplus(wide(x)).sqrt()
    else:
        scores = wide(x).softmax(-1) if norm_type == _SOFTMAX else wide(x).sigmoid()
    if input_ids is None and tid2eid is None:
        biased = scores if bias is None else scores + bias
        chosen = best(_within_best_groups(biased, k, k_group, group_count, group_select_mode), k)
    else:
        chosen = _looked_up(x, k, input_ids, tid2eid)
    weights = scores.gather(1, chosen)
    if renormalises:
        weights = weights / (weights.sum(1, keepdim=True) + eps)
    return (weights * routed_scaling_factor).to(x.dtype), chosen.int(), scores


@operator(
    "npu_moe_gating_top_k_backward(Tensor x_norm, Tensor grad_y, Tensor expertIdx, *, "
    "int renorm=0, int norm_type=0, float routed_scaling_factor=1.0, float eps=1e-20) -> Tensor",
    A2_A3,
)
def top_k_backward(
    scores: Tensor,
    grad_y: Tensor,
    experts: Tensor,
    renorm: int,
    norm_type: int,
    routed_scaling_factor: float,
    eps: float,
) -> Tensor:
    """The gradient of `npu_moe_gating_top_k` for its logits.

        grad_x = d sum(grad_y * y) / dx, with the choice of experts held fixed

    Args:
        x_norm: the forward's float32 scores, for 2 to 2048 experts.
        grad_y: (tokens, k), in float16, bfloat16 or float32.
        expertIdx: the forward's int32 indices.
        renorm, norm_type, routed_scaling_factor, eps: the forward's. The chip has only norm_type 1.

    Returns:
        grad_x, in the dtype of `grad_y`.

    Evidence: op-plugin's _op_plugin_docs.py.
    """
    checks.require_rank("x_norm", scores, 2)
    checks.require_shape("grad_y", grad_y, (scores.shape[0], None))
    checks.require_shape("expertIdx", experts, grad_y.shape)
    checks.limit_dtype([torch.float32], x_norm=scores)
    checks.limit_dtype(checks.FLOATS, grad_y=grad_y)
    checks.limit_dtype([torch.int32], expertIdx=experts)
    checks.limit_choice("norm_type", norm_type, [_SIGMOID])
    checks.limit_range("the number of experts", scores.shape[1], 2, _MAX_EXPERTS)
    checks.require_indices("expertIdx", experts, 0, scores.shape[1])
    scores, chosen, grad = wide(scores), experts.long(), wide(grad_y) * routed_scaling_factor
    if _renormalises(norm_type, renorm):
        weights = scores.gather(1, chosen)
        total = weights.sum(1, keepdim=True) + eps
        grad = (grad - (grad * weights).sum(1, keepdim=True) / total) / total
    grad = torch.zeros_like(scores).scatter_add(1, chosen, grad.to(scores.dtype))
    if norm_type == _SOFTMAX:
        grad = scores * (grad - (grad * scores).sum(1, keepdim=True))
    elif norm_type == _SIGMOID:
        grad = grad * scores * (1 - scores)
    else:
        grad = grad * torch.where(scores == 0, 0, -(-scores.square()).expm1() / (2 * scores))
    return grad.to(grad_y.dtype)
