"""Collectives and messages in a graph, and behind a stream that waits."""

import torch
import torch.distributed as dist

from distributed.ranks import blank, everyones, on_ranks, same, sample
from npu.graphs.capturing import capture


@on_ranks(2)
def test_a_replay_communicates_again(rank, size):
    x, gathered = blank(4), blank(size * 4)

    def work():
        total = x * 2
        dist.all_reduce(total, async_op=True).wait()
        dist.all_gather_into_tensor(gathered, x)
        return total + 1

    graph, total = capture(work)
    same(gathered, torch.full((size * 4,), 9.0))
    for step in range(2):
        x.copy_(sample(rank, 4) + step)
        graph.replay()
        same(total, (everyones(size, 4) + step).sum(0) * 2 + 1)
        same(gathered, everyones(size, 4).flatten() + step)


@on_ranks(2)
def test_a_replay_passes_messages_again(rank, size):
    x, single, batched, peer = blank(4), blank(4), blank(4), 1 - rank

    def work():
        works = [dist.isend(x + 1, peer), dist.irecv(single, peer)]
        batch = [dist.P2POp(dist.irecv, batched, peer), dist.P2POp(dist.isend, x + 2, peer)]
        for each in works + dist.batch_isend_irecv(batch):
            each.wait()

    graph, _ = capture(work)
    for step in range(2):
        x.copy_(sample(rank, 4) + step)
        graph.replay()
        same([single, batched], [sample(peer, 4) + step + 1, sample(peer, 4) + step + 2])


@on_ranks(2)
def test_one_rank_s_collective_may_be_behind_a_wait(rank, size):
    x, event = sample(rank, 4).npu(), torch.npu.ExternalEvent()
    if rank == 0:
        event.wait()
    x.mul_(3)
    dist.all_reduce(x)
    event.record(torch.npu.Stream())
    same(x, everyones(size, 4).sum(0) * 3)
