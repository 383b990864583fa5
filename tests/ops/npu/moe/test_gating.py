import contextlib

import pytest
import torch

import chips
import torch_npu
from ops.harness import FLOATS, check
from ops.npu.quantised import refused

gate = torch_npu.npu_moe_gating_top_k


def best(values, k):
    return sorted(range(len(values)), key=lambda i: -values[i])[:k]


def softmax_gate(x, finished=None, k=1, renorm=0, output_softmax=False):
    experts = torch.tensor([best(row, k) for row in x.flatten(0, -2).tolist()])
    experts = experts.view(*x.shape[:-1], k)
    weights = x.gather(-1, experts).exp()
    weights = weights / (weights if renorm else x.exp()).sum(-1, keepdim=True)
    if finished is not None:
        experts[finished] = x.shape[-1]
    return weights, experts, x.softmax(-1) if output_softmax and not renorm else x.new_zeros(0)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rows", [(6,), (2, 3)])
def test_top_k_softmax(dtype, rows):
    def reference(*arguments):
        positions = [[row + 6 * choice for choice in range(3)] for row in range(6)]
        return *softmax_gate(*arguments)[:2], torch.tensor(positions).view(*rows, 3)

    x, finished = torch.randn(*rows, 9, dtype=dtype), torch.rand(rows) < 0.3
    once = dtype == torch.float32 and len(rows) == 2
    check(torch_npu.npu_moe_gating_top_k_softmax, reference, x, finished, 3, opcheck=once)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("renorm", "output_softmax"), [(0, False), (0, True), (1, True)])
def test_top_k_softmax_v2(dtype, renorm, output_softmax):
    x = torch.randint(-3, 3, (2, 3, 9)).to(dtype)  # with many ties
    options = {"k": 4, "renorm": renorm, "output_softmax": output_softmax}
    once = dtype == torch.float32 and renorm == 1
    check(torch_npu.npu_moe_gating_top_k_softmax_v2, softmax_gate, x, **options, opcheck=once)


def gated(
    x, k, bias=None, input_ids=None, tid2eid=None, k_group=1, group_count=1, group_select_mode=0,
    renorm=0, norm_type=0, routed_scaling_factor=1.0,
):  # fmt: skip
    scores = [x.softmax(1), 1 / (1 + (-x).exp()), (1 + x.exp()).log() ** 0.5][norm_type]
    size, experts = x.shape[1] // group_count, []
    for row in (scores if bias is None else scores + bias).tolist():
        groups = [sorted(row[start : start + size]) for start in range(0, len(row), size)]
        kept = best([sum(group[-1 - group_select_mode :]) for group in groups], k_group)
        experts.append([e for e in best(row, len(row)) if e // size in kept][:k])
    experts = torch.tensor(experts) if tid2eid is None else tid2eid[input_ids]
    weights = scores.gather(1, experts)
    if norm_type or renorm:
        weights = weights / weights.sum(1, keepdim=True)
    return weights * routed_scaling_factor, experts, scores


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("norm_type", "renorm"), [(0, 0), (0, 1), (1, 0), (2, 0)])
@pytest.mark.parametrize("mode", [0, 1])
def test_top_k_in_groups(dtype, norm_type, renorm, mode):
    x, bias = torch.randn(7, 24, dtype=dtype, requires_grad=True), torch.randn(24, dtype=dtype) / 8
    options = {"k_group": 2, "group_count": 4, "group_select_mode": mode, "renorm": renorm}
    options |= {"bias": bias, "norm_type": norm_type, "routed_scaling_factor": 2.5}
    # Only the sigmoid has a gradient on the chip.
    with contextlib.nullcontext() if norm_type == 1 else chips.chip("generic"):
        once = dtype == torch.float32 and norm_type == mode == 1
        y, experts, scores = check(gate, gated, x, 5, **options, opcheck=once)
    assert (y.dtype, experts.dtype, scores.dtype) == (dtype, torch.int32, torch.float32)


def test_top_k_from_a_table():
    options = {"input_ids": torch.tensor([4, 0, 4]), "tid2eid": torch.randint(8, (5, 2))}
    check(gate, gated, torch.randn(3, 8), 2, **options)


def test_bad_arguments():
    x = torch.randn(2, 12)
    refused("bias has dtype float16, but it must be float32", gate, x, 1, bias=x[0].half())
    refused("group_count is 5", gate, x, 1, group_count=5)
    refused("k is 4, but it must be from 1 to 3", gate, x, 4, group_count=4)
    refused("experts is 2049", gate, torch.ones(1, 2049), 1)
    refused("input_ids and tid2eid go together", gate, x, 1, input_ids=torch.arange(2))
    refused("k is 13", torch_npu.npu_moe_gating_top_k_softmax, x, None, 13)
    refused("finished has shape (12,)", torch_npu.npu_moe_gating_top_k_softmax, x, x[0] > 0)
    with pytest.raises(RuntimeError, match="backward: norm_type is 0, but it must be 1"):
        gate(x.npu().requires_grad_(), 2)[0].sum().backward()
