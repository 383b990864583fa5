"""What `check` finds in collectives: garbage, missing waits, and ranks that disagree."""

import re
import time
import weakref

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import torch_npu
from distributed.ranks import backend_of, blank, group_of_all, needs_gloo, on_ranks
from emulator.check.planted.tensors import empty, half_filled, in_nz, rand
from emulator.check.watching import assert_clean, findings_of, garbage_found, only_finding

SUM, MAX, GATHER = dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.all_gather_into_tensor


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
        with group_of_all() as group:  # only a group made under a check compares its ranks
            model = wrap(nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).npu(), group)
            optimizer = torch.optim.AdamW(model.parameters())
            for _ in range(3):
                optimizer.zero_grad()
                (loss := model(rand(2, 4)).square().mean()).backward()
                optimizer.step()
            for value in [loss, *model.state_dict().values()]:
                value.cpu()

    def ddp(model, group):
        return nn.parallel.DistributedDataParallel(
            model, process_group=group, bucket_cap_mb=1e-5, find_unused_parameters=True
        )

    def ddp_with_hook(model, group):
        (model := ddp(model, group)).register_comm_hook(group, default_hooks.fp16_compress_hook)
        return model

    def fsdp1(model, group):
        policy = dist.fsdp.wrap.ModuleWrapPolicy([nn.Linear])
        return FullyShardedDataParallel(model, group, auto_wrap_policy=policy)

    def fsdp2(model, group):
        mesh = dist.DeviceMesh.from_group(group, "npu")
        return [fully_shard(part, mesh=mesh) for part in (model[0], model[2], model)][-1]

    for wrap in (ddp, ddp_with_hook, fsdp1, fsdp2):
        assert_clean(train, wrap)


def poll(work):
    while not work.is_completed():
        time.sleep(0.001)


@on_ranks(2)
def test_a_result_is_read_too_early(rank, size):
    def program(wait):
        work = dist.all_reduce(x := rand(4), async_op=True)
        wait(work, x)
        x.sin()  # here
        work.wait()

    def registered(work, x):
        torch._C._distributed_c10d._register_work(x, work)
        functional.wait_tensor(x)

    with group_of_all() as other:
        for wait in (
            lambda work, x: work.wait(),
            lambda work, x: work.get_future().wait(),
            lambda work, x: poll(work),
            lambda work, x: torch.npu.synchronize(),
            lambda work, x: dist.all_reduce(x),
            lambda work, x: dist.all_reduce(rand(1), async_op=True).wait(),
            lambda work, x: functional.all_reduce(rand(1), "sum", dist.group.WORLD).wait(),
            lambda work, x: dist.barrier(other),
            registered,
        ):
            assert_clean(program, wait)
        for no_wait in (
            lambda work, x: None,
            lambda work, x: torch.npu.current_stream().synchronize(),
            lambda work, x: dist.all_reduce(rand(1), group=other),
        ):
            finding = only_finding(program, "stream", "aten::sin", no_wait)
            assert finding.rule == "missing-wait" and "c10d::allreduce_" in finding.message


@on_ranks(2)
def test_what_may_be_touched_during_a_call(rank, size):
    def program(start, use):
        work = start(x := rand(3, 4))
        use(x)
        work.wait()

    def gather(x):
        return dist.all_gather_into_tensor(x[:2], x[2], async_op=True)

    def broadcast(x):
        return dist.broadcast(x, 0, async_op=True)

    def message(x):
        return (dist.irecv if rank else dist.isend)(x, 1 - rank)

    def batch(x):
        pairs = (dist.isend, x[0]), (dist.irecv, x[1])
        return dist.batch_isend_irecv([dist.P2POp(*pair, 1 - rank) for pair in pairs])[0]

    def on_another_group(x):
        dist.all_reduce(x, group=other)

    with group_of_all() as other:
        for number, (start, use, is_race) in enumerate(
            [
                (gather, lambda x: x[2].sin(), False),
                (gather, lambda x: x.view(-1).t().shape, False),
                (gather, lambda x: x[2].zero_(), True),
                (gather, lambda x: x[1].cpu(), True),
                (gather, on_another_group, True),
                (broadcast, torch.sin, rank == 1),
                (message, torch.sin, rank == 1),
                (message, torch.zero_, True),
                (batch, lambda x: (x[0].sin(), x[2].zero_()), False),
                (batch, lambda x: x[1].sin(), True),
            ]
        ):
            found = [finding.rule for finding in findings_of(program, start, use)]
            assert found == ["missing-wait"] * is_race, (number, found)


