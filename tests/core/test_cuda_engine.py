"""What only the CUDA engine does. With NPU_EMULATOR_ENGINE=cuda, all other tests run on it too."""

import threading

import pytest
import torch
import torch.nn.functional as F

from torch_npu._chips.settings import settings
from torch_npu._core import native
from torch_npu.emulator.testing import assert_close

pytestmark = pytest.mark.skipif(settings().engine != "cuda", reason="needs the CUDA engine")


def keep_busy():
    x = torch.ones(4096, 4096, device="npu")
    for _ in range(20):
        x @ x


def test_tensors_lie_in_gpu_memory():
    x = torch.arange(4.0).npu()
    alias = native.engine_alias(x)
    assert alias.is_cuda and alias.data_ptr() == x.data_ptr()


def test_streams_and_events_are_the_cards():
    keep_busy()
    x, side = torch.zeros(1 << 20, device="npu"), torch.npu.Stream()
    F.silu(x + 1)
    torch.npu.synchronize()
    with torch.npu.stream(side):
        keep_busy()
        result = F.silu(x + 1)
        done = side.record_event()
    assert not done.query() and torch.npu.current_stream().query()
    torch.npu.current_stream().wait_event(done)
    assert_close(result, F.silu(torch.ones(1 << 20, dtype=torch.float64)))
    assert done.query()


def test_a_new_thread_can_launch_a_kernel():
    x = torch.randn(999).npu()
    expected, results = F.silu(x), []
    F.silu(x)  # leaves a cached block, so that the thread makes no other CUDA call
    thread = threading.Thread(target=lambda: results.append(F.silu(x)))
    thread.start()
    thread.join()
    assert torch.equal(results[0], expected)


def test_random_operators_leave_cudas_generator_alone():
    x = torch.ones(1000, device="npu")
    before, state = torch.cuda.get_rng_state(), torch.npu.get_rng_state()
    first, second = F.dropout(x), F.dropout(x)
    torch.npu.set_rng_state(state)
    assert torch.equal(F.dropout(x), first) and not torch.equal(first, second)
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_factorisations_give_lapacks_answer():
    a = torch.randn(6, 6)
    a = a + a.T
    out = torch.empty(0).npu(), torch.empty(0).npu()
    torch.linalg.eigh(a.npu(), out=out)
    for vectors in (torch.linalg.eigh(a.npu())[1], out[1]):
        assert torch.equal(vectors.cpu(), torch.linalg.eigh(a)[1])


def test_a_backward_on_cuda_tensors_explains_itself():
    with pytest.raises(RuntimeError, match="one accelerator in a process"):
        (torch.ones(2, device="cuda", requires_grad=True) * 2).sum().backward()
