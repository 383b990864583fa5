"""Ctrl-C on a rank whose peer has not made the call."""

import contextlib
import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist

from distributed.ranks import LOOPBACK, blank, group_of_all, needs_gloo, on_ranks, same
from processes import finish, start_python

pytestmark = needs_gloo


@contextlib.contextmanager
def ctrl_c_soon(handler=signal.default_int_handler):
    outer = signal.signal(signal.SIGINT, handler)
    timer = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    try:
        yield timer
    finally:
        timer.join()
        signal.signal(signal.SIGINT, outer)


@on_ranks(2, backend="hccl")
def test_every_kind_of_wait_ends(rank, size):
    def backward(group):
        model(blank(1, 2)).sum().backward()

    calls = [
        lambda group: dist.barrier(group),
        lambda group: dist.reduce_scatter_tensor(blank(1), blank(2), group=group),
        lambda group: dist.recv(blank(1), 1, group),
        backward,  # this waits for a future
    ]
    for call in calls:
        with group_of_all() as group:
            model = torch.nn.parallel.DistributedDataParallel(
                torch.nn.Linear(2, 2).npu(), process_group=group
            )
            if rank == 0:
                with pytest.raises(KeyboardInterrupt), ctrl_c_soon():
                    call(group)
            dist.barrier()


@on_ranks(2, backend="hccl")
def test_what_is_left_of_the_group(rank, size):
    x = blank(3)
    if rank == 0:
        work = dist.all_reduce(x, async_op=True)
        with pytest.raises(KeyboardInterrupt), ctrl_c_soon():
            work.wait()
    with group_of_all() as group:
        (work if rank == 0 else dist.all_reduce(x, async_op=True)).wait()
        same(x, torch.full([3], 18.0))
        if rank == 0:
            with pytest.raises(KeyboardInterrupt), ctrl_c_soon():
                dist.all_reduce(x, group=group)
            with pytest.raises(dist.DistBackendError, match="all_reduce was interrupted"):
                dist.barrier(group)
        dist.barrier()


@on_ranks(2)
def test_a_handler_that_returns_lets_the_call_go_on(rank, size):
    x = blank(3)
    with group_of_all(backend="gloo") as side:
        if rank == 0:
            with ctrl_c_soon(lambda *_: dist.barrier(side)):
                dist.all_reduce(x)
        else:
            dist.barrier(side)
            dist.all_reduce(x)
    same(x, torch.full([3], 18.0))


@pytest.mark.parametrize("call", ["dist.all_reduce(x)", "dist.recv(x, 1)"])
def test_the_process_cleans_up_and_exits(call, tmp_path):
    code = f"""
        import os, signal, threading, torch, torch_npu, torch.distributed as dist
        signal.signal(signal.SIGINT, signal.default_int_handler)
        rank, x = int(os.environ["RANK"]), torch.ones(2).npu()
        dist.init_process_group("hccl", "file://{tmp_path}/store", rank=rank, world_size=2)
        if rank == 1:
            signal.pause()
        dist.isend(x, 1)
        try:
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            {call}
        except KeyboardInterrupt:
            dist.destroy_process_group()
            print("interrupted")
    """
    peer = start_python(code, RANK=1, **LOOPBACK)
    try:
        output = finish(start_python(code, RANK=0, **LOOPBACK), timeout=180)[0]
        assert output.splitlines()[-1] == "interrupted"  # some releases of Gloo print a greeting
    finally:
        peer.kill()
        peer.communicate()
