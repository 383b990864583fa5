"""The stand-ins in `torch.ops._C_ascend`, against float64."""

import gc
import mmap
import re
import weakref

import pytest
import torch

import torch_npu._stand_ins.vllm_ascend  # noqa: F401
from ops.harness import check
from torch_npu.emulator import stand_ins
from torch_npu.emulator.testing import assert_close
from torch_npu.npu import _state

ops = torch.ops._C_ascend
ADAPTERS = [2, 2, -1, 0, 0, 0]
BY_TOKEN = [torch.tensor(ADAPTERS)]
BY_SEQUENCE = [torch.tensor([2, 1, -1, 0]), torch.tensor([2, 0, 1, 3])]


@pytest.mark.parametrize(("kind", "indices"), [("bgmv", BY_TOKEN), ("sgmv", BY_SEQUENCE)])
def test_lora(kind, indices):
    def shrink(x, weight, *rest):
        *_, y, scale = rest
        for row, adapter in enumerate(ADAPTERS):
            if adapter >= 0:
                y[row] = scale * weight[adapter, 0] @ x[row]

    def expand(x, weight, *rest):
        *_, y, offset, size = rest
        for row, adapter in enumerate(ADAPTERS):
            if adapter >= 0:
                y[row, offset : offset + size] += weight[adapter] @ x[row]
        return y

    x, a, b = torch.randn(6, 16).half(), torch.randn(3, 1, 4, 16).half(), torch.randn(3, 8, 4)
    low = torch.randn(6, 4)
    check(getattr(ops, f"{kind}_shrink"), shrink, x, a, *indices, low, 0.5, terms=16, opcheck=True)
    check(getattr(ops, f"{kind}_expand"), expand, low, b.half(), *indices, x, 5, 8, terms=4)


def test_a_view_of_pinned_memory(monkeypatch):
    host = torch.arange(8).pin_memory()[1::2]
    assert ops.get_npu_view_from_cpu_tensor(host) is None
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", "pinned_mem_register:True")
    assert ops.get_npu_view_from_cpu_tensor(torch.ones(2)) is None
    booked = torch.npu.memory_allocated()
    view, alive = ops.get_npu_view_from_cpu_tensor(host), weakref.ref(host)
    assert view.is_npu and view.stride() == (2,) and torch.npu.memory_allocated() <= booked
    host += 10
    del host
    assert view.tolist() == [11, 13, 15, 17] and alive() is not None
    with pytest.raises(RuntimeError, match="CPU tensor"):
        ops.get_npu_view_from_cpu_tensor(view)
    del view
    gc.collect()
    assert alive() is None


