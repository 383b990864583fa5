"""What HCCL refuses, how it treats private formats, and what the generic chip allows."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import chips
import torch_npu
from distributed.ranks import backend_of, blank, everyones, needs_gloo, on_ranks, same, sample
from torch_npu import Format, get_npu_format, npu_format_cast


def blocked(tensor, format=Format.FRACTAL_NZ):
    return npu_format_cast(tensor.npu(), format)


def gather_on_the_backend(rank, size):
    outputs = [[blank(2) for _ in range(size)]] if rank == 0 else []
    options = dist.GatherOptions()
    options.rootRank = 0
    backend_of().gather(outputs, [sample(rank, 2).npu()], options).wait()
    if rank == 0:
        same(outputs[0], everyones(size, 2))


@on_ranks(2)
def test_refusals_name_the_collective_and_leave_the_group_usable(rank, size):
    x, world = blank(4, 4), dist.group.WORLD
    flags = blank(2, dtype=torch.bool)
    refusals = {
        "all_reduce: Cannot use ReduceOp.BAND": lambda: dist.all_reduce(x.int(), ReduceOp.BAND),
        "reduce: Cannot use ReduceOp.BXOR": lambda: dist.reduce(x.int(), 0, ReduceOp.BXOR),
        "Unsupported data type.*float64": lambda: dist.all_reduce(blank(1, dtype=torch.float64)),
        "Unsupported data type.*bool": lambda: dist.reduce_scatter_tensor(flags[:1], flags),
        "Unsupported data type.*complex64": lambda: world.allreduce([x.to(torch.complex64)]),
        "needs a floating dtype": lambda: dist.all_reduce(x.int(), dist._make_nccl_premul_sum(2.0)),
        "broadcast: Tensors must be contiguous": lambda: dist.broadcast(x.T, 0),
        "send: Tensors must be contiguous": lambda: dist.send(x.T, 1 - rank),
        "non-overlapping and dense": lambda: dist.all_gather([x[:, 0], x[:, 1]], x[0]),
        "Tensors must be NPU and dense": lambda: dist.all_gather([x, x.cpu()], x),
        "identical type": lambda: dist.all_gather_into_tensor(x.half(), x[:2]),
        "storage_offset must be 0": lambda: dist.all_reduce(blocked(x)[1:]),
        "does not support recv": lambda: dist.recv(x),
        "does not support gather": lambda: gather_on_the_backend(rank, size),
        "0-dim": lambda: dist.all_to_all_single(x[0, 0], x[0, 1]),
        "does not divide equally": lambda: dist.all_to_all_single(x[:3], x[:3]),
        "do not share out 4 rows": lambda: dist.all_to_all_single(x, x, [1, 1], [2, 2]),
        "must have 32 elements": lambda: dist.all_gather_into_tensor(x, x),
        "3 tensors, for 2 ranks": lambda: dist.all_gather([x, x, x], x),
        "source is rank 2": lambda: world.broadcast(x, 2),
        "No backend type associated with device type cpu": lambda: dist.all_reduce(x.cpu()),
    }
    for message, call in refusals.items():
        with pytest.raises(RuntimeError, match=message):
            call()
    with mock.patch.dict(os.environ, TORCH_NPU_USE_COMPATIBLE_IMPL="1"):
        gather_on_the_backend(rank, size)


@on_ranks(2)
def test_private_formats(rank, size):
    data = everyones(size, 2, 3, 5, 7)
    for format in Format.FRACTAL_NZ, Format.NC1HWC0, Format.FRACTAL_Z:
        dist.all_reduce(total := blocked(data[rank], format))
        dist.broadcast(last := blocked(data[rank], format), 1)
        dist.all_gather_into_tensor(both := blocked(blank(4, 3, 5, 7), format), data[rank].npu())
        dist.all_gather(each := [blank(2, 3, 5, 7) for _ in data], blocked(data[rank], format))
        dist.reduce_scatter_tensor(part := blocked(blank(1, 3, 5, 7), format), total)
        same([total, last, both, *each], [data.sum(0), data[1], data.flatten(0, 1), *data])
        same(part[0], size * data.sum(0)[rank])
        assert {get_npu_format(x) for x in (total, last, both, part)} == {format}
    message = blocked(data[rank], [Format.FRACTAL_NZ, Format.NC1HWC0][rank])
    (dist.recv if rank else dist.send)(message, 1 - rank)
    same(message, data[0])


@on_ranks(2)
def test_a_reduction_covers_the_whole_private_storage(rank, size):
    x = blocked(sample(rank, 4, 4))
    dist.all_reduce(x[:1])
    same(x, everyones(size, 4, 4).sum(0))


@on_ranks(1, 2)
def test_the_generic_chip_lifts_the_limits(rank, size):
    with chips.chip("generic"):
        bits = torch.tensor([[12, 5], [10, 3]])
        for op, both in (ReduceOp.BAND, [8, 1]), (ReduceOp.BOR, [14, 7]), (ReduceOp.BXOR, [6, 6]):
            dist.all_reduce(x := bits[rank].npu(), op)
            same(x, torch.tensor(both) if size == 2 else bits[0])
        for dtype in torch.float64, torch.complex64:
            data = everyones(size, 3, dtype=dtype) * (1j if dtype.is_complex else 1)
            dist.group.WORLD.allreduce([x := data[rank].npu()]).wait()
            same(x, data.sum(0))
        data = everyones(size, 4, 4)
        expected = torch.cat([data[rank, :, :1], data.sum(0)[:, 1:]], 1)
        for x in data[rank].npu(), blocked(data[rank]):
            dist.all_reduce(x[:, 1:])
            same(x, expected)
        gather_on_the_backend(rank, size)


@needs_gloo
@on_ranks(2)
def test_the_generic_chip_has_tags_and_any_source(rank, size):
    with chips.chip("generic"):
        if rank:
            for work in [dist.isend(sample(tag, 8).npu(), 0, tag=tag) for tag in (1, 2)]:
                work.wait()
        else:
            dist.recv(second := blank(8), 1, tag=2)
            source = dist.recv(first := blank(8), tag=1)
            assert source == 1
            same([first, second], [sample(1, 8), sample(2, 8)])


def test_hccl_is_the_default_backend_for_npu():
    assert dist.is_hccl_available() and torch_npu.distributed.is_available()
    assert dist.get_default_backend_for_device("npu") == "hccl"
