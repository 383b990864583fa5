import numpy as np
import pytest
import torch

import torch_npu
from ops.harness import to_npu
from ops.npu.attention.fusion import (
    COMPRESSED,
    ENDS,
    FAR,
    attention,
    compare,
    each_sequence,
    packed_qkv,
    qkv,
)
from ops.npu.attention.reference import attend, band


def dropout_mask(count, seed, offset=0):
    packed = torch_npu._npu_dropout_gen_mask(torch.empty(0).npu(), [count], 0.25, seed, offset)
    bits = np.unpackbits(packed.cpu().numpy(), count=count, bitorder="little")
    return packed, torch.from_numpy(bits).double() / 0.75


@pytest.mark.parametrize("source", ["generator", "v3", "seed", "mask"])
def test_dropout(source):
    torch.npu.manual_seed(9)
    packed, factors = dropout_mask(2 * 4 * 131 * 133, 9)
    options = {
        "generator": {},
        "v3": {"operator": torch_npu.npu_fusion_attention_v3},
        "seed": {"seed": 9},
        "mask": {"seed": 9, "dropout_mask": packed},
    }[source]

    def reference(q, k, v):
        return attend(q, k, v, 0.4, band(131, 133, -FAR, 2), factors=factors.view(2, 4, 131, 133))

    compare(
        reference, qkv(131, 133), keep_prob=0.75, atten_mask=COMPRESSED, sparse_mode=3, **options
    )


def test_dropout_with_variable_lengths():
    parts = dropout_mask(148, 3, 8)[1].split([24, 60, 64])
    factors = [part.view(4, rows, -1) for part, rows in zip(parts, [2, 3, 4], strict=True)]
    compare(
        each_sequence(factors=factors),
        packed_qkv(),
        "TND",
        keep_prob=0.75,
        seed=3,
        offset=8,
        **ENDS,
    )


def test_dropout_draws_from_the_generator_of_its_own_device():
    torch.npu.manual_seed_all(4)
    q = torch.ones(1, 1, 4, 8, device="npu:1")
    draws = [attention(t, t, t, 1, "BNSD", keep_prob=0.5)[4:6] for t in (q, q, q.to("npu:0"))]
    assert draws == [(4, 0), (4, 12), (4, 0)]
    assert torch.npu.current_device() == 0


@pytest.mark.parametrize("operator", [attention, torch_npu.npu_fusion_attention_v3])
def test_compiled_dropout_drops_the_same_scores_in_both_passes(operator):
    def run(q, k, v):
        return operator(q, k, v, 4, "BNSD", keep_prob=0.5)[0].sum()

    tensors, grads = to_npu(qkv()), []
    for function in run, torch.compile(run, backend="aot_eager"):
        torch.npu.manual_seed(1)
        grads.append(torch.autograd.grad(function(*tensors), tensors))
    torch.testing.assert_close(*grads)
