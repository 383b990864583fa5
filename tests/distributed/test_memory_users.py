"""Random programs on memory that is shared, exported or in a collective, against a plain model.

Rank 0 runs them. Rank 1 joins each collective only when told to, so that it is certainly in flight
while its tensors are resized, replaced or dropped.
"""

import dataclasses
import gc
import pickle
import random
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed as dist

from distributed.ranks import group_of_all, needs_gloo, on_cuda, on_ranks, same
from torch_npu import Format, get_npu_format, npu_format_cast

ROWS = [16, 64, 1024]  # of 32 floats: two sizes that share pages with others, and one that does not
COLLECTIVES = ["all_reduce", "broadcast", "all_gather", "reduce_scatter", "irecv", "isend"]


@dataclasses.dataclass
class Storage:
    """The model: storages on the same memory hold the same CPU tensor."""

    values: torch.Tensor
    resizable: bool = True
    private: bool = False


@dataclasses.dataclass
class Handle:
    tensor: torch.Tensor
    storage: Storage


def start(kind, tensor):
    """Return the work, and a tensor that it writes beside this one, if any."""
    if kind == "all_gather":
        other = tensor.new_empty(2 * len(tensor), 32)
        return dist.all_gather_into_tensor(other, tensor, async_op=True), other
    if kind == "reduce_scatter":
        other = tensor.new_empty(len(tensor) // 2, 32)
        return dist.reduce_scatter_tensor(other, tensor, async_op=True), other
    if kind == "all_reduce":
        return dist.all_reduce(tensor, async_op=True), None
    if kind == "broadcast":
        return dist.broadcast(tensor, 1, async_op=True), None
    peer = 1 - dist.get_rank()
    return (dist.isend if (kind == "isend") == bool(peer) else dist.irecv)(tensor, peer), None


class Program:
    def __init__(self, seed, orders):
        self.random, self.orders = random.Random(seed), orders
        self.handles, self.arrays, self.trace = [], [], [f"seed {seed}"]

    def run(self, steps):
        for _ in range(steps):
            self.do(self.random.choice([self.write, self.collective, *self.moves()]))
            for handle in self.handles:
                assert torch.equal(handle.tensor.cpu(), handle.storage.values), self.trace
            assert all((array == values.numpy()).all() for array, values in self.arrays), self.trace

    def moves(self):
        uses = [self.view, self.export, self.slice_storage, self.to_numpy]
        changes = [self.grow, self.free_and_refill, self.replace_data, self.set_, self.drop]
        return [*uses, *changes] + ([] if on_cuda() else [self.send])  # a GPU cannot send to itself

    def do(self, step, handle=None):
        while len(self.handles) < 3:
            self.handles.append(self.new())
        handle = handle or self.random.choice(self.handles)
        self.trace.append(f"{step.__name__} {list(handle.tensor.shape)}")
        step(handle)
        # These take whatever memory has just been freed.
        self.handles += [self.new() for _ in range(self.random.randrange(2))]
        del self.handles[:-10]

    def new(self):
        values = torch.randint(0, 100, (self.random.choice(ROWS), 32)).float()
        private = self.random.random() < 0.25
        tensor = npu_format_cast(values.npu(), Format.FRACTAL_NZ if private else Format.ND)
        return Handle(tensor, Storage(values, private=private))

    def write(self, handle):
        row = self.random.randrange(len(handle.tensor))
        handle.tensor[row:] += 3
        handle.storage.values[row:] += 3

    def view(self, handle):
        self.handles.append(Handle(handle.tensor[:], handle.storage))

    def send(self, handle):
        address = handle.tensor.data_ptr()
        received = pickle.loads(ForkingPickler.dumps(handle.tensor))
        assert handle.tensor.data_ptr() == address
        assert get_npu_format(received) == get_npu_format(handle.tensor)
        self.handles.append(Handle(received, dataclasses.replace(handle.storage, resizable=True)))

    def export(self, handle):
        if not handle.storage.private:
            view = torch.from_dlpack(handle.tensor)
            self.handles.append(Handle(view, Storage(handle.storage.values, resizable=False)))

    def slice_storage(self, handle):
        part = handle.tensor.untyped_storage()[: handle.tensor.nbytes]
        if handle.storage.private:
            handle.storage.values, handle.storage.private = handle.storage.values.clone(), False
        view = handle.tensor.new_empty(0).set_(part, 0, handle.tensor.shape)
        self.handles.append(Handle(view, Storage(handle.storage.values, resizable=False)))

    def to_numpy(self, handle):
        self.arrays[:] = [*self.arrays[-2:], (handle.tensor.numpy(force=True), self.copy(handle))]

    def copy(self, handle):
        return handle.storage.values.clone()

    def resize(self, handle, nbytes):
        if handle.storage.resizable and not handle.storage.private:
            handle.tensor.untyped_storage().resize_(nbytes)
            handle.storage.values = self.copy(handle)
            return True
        with pytest.raises(RuntimeError, match="resiz"):
            handle.tensor.untyped_storage().resize_(nbytes)
        return False

    def grow(self, handle):
        self.resize(handle, 2 * handle.tensor.nbytes)

    def free_and_refill(self, handle):
        if self.resize(handle, 0):
            self.handles.append(self.new())
            self.resize(handle, handle.tensor.nbytes)
            handle.tensor.fill_(5)
            handle.storage.values.fill_(5)

    def replace_data(self, handle):
        other = self.new()
        handle.tensor.data, handle.storage = other.tensor, other.storage

    def set_(self, handle):
        other = self.new()
        handle.tensor.set_(other.tensor)
        handle.storage = other.storage

    def drop(self, handle):
        self.handles = [other for other in self.handles if other is not handle]

    def collective(self, handle):
        kind, memory = self.random.choice(COLLECTIVES), handle.storage.values
        self.trace.append(kind)
        # The call queues behind this one, so even a send of its tensor need not wait for it.
        gate = start("irecv" if kind == "irecv" else "all_reduce", torch.ones(1).npu())[0]
        work, other = start(kind, handle.tensor)
        for target in handle, handle, None:
            self.do(self.random.choice(self.moves()), target)
        dist.broadcast_object_list([(kind, memory.clone())], 0, self.orders)
        gate.wait()
        work.wait()
        if kind == "all_gather":
            same(other, torch.cat([memory, torch.ones_like(memory)]))
        elif kind == "reduce_scatter":
            same(other, memory[: len(other)] + 1)
        elif kind != "isend":
            memory.add_(1) if kind == "all_reduce" else memory.fill_(1)


def follow(orders):
    while dist.broadcast_object_list(order := [None], 0, orders) or order[0]:
        kind, memory = order[0]
        start("irecv" if kind == "irecv" else "all_reduce", torch.ones(1).npu())[0].wait()
        work, other = start(kind, ones := torch.ones_like(memory).npu())
        work.wait()
        if kind == "isend":
            same(ones, memory)
        elif kind == "all_gather":
            same(other[: len(memory)], memory)


@needs_gloo
@on_ranks(2)
def test_random_programs(rank, size):
    with group_of_all(backend="gloo") as orders:
        if rank == 1:
            return follow(orders)
        gc.collect()
        before = torch.npu.memory_allocated()
        for seed in range(40):
            Program(seed, orders).run(steps=40)
        dist.broadcast_object_list([None], 0, orders)
    gc.collect()
    assert torch.npu.memory_allocated() == before


@needs_gloo
@on_ranks(2)
def test_freed_memory_stops_counting_while_a_call_still_uses_it(rank, size):
    x = torch.ones(1 << 16).npu()
    before = torch.npu.memory_allocated()
    work = dist.all_reduce(x, async_op=True)
    x.untyped_storage().resize_(0)
    assert torch.npu.memory_allocated() < before - x.nbytes
    work.wait()
    assert work.result()[0] is x
    with pytest.raises(RuntimeError, match="its storage has been resized to 0"):
        dist.all_reduce(x, async_op=True)
    dist.barrier()


@pytest.mark.skipif(on_cuda(), reason="a GPU's memory needs no preparing to be shared")
@on_ranks(2)
def test_tensors_can_be_sent_while_data_arrives_in_them(rank, size):
    for count in [8, 1 << 20] * 15:
        x, neighbour = torch.ones(2, count).npu().unbind()
        work = dist.all_reduce(x, async_op=True)
        received = pickle.loads(ForkingPickler.dumps([neighbour, x]))
        work.wait()
        same(received, [torch.ones(count), torch.full([count], 2.0)])
