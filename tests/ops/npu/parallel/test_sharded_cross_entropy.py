import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torch_npu
from ops.harness import HALVES, check, check_registration
from torch_npu.emulator.testing import assert_close


def test_the_local_statistics_of_a_shard():
    def reference(x, weight, target, first, last, _):
        logits, here = F.linear(x, weight), (first <= target) & (target <= last)
        top, local = logits.max(1).values, (target - first) * here
        predicted = (logits[range(len(x)), local] - top) * here
        bits = torch.from_numpy(np.packbits([*(~here).tolist(), *[1] * 5], bitorder="little"))
        return top, (logits.logsumexp(1) - top).exp(), predicted, bits, local, logits

    args = torch.randn(11, 8).half(), torch.randn(6, 8).half(), torch.arange(11).int(), 2, 7, True
    check(torch_npu.npu_fused_linear_online_max_sum, reference, *args, terms=8, opcheck=True)


@pytest.mark.parametrize("dtype", HALVES)
def test_two_shards_give_the_whole_loss_and_its_gradients(dtype):
    x, weight = torch.randn(11, 8).to(dtype), torch.randn(256, 8).to(dtype)
    target, grad = torch.randint(256, (11,)), torch.randn(11)
    leaves = x.double().requires_grad_(), weight.double().requires_grad_()
    logits = F.linear(*leaves)
    expected = F.cross_entropy(logits, target, reduction="none")
    grad_logits, grad_weight = torch.autograd.grad(expected, [logits, leaves[1]], grad.double())

    x, weights, target, grad = x.npu(), weight.npu().chunk(2), target.npu(), grad.npu()
    shards = [
        torch_npu.npu_fused_linear_online_max_sum(x, part, target, 128 * i, 128 * i + 127)
        for i, part in enumerate(weights)
    ]
    top = shards[0][0].maximum(shards[1][0])
    total = sum(shard[1] * (shard[0] - top).exp() for shard in shards)
    predicted = sum(s[2] + (s[0] - top) * (target // 128 == i) for i, s in enumerate(shards))
    finish = torch_npu.npu_fused_cross_entropy_loss_with_max_sum
    backward = torch_npu.npu_fused_linear_cross_entropy_loss_with_max_sum_backward
    loss, nothing = finish(top, total, predicted)
    assert nothing is None and shards[0][5] is None
    assert_close(loss, expected.detach())

    own_logits = logits.detach()[:, 128:].float().npu()
    _, softmax = finish(top, total, predicted, vocab_parallel_logits=own_logits)
    args = grad, x, weights[1], *shards[1][3:5]
    for saved in {"softmax": softmax}, {"logits_max": top, "sum_exp_logits": total}:
        found = backward(*args, **saved)
        assert_close(found[0], grad_logits[:, 128:] @ weight[128:].double())
        assert_close(found[1], grad_weight[128:])
    with pytest.raises(RuntimeError, match="without softmax, logits_max and sum_exp_logits"):
        backward(*args)
    if dtype == torch.float16:
        check_registration(finish, top, total, predicted, vocab_parallel_logits=own_logits)
        check_registration(backward, *args, softmax=softmax)
