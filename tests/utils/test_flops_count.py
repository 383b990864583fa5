import pytest
import torch
import torch.nn.functional as F

import torch_npu


@pytest.fixture
def counter():
    counter = torch_npu.utils.FlopsCounter()
    counter.start()
    yield counter
    counter.stop()


def ones(*shape):
    return torch.ones(shape, device="npu", dtype=torch.half, requires_grad=True)


def fused(layout, query, key, **options):
    inputs = ones(*query), ones(*key), ones(*key)
    return torch_npu.npu_fusion_attention(*inputs, 4, layout, **options)[0]


ATTENTION = 2 * 4 * 8 * 6 * (16 + 16)  # batch, heads, queries, keys and the two head sizes
PACKED = {"actual_seq_qlen": [8, 16], "actual_seq_kvlen": [6, 12]}


@pytest.mark.parametrize(
    ("compute", "flops"),
    [
        (lambda: ones(2, 3) @ ones(3, 5), 2 * 2 * 3 * 5),
        (lambda: ones(7, 2, 3) @ ones(7, 3, 5), 2 * 7 * 2 * 3 * 5),
        (lambda: F.linear(ones(7, 2, 3), ones(5, 3), ones(5)), 2 * 14 * 3 * 5),
        (lambda: F.conv2d(ones(2, 3, 6, 6), ones(5, 3, 3, 3)), 2 * 2 * 5 * 16 * 27),
        (lambda: fused("BNSD", (2, 4, 8, 16), (2, 2, 6, 16)), ATTENTION),
        (lambda: fused("SBH", (8, 2, 64), (6, 2, 32)), ATTENTION),
        (lambda: fused("TND", (16, 4, 16), (12, 4, 16), **PACKED), ATTENTION),
        (
            lambda: F.scaled_dot_product_attention(ones(2, 4, 8, 16), *ones(2, 2, 4, 6, 16)),
            ATTENTION,
        ),
    ],
)
def test_a_backward_costs_twice_its_forward(counter, compute, flops):
    result = compute()
    assert counter.get_flops() == [flops, flops]
    result.sum().backward()
    assert counter.get_flops() == [3 * flops, 3 * flops]


def test_pausing_stopping_and_the_host(counter):
    x = ones(2, 2)
    counter.pause(), x @ x, counter.resume(), x @ x[0], x.cpu() @ x.cpu()
    assert torch_npu.utils.FlopsCounter().get_flops() == [8, 24]
    counter.stop(), x @ x
    assert counter.get_flops() == [0, 0]
