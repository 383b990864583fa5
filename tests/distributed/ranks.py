"""Runs a test's body on every rank of a job. Ranks are kept between tests, until one fails."""

import atexit
import contextlib
import functools
import importlib
import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from multiprocessing import connection
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from torch_npu._chips.settings import settings
from torch_npu.emulator.testing import assert_close

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
PATIENCE = timedelta(seconds=120)
_PRELOADED = [__name__, "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"]
_jobs = {}


class Job:
    def __init__(self, size, **init):
        """`init` goes to `init_process_group`. With `bind=True`, so does the device."""
        # Forking saves each rank its imports, but they may start CUDA.
        context = multiprocessing.get_context("spawn" if on_cuda() else "forkserver")
        if not on_cuda():
            context.set_forkserver_preload(_PRELOADED)
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            args = (theirs, rank, size, f"{self.folder.name}/store", init)
            self.processes.append(context.Process(target=_serve, args=args, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()
        atexit.register(self.stop)

    def run(self, body, *args, may_die=()):
        """Call `body(rank, size, *args)` on every rank, and raise the first failure."""
        module = f"distributed.{Path(body.__code__.co_filename).stem}"
        for pipe in self.pipes:
            pipe.send((module, body.__name__, args))
        waiting = {pipe: rank for rank, pipe in enumerate(self.pipes) if rank not in may_die}
        while waiting:
            ready = connection.wait(waiting, 3 * PATIENCE.total_seconds())
            assert ready, f"ranks {list(waiting.values())} hang"
            rank = waiting.pop(ready[0])
            try:
                failure = ready[0].recv()
            except (EOFError, ConnectionError):
                failure = "the process died"
            if failure:
                pytest.fail(f"rank {rank}: {failure}", pytrace=False)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def on_cuda():
    return settings().engine == "cuda"


needs_gloo = pytest.mark.skipif(
    on_cuda() and torch.cuda.device_count() > 1,
    reason="NCCL has no tags, and its watchdog ends the process at a fault",
)


def _serve(pipe, rank, size, store, init):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    device = torch.device("npu", rank % torch.npu.device_count())
    torch.npu.set_device(device)
    init = {"backend": "hccl", "timeout": PATIENCE} | init
    if init.pop("bind", False):
        init["device_id"] = device
    dist.init_process_group(store=dist.FileStore(store, size), rank=rank, world_size=size, **init)
    while True:
        module, name, args = pipe.recv()
        try:
            body = getattr(importlib.import_module(module), name)
            torch.manual_seed(0)
            getattr(body, "body", body)(rank, size, *args)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


def run(size, body, *args):
    """Run on the shared job of this size."""
    job = _jobs.pop(size, None) or Job(size)
    try:
        job.run(body, *args)
    except BaseException:
        job.stop()
        raise
    _jobs[size] = job


def on_ranks(*sizes, may_die=(), **init):
    """Make a test of `body(rank, size)`. With any keyword, it gets ranks of its own."""

    def decorate(body):
        @pytest.mark.parametrize("size", sizes)
        def test(size):
            if not (may_die or init):
                return run(size, body)
            job = Job(size, **init)
            try:
                job.run(body, may_die=may_die)
            finally:
                job.stop()

        functools.update_wrapper(test, body)
        test.body = vars(test).pop("__wrapped__")
        return test

    return decorate


def sample(rank, *shape, dtype=torch.float32):
    """What `rank` contributes. Any rank can compute it, and small sums of it are exact."""
    generator = torch.Generator().manual_seed(rank)
    values = torch.randint(0, 2 if dtype == torch.bool else 4, shape, generator=generator)
    return values.to(dtype)


def everyones(size, *shape, dtype=torch.float32):
    return torch.stack([sample(rank, *shape, dtype=dtype) for rank in range(size)])


def blank(*shape, dtype=torch.float32):
    return torch.full(shape, 9).to(dtype).npu()


def same(actual, expected):
    """An npu tensor, or a list of them, holds the expected values."""
    if not isinstance(actual, torch.Tensor):
        for pair in zip(actual, expected, strict=True):
            same(*pair)
        return
    assert actual.device.type == "npu"
    assert_close(actual.cpu(), expected)


@contextlib.contextmanager
def group_of_all(**options):
    group = dist.new_group(**{"timeout": PATIENCE} | options)
    yield group
    dist.destroy_process_group(group)


def backend_of(group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device("npu"))
