import pytest
import torch

import chips
import torch_npu
from ops.harness import HALVES, check, leaves

TARGET = torch.tensor([0, 6, 2, 2, 5])
operator = torch_npu.npu_cross_entropy_loss


def reference(x, target, weight=None, **options):
    loss = torch.nn.functional.cross_entropy(x, target, weight, **options)
    return loss.reshape(-1), x - x.logsumexp(1, keepdim=True), x.new_empty(0), x.new_empty(0)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_loss_and_gradient(reduction):
    (x,), weight = leaves((5, 7)), torch.rand(7)
    check(operator, reference, x, TARGET, reduction=reduction, opcheck=reduction == "mean")
    check(operator, reference, x, TARGET, weight, reduction=reduction, ignore_index=2)
    with chips.chip("generic"):
        options = {"reduction": reduction, "ignore_index": 2, "label_smoothing": 0.2}
        check(operator, reference, x, TARGET, weight, **options)


@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision(dtype):
    check(operator, reference, torch.randn(5, 7, dtype=dtype), TARGET, label_smoothing=0.1)


def test_ignored_rows_and_impossible_classes_stay_finite():
    x = torch.randn(2, 3)
    x[:, 0] = -torch.inf
    check(operator, reference, x.requires_grad_(), torch.tensor([1, -100]))


def test_the_chip_has_no_gradient_for_label_smoothing():
    loss = operator(torch.ones(5, 7).npu().requires_grad_(), TARGET.npu(), label_smoothing=0.1)[0]
    with pytest.raises(RuntimeError, match=r"label_smoothing is 0\.1, but it must be 0\.0"):
        loss.backward()


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (TARGET + 1, {}, "target (holds 7, but it )?must be from 0 to 6"),
        (TARGET[:4], {}, r"target has shape \(4,\)"),
        (TARGET.int(), {}, "target has dtype int32"),
        (TARGET, {"return_zloss": True}, "no z-loss"),
    ],
)
def test_bad_arguments(target, options, message):
    with pytest.raises(RuntimeError, match=message):
        operator(torch.ones(5, 7).npu(), target.npu(), **options)
