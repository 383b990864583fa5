"""One test for each patch to PyTorch. Deep copies are in formats/test_serialization.py."""

import threading

import torch

from processes import finish, start_python


def test_backward_runs_on_the_calling_thread():
    seen, x = [], torch.ones(2).npu().requires_grad_()
    x.register_hook(lambda _: seen.append(threading.get_ident()))
    (x * 2).sum().backward()
    assert seen == [threading.get_ident()]


def test_a_process_can_fork_after_a_backward_and_prints_and_exits_without_warnings():
    code = """
        import os, warnings, torch, torch_npu
        warnings.filterwarnings("ignore", ".*is multi-threaded")  # Python's, for any library's
        torch.set_num_threads(1)

        def backward(device):
            torch.ones(2, device=device, requires_grad=True).sum().backward()

        backward("cpu")
        if (child := os.fork()) == 0:
            backward("cpu")
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        backward("npu")
        assert repr(torch.tensor([0.5], device="npu")) == "tensor([0.5000], device='npu:0')"
        names = [open(f"/proc/self/task/{t}/comm").read() for t in os.listdir("/proc/self/task")]
        assert not any("autograd" in name for name in names), names
    """
    process = start_python(code, NPU_EMULATOR_ENGINE="cpu", CUDA_VISIBLE_DEVICES="")
    assert finish(process) == ("", "")


def test_the_devices_that_a_backward_would_reach():
    from torch_npu._patches import _leaf_devices

    on_npu, on_cpu = (torch.ones(2, device=d, requires_grad=True) for d in ("npu", "cpu"))
    loss = (on_npu.cpu() * on_cpu).sum()
    assert _leaf_devices([loss]) == {"npu", "cpu"}
    assert _leaf_devices([torch.autograd.graph.get_gradient_edge(on_npu * 2)]) == {"npu"}
