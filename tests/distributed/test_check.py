"""`check` follows a rank's uninitialised memory through collectives, into its own results."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import torch_npu
from distributed.ranks import backend_of, on_ranks
from emulator.check.planted import empty, half_filled, in_nz, rand
from emulator.check.watching import garbage_found


def collectives(rank, size, wait):
    """Each takes (2, 4) values, and returns the part of the result that they went into."""

    def around(x):
        return [x if other == rank else rand(2, 4) for other in range(size)]

    def slots():
        return [empty(2, 4) for _ in range(size)]

    def run(function, result, *args, **options):
        work = function(result, *args, **options, async_op=wait)
        if wait:
            work.wait()
        return result

    def from_each_root(function, make):
        return [run(function, *make(root == rank), root) for root in range(size)][rank]

    return {
        "all_reduce": lambda x: run(dist.all_reduce, x),
        "all_reduce in NZ": lambda x: run(dist.all_reduce, in_nz(x)),
        "reduce": lambda x: from_each_root(dist.reduce, lambda is_root: [x.clone()]),
        "broadcast": lambda x: from_each_root(
            dist.broadcast, lambda is_root: [x if is_root else empty(2, 4)]
        ),
        "scatter": lambda x: from_each_root(
            dist.scatter, lambda is_root: [empty(2, 4), around(x) if is_root else None]
        ),
        "all_gather": lambda x: run(dist.all_gather, slots(), x)[rank],
        "all_gather_into_tensor": lambda x: run(
            dist.all_gather_into_tensor, empty(size * 2, 4), x
        ).chunk(size)[rank],
        "reduce_scatter": lambda x: run(dist.reduce_scatter, empty(2, 4), around(x)),
        "reduce_scatter_tensor": lambda x: run(
            dist.reduce_scatter_tensor, empty(2, 4), torch.cat(around(x))
        ),
        "all_to_all": lambda x: run(dist.all_to_all, slots(), around(x))[rank],
        "all_to_all_single": lambda x: run(
            dist.all_to_all_single, empty(size * 2, 4), torch.cat(around(x)), [2] * size, [2] * size
        ).chunk(size)[rank],
    }


def first_rows(collective, rows):
    return collective(half_filled(2, 4))[:rows]


@on_ranks(2)
def test_garbage_comes_out_where_it_went_in(rank, size):
    for wait in (False, True):
        for name, collective in collectives(rank, size, wait).items():
            assert garbage_found(first_rows, collective, 2), (name, wait)
            assert not garbage_found(first_rows, collective, 1), (name, wait)


@on_ranks(2)
def test_received_zeros_are_values(rank, size):
    """They are what the program's garbage is, so no comparison could show the write."""

    def program(rows):
        x = empty(3, 4, dtype=torch.int32)
        x[rank] = 0
        for sender in range(size):
            (dist.send if sender == rank else dist.recv)(x[sender], 1 - rank)
        return x[:rows]

    assert not garbage_found(program, 2)
    assert garbage_found(program, 3)


@on_ranks(2)
def test_objects_are_padded_with_garbage_that_nobody_reads(rank, size):
    objects = [None] * size
    assert not garbage_found(dist.all_gather_object, objects, "x" * 100 * rank)
    assert objects == ["", "x" * 100]


@on_ranks(2)
def test_an_operator_that_communicates_is_not_run_again(rank, size):
    """Only one rank has garbage, and would wait for the other for ever."""

    def program():
        x = (half_filled if rank else rand)(4, 32, dtype=torch.half)
        name = backend_of().get_hccl_comm_name(rank)
        return torch_npu.npu_mm_all_reduce_base(x, rand(32, 8).half(), name)[:2]

    assert not garbage_found(program)
    dist.all_reduce(total := torch.ones(1).npu())
    assert total.item() == size


@on_ranks(2)
def test_parallel_training_is_clean(rank, size):
    def train(wrap):
        model = wrap(nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).npu())
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            (loss := model(rand(2, 4)).square().mean()).backward()
            optimizer.step()
        return loss

    for wrap in (nn.parallel.DistributedDataParallel, fully_shard):
        assert not garbage_found(train, wrap)
