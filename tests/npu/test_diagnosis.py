"""The sync debug mode, and stopping and restarting a device."""

import warnings

import pytest
import torch

from npu.graphs.capturing import capture
from torch_npu.npu import _recovery


@pytest.fixture(autouse=True)
def _switches_off(clean_device):
    yield
    torch.npu.set_sync_debug_mode("default")
    torch.npu.restart_device(1)
    _recovery.set_npu_tensor_unsafe_check_flag(False)


SYNCHRONISING = {
    "item": lambda x: x[0].item(),
    "to the host": lambda x: x.cpu(),
    "from the host": lambda x: x.copy_(torch.ones(4)),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "equal": lambda x: torch.equal(x, x + 1),
    "stream": lambda x: torch.npu.current_stream().synchronize(),
}


@pytest.mark.parametrize("call", SYNCHRONISING.values(), ids=SYNCHRONISING)
def test_a_synchronisation_warns_or_raises(call):
    x = torch.ones(4, device="npu")
    torch.npu.set_sync_debug_mode("warn")
    with pytest.warns(UserWarning, match="called a synchronizing NPU operation"):
        call(x)
    torch.npu.set_sync_debug_mode(2)
    assert torch.npu.get_sync_debug_mode() == 2
    with pytest.raises(RuntimeError, match="called a synchronizing NPU operation"):
        call(x)


def test_a_training_step_and_the_exempt_waits_raise_no_alarm():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).npu()
    optimizer, batch = torch.optim.AdamW(layer.parameters()), torch.randn(2, 3, 16).pin_memory()
    labels, before = torch.tensor([1, 2]).npu(), layer.linear1.weight.detach().clone()
    torch.npu.set_sync_debug_mode("error")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scores = layer(batch.npu(non_blocking=True)).sum(1)
        torch.nn.functional.cross_entropy(scores, labels).backward()
        torch.nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
        optimizer.step()
        scores.detach().to("npu:0")
        torch.npu._sleep(1)
        torch.npu.current_stream().record_event().synchronize()
        torch.npu.synchronize()
    torch.npu.set_sync_debug_mode(0)
    assert not torch.equal(before, layer.linear1.weight)


@pytest.mark.parametrize("mode", ["loud", 3, -1, 1.0])
def test_an_unknown_mode_is_refused(mode):
    with pytest.raises(RuntimeError, match="invalid value of debug_mode"):
        torch.npu.set_sync_debug_mode(mode)


def test_a_stopped_device_refuses_work_until_it_is_restarted():
    x = torch.ones(2, device="npu")
    graph, _ = capture(lambda: x.add_(1))
    assert torch.npu.stop_device(1) == 0
    for call in x.neg, x.cpu, graph.replay, torch.npu.synchronize:
        with pytest.raises(RuntimeError, match="FORCE STOP"):
            call()
    assert torch.ones(1, device="npu:0").item() == 1
    if not torch.npu.check_uce_in_memory(1):
        torch.npu.restart_device(1)
    assert x.tolist() == [1, 1]


def test_after_a_rebuild_old_tensors_are_refused_until_they_are_filled():
    old, other = torch.ones(2, device="npu"), torch.ones(2, device="npu:0")
    torch.npu.restart_device(1, rebuild_all_resources=True, disable_tensor_unsafe_check=True)
    assert _recovery.check_npu_tensor_is_safe(old)
    torch.npu.restart_device(1, rebuild_all_resources=True)
    assert not _recovery.check_npu_storage_is_safe(old.untyped_storage())
    for call in old.neg, old.cpu:
        with pytest.raises(RuntimeError, match="unsafe data in the input tensor"):
            call()
    old.copy_(other * 5)
    assert (old + torch.ones(2, device="npu")).tolist() == [6, 6]
