"""Chooses each token's experts from the router's logits. Ties go to the lower index."""

import math

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.gradients import Call, Gradient
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator

_SOFTMAX, _SIGMOID, _SQRT_SOFTPLUS = 0, 1, 2
_MAX_EXPERTS = 2048


def _best(scores: Tensor, k: int) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :k]


def _check_softmax_gate(x: Tensor, finished: Tensor | None, k: int) -> None:
    checks.require_rank("x", x, 2, 3)
    checks.require_shape("finished", finished, x.shape[:-1])
    checks.require(0 <= k <= x.shape[-1], f"k is {k}, but it must be from 0 to {x.shape[-1]}.")
    checks.limit_range("k", k, 0, 1024)
    checks.limit_dtype(checks.FLOATS, x=x)
    checks.limit_dtype([torch.bool], finished=finished)


def _expert_indices(best: Tensor, finished: Tensor | None, experts: int) -> Tensor:
    """A finished row goes to an expert that does not exist."""
    if finished is not None:
        best = best.masked_fill(finished.bool().unsqueeze(-1), experts)
    return best.int()


@operator(
    "npu_moe_gating_top_k_softmax(Tensor x, Tensor? finished=None, int k=1) "
    "-> (Tensor, Tensor, Tensor)"
)
def top_k_softmax(x: Tensor, finished: Tensor | None, k: int) -> tuple[Tensor, Tensor, Tensor]:
    weights, experts, _ = top_k_softmax_v2(x, k, finished, renorm=0, output_softmax=False)
    positions = torch.arange(experts.numel(), dtype=torch.int32, device=x.device)
    return weights, experts, positions.view(k, *x.shape[:-1]).movedim(0, -1)


@operator(
    "npu_moe_gating_top_k_softmax_v2(Tensor x, *, int k=1, Tensor? finished=None, int? renorm=0, "
    "bool? output_softmax=False) -> (Tensor, Tensor, Tensor)"
)
def top_k_softmax_v2(
    x: Tensor, k: int, finished: Tensor | None, renorm: int | None, output_softmax: bool | None
) -> tuple[Tensor, Tensor, Tensor]:
    _check_softmax_gate(x, finished, k)
    checks.require_choice("renorm", renorm or 0, (0, 1))
    scores = wide(x) if renorm else wide(x).softmax(-1)
    best = _best(scores, k)
    weights = scores.gather(-1, best).softmax(-1) if renorm else scores.gather(-1, best)
    softmax = scores if output_softmax and not renorm else scores.new_zeros(0)
    return weights.to(x.dtype), _expert_indices(best, finished, x.shape[-1]), softmax.float()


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
    grouped = scores.unflatten(1, (groups, size))
    merit = grouped.topk(mode + 1).values.sum(-1)
    dropped = torch.ones_like(merit, dtype=torch.bool).scatter(1, _best(merit, kept), False)
    return grouped.masked_fill(dropped.unsqueeze(-1), -math.inf).flatten(1)


def _looked_up(x: Tensor, k: int, input_ids: Tensor | None, table: Tensor | None) -> Tensor:
    checks.require(
        input_ids is not None and table is not None, "input_ids and tid2eid go together."
    )
    assert input_ids is not None and table is not None
    checks.require_shape("input_ids", input_ids, x.shape[:1])
    checks.require_shape("tid2eid", table, (None, k))
    checks.limit_dtype(checks.INDICES, input_ids=input_ids, tid2eid=table)
    checks.limit_range("k, with tid2eid,", k, 1, 64)
    checks.require_indices("input_ids", input_ids, 0, table.shape[0])
    experts = table[input_ids.long()]
    checks.require_indices("tid2eid", experts, 0, x.shape[1])
    return experts.long()


def _gradient(call: Call, grad: Tensor) -> dict[str, Tensor]:
    options = ("renorm", "norm_type", "routed_scaling_factor", "eps")
    grad_x = torch.ops.npu.npu_moe_gating_top_k_backward(
        call.results[2], grad, call.results[1], **{name: getattr(call, name) for name in options}
    )
    return {"x": grad_x}


@operator(
    "npu_moe_gating_top_k(Tensor x, int k, *, Tensor? bias=None, Tensor? input_ids=None, "
    "Tensor? tid2eid=None, int k_group=1, int group_count=1, int group_select_mode=0, "
    "int renorm=0, int norm_type=0, bool out_flag=False, float routed_scaling_factor=1.0, "
    "float eps=1e-20) -> (Tensor, Tensor, Tensor)",
    gradient=Gradient(_gradient, saved_results=[1, 2], shape_only=["x", "bias"]),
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
    out_flag: bool,  # the scores are always returned, because the gradient needs them
    routed_scaling_factor: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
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
        best = _best(_within_best_groups(biased, k, k_group, group_count, group_select_mode), k)
    else:
        best = _looked_up(x, k, input_ids, tid2eid)
    weights = scores.gather(1, best)
    if renormalises:
        weights = weights / (weights.sum(1, keepdim=True) + eps)
    return (weights * routed_scaling_factor).to(x.dtype), best.int(), scores


@operator(
    "npu_moe_gating_top_k_backward(Tensor x_norm, Tensor grad_y, Tensor expertIdx, *, "
    "int renorm=0, int norm_type=0, float routed_scaling_factor=1.0, float eps=1e-20) -> Tensor"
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
    checks.require_rank("x_norm", scores, 2)
    checks.require_shape("grad_y", grad_y, (scores.shape[0], None))
    checks.require_shape("expertIdx", experts, grad_y.shape)
    checks.limit_dtype([torch.float32], x_norm=scores)
    checks.limit_dtype(checks.FLOATS, grad_y=grad_y)
    checks.limit_dtype([torch.int32], expertIdx=experts)
    checks.limit_choice("norm_type", norm_type, [_SIGMOID])
    checks.limit_range("the number of experts", scores.shape[1], 2, _MAX_EXPERTS)
    checks.require_indices("expertIdx", experts, 0, scores.shape[1])
    scores, best, grad = wide(scores), experts.long(), wide(grad_y) * routed_scaling_factor
    if _renormalises(norm_type, renorm):
        weights = scores.gather(1, best)
        total = weights.sum(1, keepdim=True) + eps
        grad = (grad - (grad * weights).sum(1, keepdim=True) / total) / total
    grad = torch.zeros_like(scores).scatter_add(1, best, grad.to(scores.dtype))
    if norm_type == _SOFTMAX:
        grad = scores * (grad - (grad * scores).sum(1, keepdim=True))
    elif norm_type == _SIGMOID:
        grad = grad * scores * (1 - scores)
    else:
        grad = grad * torch.where(scores == 0, 0, -(-scores.square()).expm1() / (2 * scores))
    return grad.to(grad_y.dtype)