@on_ranks(2)
def test_a_check_keeps_no_tensor_alive(rank, size):
    def program():
        dist.all_reduce(x := rand(4), async_op=True).wait()
        storage = weakref.ref(x.untyped_storage())
        del x
        torch.npu.synchronize()
        rand(1)
        assert storage() is None

    assert_clean(program)


@on_ranks(2)
def test_synchronize_waits_for_collectives_and_receives(rank, size):
    for start, expected in (
        (lambda x: dist.all_reduce(x, async_op=True), 3),
        (lambda x: (dist.isend if rank else dist.irecv)(x, 1 - rank), 2),
    ):
        time.sleep(0.1 * rank)
        work = start(x := torch.full((4,), rank + 1.0).npu())
        torch.npu.synchronize()
        assert x.tolist() == [expected] * 4
        work.wait()


@needs_gloo
@on_ranks(2)
def test_ranks_that_disagree(rank, size):
    def either(first, second):
        return second if rank else first

    def in_group(call, *args):
        with group_of_all() as group:
            try:
                call(*args, group=group)  # here
            finally:
                dist.all_reduce(total := blank(1), group=group)  # it is still usable
                assert total.item() == 18

    rows, message = either([1, 1], [2, 1]), either(dist.send, dist.recv)
    for op, words, call, *args in [
        ("reduce_", r"float32\[\].*int64\[\]", dist.reduce, torch.tensor(either(1.0, 0)).npu(), 0),
        ("allreduce_", r"\[2\].*\[3\]", dist.all_reduce, blank(either(2, 3))),
        ("allreduce_", "SUM.*MAX", dist.all_reduce, blank(1), either(SUM, MAX)),
        ("allreduce_", "FRACTAL_NZ", dist.all_reduce, either(in_nz, torch.clone)(rand(16, 16))),
        ("broadcast_", "src=0.*src=1", dist.broadcast, blank(1), rank),
        (
            "alltoall_base_",
            r"Rank 1 sends float32\[2\], but rank 0 expects float32\[1\]",
            *(dist.all_to_all_single, blank(2), blank(sum(rows)), [1, 1], rows),
        ),
    ]:
        finding = only_finding(in_group, "constraint", f"c10d::{op}", call, *args)
        assert finding.rule == "ranks-disagree" and re.search(words, finding.message), finding

    found = findings_of(in_group, message, blank(either(4, 2)), 1 - rank)
    assert [(f.rule, f.op) for f in found] == either([], [("ranks-disagree", "c10d::recv_")])

    # HCCL sees no shapes, and no difference between these calls.
    for call, *args in [
        (dist.all_reduce, blank(either(2, 3), either(3, 2))),
        (dist.broadcast, blank(2, dtype=either(torch.bool, torch.uint8)), 0),
        (message, blank(either(1, 4), either(4, 1)), 1 - rank),
        (message, blank(0), 1 - rank),
        (dist.all_gather, [blank(1), blank(2)], blank(rank + 1)),
        (*either((dist.all_gather, [blank(2), blank(2)]), (GATHER, blank(4))), blank(2)),
        (dist.gather_object, rank, either([None, None], None), 0),
    ]:
        assert_clean(in_group, call, *args)


@on_ranks(2)
def test_a_group_compares_only_if_every_rank_is_checked(rank, size):
    def program():
        with group_of_all() as group:
            dist.all_reduce(total := blank(1), group=group)
            assert total.item() == 18

    assert_clean(program) if rank else program()
