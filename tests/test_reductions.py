"""What vLLM and SGLang do with `torch_npu.multiprocessing.reductions`."""

import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import torch_npu
from processes import run_python
from torch_npu._chips.settings import settings
from torch_npu.multiprocessing import reductions


def test_another_process_rebuilds_views_from_plain_arguments_on_a_device_of_its_choice():
    weight = torch_npu.npu_format_cast(torch.zeros(3, 20, device="npu"), 29)
    event = torch.npu.Event(interprocess=True)
    sent = [torch.multiprocessing.reductions.reduce_tensor(v) for v in (weight[1], weight[2])]
    assert {function for function, _ in sent} == {reductions.rebuild_npu_tensor}
    code = f"""
        import pickle, torch, torch_npu
        from torch_npu.multiprocessing.reductions import rebuild_npu_tensor
        event = pickle.loads({bytes(ForkingPickler.dumps(event))!r})
        event.wait()
        arguments = pickle.loads({pickle.dumps([arguments for _, arguments in sent])!r})
        a, b = (rebuild_npu_tensor(*given[:6], 1, *given[7:]) for given in arguments)
        a.fill_(7)
        torch.npu.synchronize(1)
        print(a.device, torch_npu.get_npu_format(b), a.untyped_storage() is b.untyped_storage())
        print(event.query(), event.ipc_handle() == {event.ipc_handle()!r})
    """
    assert run_python(code).split() == ["npu:1", "FRACTAL_NZ", "True", "True", "True"]
    assert weight[:, 0].tolist() == [0, 7, 0]


@pytest.mark.skipif(settings().engine != "cpu", reason="CUDA cannot receive its own memory")
def test_pickling_goes_through_a_replaced_rebuild_function(monkeypatch):
    monkeypatch.setattr(reductions, "rebuild_npu_tensor", on_second_device)
    sent = torch.nn.Parameter(torch.ones(2, device="npu"))
    received, on_host = pickle.loads(ForkingPickler.dumps((sent, torch.ones(1))))
    assert type(received) is torch.nn.Parameter and received.requires_grad
    assert (str(received.device), received.tolist(), on_host.is_cpu) == ("npu:1", [1, 1], True)


def on_second_device(*arguments, rebuild=reductions.rebuild_npu_tensor):
    return rebuild(*arguments[:6], 1, *arguments[7:])


def test_only_an_interprocess_event_can_be_sent():
    with pytest.raises(RuntimeError, match="interprocess=True"):
        ForkingPickler.dumps(torch.npu.Event())
    with pytest.raises(RuntimeError, match="bytes of an ipc_handle"):
        reductions.rebuild_npu_event(0, b"")
