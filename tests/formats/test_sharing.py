"""Memory that is sent to another process stays where it is."""

import os
import pickle
import resource
import signal
import threading
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch

from launches import cpu_engine_only
from processes import run_python, start_python
from torch_npu import Format, get_npu_format, npu_format_cast
from torch_npu._core import native

pytestmark = cpu_engine_only
each_size = pytest.mark.parametrize("count", [4, 1 << 18], ids=["small", "large"])


def sent(value):
    return pickle.loads(ForkingPickler.dumps(value))


def own_segments():
    """The resident bytes of each segment that this process made."""
    torch.npu.empty_cache()
    names, *rows = map(str.split, Path("/proc/sysvipc/shm").read_text().splitlines())
    segments = [dict(zip(names, row, strict=True)) for row in rows]
    return {s["shmid"]: int(s["rss"]) for s in segments if int(s["cpid"]) == os.getpid()}


@pytest.mark.parametrize("count", [4096, 1 << 20, 9 << 20])
def test_another_threads_writes_all_land(count):
    for _ in range(max(2, (1 << 17) // count)):
        x, writing, done = torch.zeros(count).npu(), threading.Event(), threading.Event()
        writes = []

        def write(x=x, writing=writing, done=done, writes=writes):
            while not done.is_set():
                writing.set()
                writes.append(x.add_(1))

        thread = threading.Thread(target=write)
        thread.start()
        writing.wait()
        received = sent(x)
        done.set()
        thread.join()
        assert x.min().item() == received.max().item() == len(writes)


@each_size
def test_a_graph_and_an_export_still_see_the_tensor(count):
    x, graph = torch.zeros(count).npu(), torch.npu.NPUGraph()
    exported, address = torch.from_dlpack(x), x.data_ptr()
    with torch.npu.graph(graph):
        x.add_(2)
    received = sent(x)
    graph.replay()
    assert x.data_ptr() == address
    assert exported.eq(2).all() and received.eq(2).all()


def test_a_private_format_is_shared_too():
    x = npu_format_cast(torch.zeros(5, 20).npu(), Format.FRACTAL_NZ, customize_dtype=3)
    row = sent(sent(x)[2])
    row += 1
    assert get_npu_format(row) == Format.FRACTAL_NZ
    assert x.sum(1).tolist() == [0, 0, 20, 0, 0]


def test_memory_that_another_library_lent_is_shared_from_a_copy():
    x = native.adopt(torch.arange(4.0), 0)
    sent(x).mul_(2)
    assert x.tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize(("count", "tensors"), [(4, 5000), (1 << 14, 700)])
def test_many_tensors_in_flight_take_no_file_descriptors(count, tensors):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        queue = [ForkingPickler.dumps(torch.full([count], i).npu()) for i in range(tensors)]
        received = [pickle.loads(message) for message in queue]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [int(tensor[-1]) for tensor in received] == list(range(tensors))


@each_size
def test_memory_lasts_as_long_as_it_can_be_reached(count):
    before = own_segments().keys()
    message = ForkingPickler.dumps(torch.ones(count).npu())
    torch.npu.empty_cache()
    received = pickle.loads(message)
    others = [torch.zeros(count).npu() for _ in range(8)]
    assert received.eq(1).all() and pickle.loads(message).eq(1).all()
    del received, others
    if count > 4:  # a small tensor may have neighbours that live on
        assert own_segments().keys() <= before
        with pytest.raises(RuntimeError, match="memory of this npu tensor is gone"):
            pickle.loads(message)


def test_unwritten_pages_cost_nothing_to_send():
    before = own_segments()
    x = torch.empty(100 << 20, dtype=torch.uint8, device="npu")
    x[-1] = 7
    assert sent(x)[-1] == 7
    assert 0 < sum(size for name, size in own_segments().items() if name not in before) <= 4 << 20


def test_a_receiver_can_outlive_the_sender_and_pass_the_tensor_on():
    code = """
        import signal, torch, torch_npu
        from multiprocessing.reduction import ForkingPickler
        print(ForkingPickler.dumps(torch.arange(3.0).npu()).hex(), flush=True)
        signal.pause()
    """
    with start_python(code) as sender:
        try:
            x = pickle.loads(bytes.fromhex(sender.stdout.readline()))
        finally:
            sender.kill()
    code = "import os, pickle, torch_npu; pickle.loads(bytes.fromhex(os.environ['SENT'])).add_(5)"
    run_python(code, SENT=ForkingPickler.dumps(x).hex())
    assert x.tolist() == [5, 6, 7]


def test_a_real_fault_still_reaches_its_handler():
    code = """
        import ctypes, faulthandler, mmap, resource, numpy, torch, torch_npu
        from multiprocessing.reduction import ForkingPickler
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable()
        ForkingPickler.dumps(torch.ones(1).npu())
        read_only = numpy.frombuffer(mmap.mmap(-1, 8, prot=mmap.PROT_READ))
        ctypes.memset(read_only.ctypes.data, 1, 1)
    """
    process = start_python(code, ASAN_OPTIONS="handle_segv=0:detect_leaks=0")
    assert "Fatal Python error: Segmentation fault" in process.communicate(timeout=300)[1]
    assert process.returncode == -signal.SIGSEGV
