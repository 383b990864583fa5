"""Cross-entropy from logits and class indices."""

import torch
from torch import Tensor

from torch_npu._ops.define import A2_A3, checks, operator, wide, wide_dtype
from torch_npu._ops.define.gradients import through
from torch_npu._ops.npu.layers import cross_entropy_kernels as kernels

_OPTIONS = (
    "str reduction='mean', int ignore_index=-100, float label_smoothing=0.0, "
    "float lse_square_scale_for_zloss=0.0"
)


class _Labels:
    """A row loses `-(share * log_prob[index] + smooth * (log_prob @ weight))`, if it is counted."""

    def __init__(
        self, scores: Tensor, target: Tensor, weight: Tensor | None, reduction: str,
        ignore_index: int, label_smoothing: float, wants_zloss: bool,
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
            not wants_zloss,
            "lse_square_scale_for_zloss and return_zloss are reserved: the chip has no z-loss.",
        )
        checks.limit_dtype([torch.int64], target=target)
        checks.limit_dtype([torch.float32], weight=weight)
        checks.limit_range("the number of rows", rows, 1, kernels.MOST_ROWS)
        checks.limit(ignore_index < classes, f"ignore_index must be below the {classes} classes")

        self.counted = target != ignore_index
        self.index = target.long().where(self.counted, 0)[:, None]
        checks.require_indices("target", self.index, 0, classes)
        dtype = wide_dtype(scores)
        self.weight = scores.new_ones(classes, dtype=dtype) if weight is None else weight.to(dtype)
        chosen = self.weight[self.index[:, 0]] * self.counted
        self.divisor = chosen.sum() if reduction == "mean" else 1
        self.share = chosen * (1 - label_smoothing)
        self.smooth = label_smoothing / classes


@operator(
    f"npu_cross_entropy_loss(Tensor input, Tensor target, Tensor? weight=None, {_OPTIONS}, "
    "bool return_zloss=False) -> (Tensor, Tensor, Tensor, Tensor)",
    A2_A3,
    gradient=through("npu_cross_entropy_loss_backward", "input", shape_only=["input"], log_prob=1),
    planner=kernels.forward,
)
def cross_entropy_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: str, ignore_index: int,
    smoothing: float, zloss_scale: float, return_zloss: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Cross-entropy from logits and class indices, as in `torch.nn.functional.cross_entropy`.

        log_prob = log_softmax(input, 1)
        loss[n] = -(1 - label_smoothing) * weight[target[n]] * log_prob[n, target[n]]
                  - label_smoothing * mean(weight * log_prob[n])

    Args:
        input: (N, C) in float16, bfloat16 or float32, with N from 1 to 200,000.
        target: (N,) in int64. Each is a class or `ignore_index`.
        weight: (C,) in float32. None stands for ones.
        reduction: "none", "sum", or "mean", which divides by the targets' total weight.
        ignore_index: rows with this target count for nothing. It is below C.
        label_smoothing: at least 0 and below 1. The backward pass takes only 0.
        lse_square_scale_for_zloss, return_zloss: reserved, and must be 0 and False.

    Returns:
        loss of shape (1,), or (N,) for "none"; log_prob; and two empty tensors in place of the
        z-loss. Only loss has a gradient.

    Differences: a target out of range is an error. The gradient of "mean" takes any `weight` and
    `ignore_index`, though the page allows only their defaults.

    Evidence: op-plugin's torch_npu-npu_cross_entropy_loss.md.
    """
    checks.require_rank("input", x, 2)
    checks.limit_dtype(checks.FLOATS, input=x)
    zloss = bool(zloss_scale) or return_zloss
    labels = _Labels(x, target, weight, reduction, ignore_index, smoothing, zloss)
    log_prob = x.log_softmax(1, dtype=wide_dtype(x))
    loss = labels.share * log_prob.gather(1, labels.index)[:, 0]
    if smoothing:
        loss += labels.smooth * (log_prob @ labels.weight)
    loss = (-loss).where(labels.counted, 0)
    if reduction != "none":
        loss = loss.sum(0, keepdim=True) / labels.divisor
    return loss.to(x.dtype), log_prob.to(x.dtype), x.new_empty(0), x.new_empty(0)


@operator(
    "npu_cross_entropy_loss_backward(Tensor grad_loss, Tensor log_prob, Tensor target, "
    f"Tensor? weight=None, Tensor? grad_zloss=None, Tensor? lse_for_zloss=None, {_OPTIONS})"
    " -> Tensor",
    A2_A3,
    planner=kernels.backward,
)
def cross_entropy_loss_backward(
    dloss: Tensor, log_prob: Tensor, target: Tensor, weight: Tensor | None,
    grad_zloss: Tensor | None, lse_for_zloss: Tensor | None, reduction: str, ignore_index: int,
    smoothing: float, zloss_scale: float,
) -> Tensor:  # fmt: skip
    """The gradient of `npu_cross_entropy_loss`.

        dx[n] = grad_loss * weight[target[n]] * (exp(log_prob[n]) - one_hot(target[n])) / divisor

    Args:
        grad_loss: the gradient of loss, in the dtype of `log_prob`.
        log_prob: the forward call's second result.
        target, weight, reduction, ignore_index: the forward call's. The divisor is the targets'
            total weight for "mean", and otherwise 1.
        label_smoothing: must be 0.
        grad_zloss, lse_for_zloss, lse_square_scale_for_zloss: reserved: None or empty, and 0.

    Returns:
        dx, like `log_prob`.

    Evidence: op-plugin's op_plugin_functions.yaml and torch_npu-npu_cross_entropy_loss.md.
    """
    checks.require_rank("log_prob", log_prob, 2)
    checks.limit_same_dtype(checks.FLOATS, log_prob=log_prob, grad_loss=dloss)
    zloss = bool(zloss_scale) or any(
        t is not None and t.numel() for t in (grad_zloss, lse_for_zloss)
    )
    labels = _Labels(log_prob, target, weight, reduction, ignore_index, smoothing, zloss)
    shapes = [target.shape] if reduction == "none" else [(), (1,)]
    checks.require_shape("grad_loss", dloss, *shapes)
    checks.limit_choice("label_smoothing", smoothing, [0.0])
    seed = (wide(dloss) / labels.divisor).where(labels.counted, 0)[:, None]
    share, smooth = seed * labels.share[:, None], seed * labels.smooth
    dx = wide(log_prob).exp().mul_(share + smooth * labels.weight.sum())
    if smoothing:
        dx -= smooth * labels.weight
    return dx.scatter_add_(1, labels.index, -share).to(dloss.dtype)
