"""hccl beside Gloo on CPU tensors, between this process and a second rank on loopback."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from benchmarks.timing import Row, best_times, check


def run(cores: set[int]) -> Iterator[Row]:
    """The other rank and Gloo's threads must not inherit this thread's single core."""
    bound = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    os.environ.pop("OMP_PROC_BIND", None)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([sys.executable, "-m", __name__, folder]) as peer,
    ):
        try:
            yield _all_reduce(0, folder)
        except BaseException:
            peer.kill()
            raise
        finally:
            os.sched_setaffinity(0, bound)


def _all_reduce(rank: int, folder: str) -> Row:
    dist.init_process_group(
        "cpu:gloo,npu:hccl", f"file://{folder}/store", timedelta(minutes=2), 2, rank
    )
    values = torch.rand(64 << 18, generator=torch.Generator().manual_seed(rank))
    tensors = {"npu": values.to(f"npu:{rank}"), "gloo": values}
    contenders = {name: functools.partial(dist.all_reduce, x) for name, x in tensors.items()}
    seconds = best_times(contenders, rounds=15, seconds=0)  # both ranks take as many turns
    check("all_reduce", tensors["npu"], tensors["gloo"])
    dist.destroy_process_group()
    return Row("all_reduce of 64 MB on 2 ranks", seconds)


if __name__ == "__main__":
    _all_reduce(1, sys.argv[1])
