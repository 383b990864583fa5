"""Every call moves the right values. A group of one rank takes NCCL on the CUDA engine."""

import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional
from torch.distributed import ReduceOp

import torch_npu
from distributed.ranks import backend_of, blank, everyones, on_ranks, same, sample

REDUCED = (torch.int8, torch.int16, torch.int32, torch.int64)
REDUCED += (torch.float16, torch.bfloat16, torch.float32)
MOVED = (*REDUCED, torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
MOVED += (torch.float64, torch.float8_e4m3fn, torch.float8_e5m2)
FORMULAS = [
    (ReduceOp.SUM, lambda x: x.sum(0)),
    (ReduceOp.PRODUCT, lambda x: x.prod(0)),
    (ReduceOp.MIN, lambda x: x.amin(0)),
    (ReduceOp.MAX, lambda x: x.amax(0)),
    (ReduceOp.AVG, lambda x: x.mean(0)),
]


@on_ranks(1, 2, 4)
def test_reductions(rank, size):
    for dtype in (*REDUCED, torch.uint8):
        for op, formula in FORMULAS:
            own = sample(rank, size, 3, dtype=dtype)
            expected = formula(everyones(size, size, 3, dtype=dtype).double()).to(dtype)
            dist.all_reduce(x := own.npu(), op)
            same(x, expected)
            dist.reduce(x := own.npu(), size - 1, op)
            same(x, expected if rank == size - 1 else own)
            if dtype in REDUCED:
                dist.reduce_scatter_tensor(part := blank(1, 3, dtype=dtype), x := own.npu(), op)
                same([part[0], x], [expected[rank], own])
                dist.reduce_scatter(part := blank(3, dtype=dtype), list(x), op)
                same(part, expected[rank])


@on_ranks(1, 2)
def test_reductions_of_bools_negative_means_and_premultiplied_sums(rank, size):
    flags = everyones(size, 9, dtype=torch.bool)
    for op, expected in (ReduceOp.SUM, flags.any(0)), (ReduceOp.MIN, flags.all(0)):
        dist.all_reduce(x := flags[rank].npu(), op)
        same(x, expected)
    dist.all_reduce(x := torch.tensor(-3 * (rank == 0)).npu(), ReduceOp.AVG)
    same(x, torch.tensor(int(-3 / size)))
    for factor in 0.25, torch.tensor([0.25]).npu():
        op = torch_npu.distributed._make_hccl_premul_sum(factor)
        dist.all_reduce(x := sample(rank, size).npu(), op)
        same(x, expected := everyones(size, size).sum(0) / 4)
        dist.reduce_scatter_tensor(part := blank(1), x := sample(rank, size).npu(), op)
        same([part[0], x], [expected[rank], sample(rank, size)])


@on_ranks(1, 2, 4)
def test_moving_every_dtype(rank, size):
    root = size - 1

    def check(actual, expected):
        actual = actual if isinstance(actual, torch.Tensor) else torch.stack(actual)
        same(actual.view(torch.uint8), expected.contiguous().view(torch.uint8))

    for dtype in MOVED:
        data = everyones(size, size, 3, dtype=dtype)
        own = data[rank].npu()
        dist.broadcast(x := data[rank].npu(), root)
        check(x, data[root])
        dist.all_gather_into_tensor(out := blank(size, size, 3, dtype=dtype), own)
        check(out, data)
        dist.all_gather(list(out := blank(size, size, 3, dtype=dtype)), own)
        check(out, data)
        dist.all_to_all_single(out := blank(size, 3, dtype=dtype), own)
        check(out, data[:, rank])
        dist.all_to_all(list(out := blank(size, 3, dtype=dtype)), list(own))
        check(out, data[:, rank])
        dist.scatter(out := blank(3, dtype=dtype), list(own) if rank == root else None, root)
        check(out, data[root, rank])
        check(own, data[rank])


@on_ranks(1, 2, 4)
def test_uneven_and_empty_shares(rank, size):
    chooser = random.Random(size)
    for _ in range(8):
        table = [[chooser.randrange(3) for _ in range(size)] for _ in range(size)]
        rows = table[0]
        shares = [sample(r, n, 2) for r, n in enumerate(rows)]
        dist.all_gather(outs := [blank(n, 2) for n in rows], shares[rank].npu())
        same(outs, shares)
        out = blank(sum(rows), 2)
        torch_npu.distributed.all_gather_into_tensor_uneven(out, shares[rank].npu(), rows)
        same(out, torch.cat(shares))

        data = everyones(size, sum(rows), 2)
        dist.reduce_scatter(out := blank(rows[rank], 2), list(data[rank].npu().split(rows)))
        same(out, data.sum(0).split(rows)[rank])
        torch_npu.distributed.reduce_scatter_tensor_uneven(
            out, data[rank].npu(), rows, ReduceOp.MAX, async_op=True
        ).wait()
        same(out, data.amax(0).split(rows)[rank])

        sent = [sample(r, sum(table[r]), 2).split(table[r]) for r in range(size)]
        arriving = [parts[rank] for parts in sent]
        counts = [len(part) for part in arriving]
        out = blank(sum(counts), 2)
        dist.all_to_all_single(out, torch.cat(sent[rank]).npu(), counts, table[rank])
        same(out, torch.cat(arriving))
        dist.all_to_all(outs := [blank(n, 2) for n in counts], [p.npu() for p in sent[rank]])
        same(outs, arriving)
    dist.all_reduce(blank(0))
    dist.broadcast(blank(0, 3), 0)


@on_ranks(1, 2)
def test_in_place_forms_parameters_and_inference_tensors(rank, size):
    data = everyones(size, size, 3)
    out = blank(size, size, 3)
    out[rank] = data[rank].npu()
    dist.all_gather_into_tensor(out, out[rank])
    same(out, data)
    x = data[rank].npu()
    dist.reduce_scatter_tensor(x[rank], x)
    same(x[rank], data.sum(0)[rank])
    dist.all_to_all_single(x := data[rank].npu(), x)
    same(x, data[:, rank])
    dist.broadcast(weight := torch.nn.Parameter(data[rank].npu()), 0)
    same(weight.detach(), data[0])
    with torch.inference_mode():
        x = torch_npu.npu_format_cast(data[rank].npu(), torch_npu.Format.FRACTAL_NZ)
        dist.all_to_all_single(x, data[rank].npu(), async_op=True).wait()
        same(x, data[:, rank])


@on_ranks(1, 2, 4)
def test_coalesced_forms(rank, size):
    datas = [everyones(size, size, n) for n in (1, 5)]
    for device in None, torch.device("npu", torch.npu.current_device()):
        xs = [data[rank].npu() for data in datas]
        with dist._coalescing_manager(device=device):
            gathered = [blank(*data.shape) for data in datas]
            for out, x in zip(gathered, xs, strict=True):
                dist.all_gather_into_tensor(out, x)
        same(gathered, datas)
        with dist._coalescing_manager(device=device, async_ops=True) as manager:
            parts = [blank(data.shape[2]) for data in datas]
            for out, x in zip(parts, xs, strict=True):
                dist.reduce_scatter_tensor(out, x)
        manager.wait()
        same(parts, [data.sum(0)[rank] for data in datas])
        with dist._coalescing_manager(device=device):
            for x in xs:
                dist.all_reduce(x)
        same(xs, [data.sum(0) for data in datas])


@on_ranks(1, 2, 4)
def test_objects_and_gather(rank, size):
    things = [{"rank": r, "text": "x" * 100 * r} for r in range(size)]
    dist.all_gather_object(got := [None] * size, things[rank])
    assert got == things
    dist.broadcast_object_list(got := [things[rank]], size - 1)
    assert got == things[-1:]
    dist.scatter_object_list(got := [None], things if rank == 0 else None)
    assert got == [things[rank]]
    dist.gather_object(things[rank], got := [None] * size if rank == 0 else None)
    assert got == (things if rank == 0 else None)
    if rank:
        dist.gather(sample(rank, rank + 1).npu())
        dist.send_object_list([things[rank]], 0)
        return
    with pytest.warns(UserWarning, match="HCCL doesn't support gather"):
        dist.gather(sample(0, 1).npu(), outs := [blank(r + 1) for r in range(size)])
    same(outs, [sample(r, r + 1) for r in range(size)])
    for peer in range(1, size):
        assert dist.recv_object_list(got := [None], peer) == peer
        assert got == [things[peer]]


@on_ranks(1, 2, 4)
def test_functional_collectives(rank, size):
    data, world = everyones(size, size, 3), dist.group.WORLD
    x = data[rank].npu()
    same(functional.all_reduce(x, "avg", world).wait(), data.mean(0))
    same(functional.broadcast(x, size - 1, world).wait(), data[-1])
    same(functional.all_gather_tensor(x, 0, world).wait(), data.flatten(0, 1))
    same(functional.reduce_scatter_tensor(x, "sum", 0, world).wait()[0], data.sum(0)[rank])
    same(functional.all_to_all_single(x, None, None, world).wait(), data[:, rank])
    totals = functional.all_reduce_coalesced([x, x[0]], "sum", world)
    same([total.wait() for total in totals], [data.sum(0), data.sum(0)[0]])
    gathered = functional.all_gather_tensor_autograd(x.requires_grad_(), 0, world)
    (gathered * (rank + 1)).sum().backward()
    same(x.grad + 0, torch.full((size, 3), size * (size + 1) / 2))
    gathered = torch.distributed.nn.functional._all_gather_base(blank(size * size, 3), x)
    same(torch.autograd.grad((gathered * (rank + 1)).sum(), x)[0], (x.grad + 0).cpu())


@on_ranks(1, 2, 4)
def test_futures_hold_npu_tensors_and_calls_keep_their_order(rank, size):
    x = sample(rank, 1000).npu()
    works = [dist.all_reduce(x, op, async_op=True) for op in (ReduceOp.AVG, ReduceOp.SUM)]
    total = everyones(size, 1000).sum(0)

    def add_up_again(future):  # as PowerSGD's hook does
        return dist.all_reduce(future.value()[0] * 2, async_op=True).get_future().wait()[0]

    same(works[1].get_future().then(add_up_again).wait(), 2 * size * total)
    assert all(work.is_completed() for work in works)
    same(works[1].get_future().value(), [total])
    assert works[1].result()[0].data_ptr() == x.data_ptr()
    dist.barrier(async_op=True).wait()


@on_ranks(1, 2)
def test_a_side_stream(rank, size):
    with torch.npu.stream(torch.npu.Stream()):
        x = sample(rank, 512, 512).npu()
        work = dist.all_reduce(y := x @ x, async_op=True)
    work.wait()
    data = everyones(size, 512, 512)
    same(y + 1, (data @ data).sum(0) + 1)


@on_ranks(2)
def test_asynchronous_calls_return_before_the_peer_arrives(rank, size):
    x = sample(rank, 4).npu()
    if rank == 1:
        dist.recv(blank(1), 0)
    work = dist.all_reduce(x, async_op=True)
    if rank == 0:
        if backend_of()._communicator.transport.blocks_host:
            assert not work.is_completed() and not work.get_future().done()
        dist.send(blank(1), 1)
    work.wait()
    same(x, everyones(size, 4).sum(0))


@on_ranks(1, 2, 4)
def test_a_batch_round_a_ring(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    got = [blank(3), blank(2, 2), blank(0)]
    ops = [dist.P2POp(dist.irecv, x, before) for x in got]
    ops += [dist.P2POp(dist.isend, sample(rank, *x.shape).npu(), after) for x in got]
    (work,) = dist.batch_isend_irecv(ops)
    work.wait()
    same(got, [sample(before, *x.shape) for x in got])
    pair = [sample(rank, 5).npu(), blank(5)]
    backend_of().batch_isend_irecv(["isend", "irecv"], pair, [before, after]).wait()
    same(pair[1], sample(after, 5))


@on_ranks(2)
def test_messages_arrive_in_order_whatever_their_tags(rank, size):
    if rank == 0:
        works = [dist.isend(sample(tag, 8).npu(), 1, tag=tag) for tag in (1, 2)]
    else:
        works = [dist.irecv(blank(8), 0, tag=tag) for tag in (2, 1)]
    same([work.get_future().wait()[0] for work in works], [sample(1, 8), sample(2, 8)])


@on_ranks(2)
def test_ten_thousand_mixed_asynchronous_calls(rank, size):
    groups = [dist.group.WORLD, dist.new_group()]
    chooser, data = random.Random(0), everyones(size, size, 4)
    own = data[rank].npu()

    def start(kind, group, step):
        x, options = own + step, {"group": group, "async_op": True}
        if kind == 0:
            return dist.all_reduce(x, ReduceOp.AVG, **options), x, data.mean(0)
        if kind == 1:
            return dist.broadcast(x, step % size, **options), x, data[step % size]
        if kind == 2:
            out = x.new_empty(data.shape)
            return dist.all_gather_into_tensor(out, x, **options), out, data
        if kind == 3:
            out = x.new_empty(4)
            work = dist.reduce_scatter_tensor(out, x, ReduceOp.MAX, **options)
            return work, out, data.amax(0)[rank]
        if kind == 4:
            out = torch.empty_like(x)
            return dist.all_to_all_single(out, x, **options), out, data[:, rank]
        call = dist.isend if rank == step % size else dist.irecv
        return call(x, 1 - rank, group), x, data[step % size]

    for first in range(0, 10_000, 200):
        steps = range(first, first + 200)
        calls = [(s, *start(chooser.randrange(6), chooser.choice(groups), s)) for s in steps]
        random.Random(first + rank).shuffle(calls)
        for step, work, result, expected in calls:
            work.wait()
            assert torch.equal(result.cpu(), expected + step), step
    dist.destroy_process_group(groups[1])
