"""Cross-entropy against a distribution of labels."""

from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, checks, operator, wide
from torch_npu._ops.define.gradients import through


def _check(x: Tensor, labels: Tensor) -> None:
    checks.require_rank("self", x, 2)
    checks.require_shape("labels", labels, x.shape)
    checks.limit_same_dtype(checks.FLOATS, self=x, labels=labels)


@operator(
    "npu_softmax_cross_entropy_with_logits(Tensor self, Tensor labels) -> Tensor",
    ALL_CHIPS,
    gradient=through("npu_softmax_cross_entropy_with_logits_backward", "self"),
)
def cross_entropy(x: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy against a distribution of labels.

        loss = -sum(labels * log_softmax(self, 1), 1)

    Args:
        self, labels: (rows, classes), in one of float16, bfloat16 and float32.

    Returns:
        A loss for each row. Its gradient takes each row of labels to sum to 1, as on the chip.

    Evidence: op-plugin's torch_npu-npu_softmax_cross_entropy_with_logits.md (beta).
    """
    _check(x, labels)
    return -(wide(x).log_softmax(1) * labels).sum(1).to(x.dtype)


@operator(
    "npu_softmax_cross_entropy_with_logits_backward(Tensor grad, Tensor self, Tensor labels)"
    " -> Tensor",
    ALL_CHIPS,
)
def cross_entropy_backward(grad: Tensor, x: Tensor, labels: Tensor) -> Tensor:
    """The gradient of `npu_softmax_cross_entropy_with_logits`.

        dx = (softmax(self, 1) - labels) * grad[:, None]

    Args:
        grad: a value for each row.
        self, labels: as in the forward call. Each row of labels is taken to sum to 1.

    Returns:
        dx.

    Evidence: op-plugin's torch_npu-npu_softmax_cross_entropy_with_logits.md (beta).
    """
    _check(x, labels)
    checks.require_shape("grad", grad, x.shape[:1])
    return ((wide(x).softmax(1) - labels) * grad[:, None]).to(x.dtype)
