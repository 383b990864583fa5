"""Ways to make groups, and to launch a job."""

import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from distributed.ranks import (
    LOOPBACK,
    backend_of,
    blank,
    everyones,
    group_of_all,
    on_cuda,
    on_ranks,
    same,
    sample,
)
from torch_npu._C._distributed_c10d import ProcessGroupHCCL
from torch_npu._patches import distributed as patches
from torch_npu.testing import common_distributed


def check_sum(rank, members, group=None):
    dist.all_reduce(x := sample(rank, 3).npu(), group=group)
    same(x, everyones(4, 3)[members].sum(0))


def check_ddp():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).npu())
    model(blank(1, 2)).backward()
    same(model.module.weight.grad, torch.full((1, 2), 9.0))
    dist.barrier()


@on_ranks(1, 2)
def test_the_transport_follows_the_engine(rank, size):
    own_gpus = on_cuda() and size <= torch.cuda.device_count()
    assert backend_of()._communicator.transport.backend.name() == ("nccl" if own_gpus else "gloo")


@on_ranks(4)
def test_sub_groups(rank, size):
    pair = [rank % 2, rank % 2 + 2]
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    check_sum(rank, pair, group)
    dist.broadcast(x := sample(rank, 3).npu(), pair[1], group)
    same(x, sample(pair[1], 3))
    (dist.send if rank < 2 else dist.recv)(x := sample(rank, 3).npu(), (rank + 2) % 4, group)
    same(x, sample(pair[0], 3))
    dist.destroy_process_group(group)
    with pytest.raises(dist.DistBackendError, match="destroyed"):
        group.allreduce([x])


@on_ranks(2)
def test_options(rank, size):
    options = ProcessGroupHCCL.Options()
    options.hccl_config = {"hccl_buffer_size": 300}
    with group_of_all(pg_options=options) as group:
        backend = backend_of(group)
        assert isinstance(backend, ProcessGroupHCCL) and backend.name() == "hccl"
        assert backend.options.hccl_config == {"hccl_buffer_size": 300}
        assert backend.options.global_ranks_in_group == [0, 1]
        assert backend.get_hccl_comm_name(rank) != backend_of().get_hccl_comm_name(rank)
        check_sum(rank, [0, 1], group)
        assert backend._get_sequence_number_for_group() == 1


@on_ranks(4, bind=True)
def test_a_bound_device_and_a_mesh_that_splits_the_group(rank, size):
    for _ in range(2):
        mesh = dist.init_device_mesh("npu", (2, 2), mesh_dim_names=("rows", "columns"))
        check_sum(rank, [rank % 2, rank % 2 + 2], mesh.get_group("rows"))
        check_sum(rank, [rank // 2 * 2, rank // 2 * 2 + 1], mesh.get_group("columns"))
        patches._divide_meshes_without_splitting()  # which only some versions get otherwise
    group = dist.new_group([1, 2])
    if rank in (1, 2):
        check_sum(rank, [1, 2], group)
    dist.barrier(device_ids=[torch.npu.current_device()])
    dist.destroy_process_group()


@on_ranks(2, backend="cpu:gloo,npu:hccl")
def test_gloo_for_the_cpu_beside_hccl(rank, size):
    check_sum(rank, [0, 1])
    dist.all_reduce(x := sample(rank, 3))
    assert torch.equal(x, everyones(size, 3).sum(0))
    dist.all_gather_object(ranks := [None] * size, rank)
    assert ranks == [0, 1]
    check_ddp()


@on_ranks(1, backend=None)
def test_the_default_backend_and_the_fake_one(rank, size):
    assert dist.get_backend_config() == "npu:hccl"
    check_ddp()

    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    dist.all_gather_into_tensor(gathered := blank(8, 2), sample(0, 2).npu())
    same(gathered[0], sample(0, 2))


def test_the_vendors_test_helpers(monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)

    class Case:
        world_size, rank = 1, 0
        destroy_pg = staticmethod(dist.destroy_process_group)

        @common_distributed.skipIfUnsupportMultiNPU(1)
        @common_distributed.with_comms
        def run(self):
            self.backend = dist.get_backend()
            check_sum(0, [0])

        @common_distributed.skipIfUnsupportMultiNPU(65)
        def too_large(self):
            raise AssertionError

    case = Case()
    with tempfile.TemporaryDirectory() as folder:
        case.file_name = f"{folder}/store"
        case.run()
    assert case.backend == "hccl" and not dist.is_initialized()
    with pytest.raises(unittest.SkipTest, match="NPU_EMULATOR_DEVICES"):
        case.too_large()
    with pytest.raises(RuntimeError, match="at least 65"):
        common_distributed.init_pg(world_size=65)


def test_torchrun():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = subprocess.run(
        [*command, Path(__file__).with_name("launched.py")],
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert job.returncode == 0, job.stderr
    assert all(f"rank {rank} of 2 is done" in job.stdout for rank in range(2))