def normalised(x, gamma):
    rstd = (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
    return x * rstd * gamma, rstd


@pytest.mark.parametrize("has_beta", [False, True])
def test_add_rms_norm_bias(has_beta):
    def reference(x1, x2, gamma, beta, epsilon):
        y, rstd = normalised(x1 + x2, gamma)
        return y + beta if has_beta else y, rstd, x1 + x2

    x1, x2, gamma, beta = (torch.randn(shape).half() for shape in ((3, 32), (3, 32), 32, 32))
    beta = beta if has_beta else None
    check(ops.npu_add_rms_norm_bias, reference, x1, x2, gamma, beta, 1e-5, terms=32, opcheck=True)
    assert "_C_ascend::npu_add_rms_norm_bias" in stand_ins.used()


def test_gemma_rms_norm():
    x, gamma = torch.randn(3, 32).half(), torch.randn(32).half()
    check(ops.npu_gemma_rms_norm, lambda x, g, _: normalised(x, 1 + g), x, gamma, 1e-5, terms=32)


def test_each_replay_prints(capsys):
    x, graph = torch.zeros(1).npu(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        ops.device_print("x is")
        ops.device_print_tensor(x.add_(1))
    assert not capsys.readouterr().out
    graph.replay()
    graph.replay()
    assert re.findall(r"x is\ntensor\(\[(.)", capsys.readouterr().out) == ["1", "2"]


def test_physical_ids(monkeypatch):
    monkeypatch.setattr(_state, "_device_ids", [3, 5])
    assert ops.get_physical_device_id(1) == 5
    with pytest.raises(RuntimeError, match="no device 2"):
        ops.get_physical_device_id(2)


def assert_quantised(results, wanted):
    whole, scale = results[0].cpu(), results[1].cpu()
    assert_close(scale, wanted.abs().amax(1) / 127, terms=64)
    assert whole.dtype == torch.int8 and (whole - wanted / scale[:, None]).abs().max() < 0.501


@pytest.mark.parametrize("limit", [0.0, 1.5])
def test_dequant_swiglu_quant(limit):
    x = torch.randint(-100, 100, (3, 128), dtype=torch.int32)
    columns, rows = torch.rand(128) / 4, torch.rand(3, 1)
    gate, up = (x.double() * columns * rows).chunk(2, 1)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    results = ops.npu_dequant_swiglu_quant(
        x.npu(), weight_scale=columns.npu(), activation_scale=rows.npu(), activate_left=True,
        quant_mode=1, swiglu_mode=1, clamp_limit=limit,
    )  # fmt: skip
    assert_quantised(results, gate * gate.sigmoid() * up)


def test_grouped_matmul_swiglu_quant():
    x, weight = (torch.randint(-9, 9, shape, dtype=torch.int8) for shape in ((3, 64), (2, 64, 128)))
    columns, rows, experts = torch.rand(2, 128) / 99, torch.rand(3), [0, 1, 1]
    sums = (x.double()[:, None] @ weight.double()[experts])[:, 0]
    gate, up = (sums * columns[experts] * rows[:, None]).chunk(2, 1)
    blocks = weight.view(2, 4, 16, 4, 32).permute(0, 3, 1, 2, 4).contiguous()
    arguments = [t.npu() for t in (x, blocks, columns, rows, torch.tensor([1, 3]))]
    results = ops.grouped_matmul_swiglu_quant_weight_nz(*arguments)
    assert_quantised(results, gate * gate.sigmoid() * up)
    with pytest.raises(NotImplementedError, match="swiglu_limit"):
        ops.grouped_matmul_swiglu_quant_weight_nz(*arguments, swiglu_limit=7.0)


def test_the_rows_of_a_ranks_tokens():
    def reference(tokens, *bounds):
        table = [10, 11, 12, None, None, 20, 21]
        rows = [table.index(token) if token in table else 0 for token in tokens.tolist()]
        return torch.tensor(rows), torch.tensor([token not in table for token in tokens.tolist()])

    check(ops.get_masked_input_and_mask, reference, torch.arange(24), 10, 13, 2, 20, 22)


@pytest.mark.parametrize(("norm_type", "renorm"), [(0, 0), (0, 1), (1, 1)])
def test_moe_gating_top_k(norm_type, renorm):
    def reference(x, bias_opt, **options):
        scores = x.sigmoid() if norm_type else x.softmax(1)
        groups = (scores + bias_opt).view(5, 2, 4)
        best = groups.topk(2).values.sum(2).argmax(1)
        chosen = groups[range(5), best].topk(3).indices + 4 * best[:, None]
        weights = scores.gather(1, chosen)
        return 2.5 * weights / (weights.sum(1, keepdim=True) if renorm else 1), chosen.int(), ...

    check(
        ops.moe_gating_top_k, reference, torch.randn(5, 8), k=3, k_group=1, group_count=2,
        group_select_mode=1, renorm=renorm, norm_type=norm_type, out_flag=False,
        routed_scaling_factor=2.5, eps=1e-20, bias_opt=torch.randn(8), terms=8,
    )  # fmt: skip


def test_moe_init_routing():
    x, experts = torch.randn(3, 16).half(), torch.tensor([[3, 1], [0, 2], [1, 2]]).int()
    rows, places, counts, _ = ops.npu_moe_init_routing_custom(
        x.npu(), experts.npu(), active_num=6, expert_num=4, expert_tokens_num_type=1,
        expert_tokens_num_flag=True, active_expert_range=[1, 3],
    )  # fmt: skip
    assert torch.equal(rows[:4].cpu(), x[[0, 2, 1, 2]])
    assert places.tolist() == [-1, 0, -1, 2, 1, 3] and counts.tolist() == [2, 2]


def test_registering_host_memory():
    tensor = torch.frombuffer(mmap.mmap(-1, 8192), dtype=torch.uint8)
    ops.register_pinned_host_mmap(tensor)
    assert tensor.is_pinned()
    with pytest.raises(RuntimeError, match="registered already"):
        ops.register_pinned_host_mmap(tensor)
    ops.unregister_pinned_host_mmap(tensor)
    assert not tensor.is_pinned()
    with pytest.raises(RuntimeError, match="not registered"):
        ops.unregister_pinned_host_mmap(tensor)
