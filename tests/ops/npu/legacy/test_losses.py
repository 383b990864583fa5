import pytest
import torch
import torch.nn.functional as F

import torch_npu
from ops.harness import FLOATS, check


@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax_cross_entropy(dtype):
    x = torch.randn(5, 7, dtype=dtype, requires_grad=True)
    labels = F.one_hot(torch.randint(7, (5, 4))).to(dtype).mean(1)
    operator, once = torch_npu.npu_softmax_cross_entropy_with_logits, dtype == torch.float32
    check(operator, lambda *pair: F.cross_entropy(*pair, reduction="none"), x, labels, opcheck=once)
