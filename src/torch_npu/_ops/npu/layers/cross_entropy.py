"""Cross-entropy from logits and class indices."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.gradients import Call, Gradient
from torch_npu._ops.define.precision import wide, wide_dtype
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.layers import cross_entropy_kernels as kernels

_OPTIONS = (
    "str reduction='mean', int ignore_index=-100, float label_smoothing=0.0, "
    "float lse_square_scale_for_zloss=0.0"
)


class _Labels:
    """A row loses `-(share * log_prob[index] + smooth * (log_prob @ weight))`, if it is counted."""

    def __init__(
        self, scores: Tensor, target: Tensor, weight: Tensor | None, *, reduction: str,
        ignore_index: int, label_smoothing: float, lse_square_scale_for_zloss: float,
        return_zloss: bool = False,
    ) -> None:  # fmt: skip
        rows, classes = scores.shape
        checks.require(classes > 0, "there must be at least one class.")
        checks.require_shape("target", target, [rows])
        checks.require_shape("weight", weight, [classes])
        checks.require(target.dtype in checks.INDICES, "target must hold class indices, as int64.")
        checks.require_choice("reduction", reduction, ("mean", "sum", "none"))
        checks.require(
            0 <= label_smoothing < 1, f"label_smoothing is {label_smoothing}, outside [0, 1)."
        )
        checks.require(
            not lse_square_scale_for_zloss and not return_zloss,
            "lse_square_scale_for_zloss and return_zloss are reserved: the chip has no z-loss.",
        )
        checks.limit_dtype([torch.int64], target=target)
        checks.limit_dtype([torch.float32], weight=weight)
        checks.limit_range("the number of rows", rows, 1, kernels.MOST_ROWS)
        checks.limit(ignore_index < classes, f"ignore_index must be below the {classes} classes")

        self.counted = target != ignore_index
        self.index = target.long().where(self.counted, 0)[:, None]
        if checks.has_values(target):
            checks.require(
                ((self.index >= 0) & (self.index < classes)).all(),
                kernels.BAD_TARGET.format(last=classes - 1, ignored=ignore_index),
            )
        dtype = wide_dtype(scores)
        self.weight = scores.new_ones(classes, dtype=dtype) if weight is None else weight.to(dtype)
        chosen = self.weight[self.index[:, 0]] * self.counted
        self.divisor = chosen.sum() if reduction == "mean" else 1
        self.share = chosen * (1 - label_smoothing)
        self.smooth = label_smoothing / classes


def _gradient(call: Call, dloss: Tensor) -> dict[str, Tensor]:
    grad = torch.ops.npu.npu_cross_entropy_loss_backward(
        dloss, call.results[1], call.target, call.weight, None, None, call.reduction,
        call.ignore_index, call.label_smoothing,
    )  # fmt: skip
    return {"input": grad}


@operator(
    f"npu_cross_entropy_loss(Tensor input, Tensor target, Tensor? weight=None, {_OPTIONS}, "
    "bool return_zloss=False) -> (Tensor, Tensor, Tensor, Tensor)",
    gradient=Gradient(_gradient, saved_results=[1], shape_only=["input"]),
    planner=kernels.forward,
)
def cross_entropy_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, **options: Any
) -> tuple[Tensor, ...]:
    checks.require_rank("input", x, 2)
    checks.limit_dtype(checks.FLOATS, input=x)
    labels = _Labels(x, target, weight, **options)
    log_prob = x.log_softmax(1, dtype=wide_dtype(x))
    loss = labels.share * log_prob.gather(1, labels.index)[:, 0]
    if options["label_smoothing"]:
        loss += labels.smooth * (log_prob @ labels.weight)
    loss = (-loss).where(labels.counted, 0)
    if options["reduction"] != "none":
        loss = loss.sum(0, keepdim=True) / labels.divisor
    return loss.to(x.dtype), log_prob.to(x.dtype), x.new_empty(0), x.new_empty(0)


@operator(
    "npu_cross_entropy_loss_backward(Tensor grad_loss, Tensor log_prob, Tensor target, "
    f"Tensor? weight=None, Tensor? grad_zloss=None, Tensor? lse_for_zloss=None, {_OPTIONS})"
    " -> Tensor",
    planner=kernels.backward,
)
def cross_entropy_loss_backward(
    dloss: Tensor, log_prob: Tensor, target: Tensor, weight: Tensor | None,
    grad_zloss: Tensor | None, lse_for_zloss: Tensor | None, **options: Any,
) -> Tensor:  # fmt: skip
    checks.require_rank("log_prob", log_prob, 2)
    checks.limit_same_dtype(checks.FLOATS, log_prob=log_prob, grad_loss=dloss)
    zloss = any(t is not None and t.numel() for t in (grad_zloss, lse_for_zloss))
    labels = _Labels(log_prob, target, weight, return_zloss=zloss, **options)
    shapes = [target.shape] if options["reduction"] == "none" else [(), (1,)]
    checks.require_shape("grad_loss", dloss, *shapes)
    checks.limit_choice("label_smoothing", options["label_smoothing"], [0.0])
    seed = (wide(dloss) / labels.divisor).where(labels.counted, 0)[:, None]
    share, smooth = seed * labels.share[:, None], seed * labels.smooth
    dx = wide(log_prob).exp().mul_(share + smooth * labels.weight.sum())
    if options["label_smoothing"]:
        dx -= smooth * labels.weight
    return dx.scatter_add_(1, labels.index, -share).to(dloss.dtype)
