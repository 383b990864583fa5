"""Parallel training matches one process on the CPU, in float64."""

import copy

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from distributed import ranks
from distributed.ranks import on_ranks
from torch_npu.distributed.fsdp import fully_shard

BATCH = 8


def network(hidden=8):
    """The last layer has fewer rows than there are ranks."""
    torch.manual_seed(1)
    layers = nn.Linear(6, hidden), nn.GELU(), nn.Linear(hidden, 5), nn.Tanh(), nn.Linear(5, 1)
    return nn.Sequential(*layers)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def batch(step):
    data = torch.randn(BATCH, 7, generator=torch.Generator().manual_seed(step))
    return data[:, :6], data[:, 6:]


def train(model, move, steps=range(4), optimizer=None):
    optimizer = optimizer or sgd(model)
    for step in steps:
        inputs, targets = map(move, batch(step))
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return model


def share(rank, size):
    return lambda x: x.chunk(size)[rank].npu()


def check(state, untrained):
    expected = train(untrained.double(), torch.Tensor.double).state_dict()
    assert state.keys() == expected.keys()
    for name, value in state.items():
        value = value.full_tensor() if isinstance(value, DTensor) else value
        assert value.device.type == "npu"
        assert (value.cpu() - expected[name]).abs().max() <= 1e-5, name


def mesh_of(*shape, **options):
    return dist.init_device_mesh("npu", shape, **options)


@on_ranks(1, 2, 4)
def test_ddp_with_sync_batch_norm(rank, size):
    for hook in None, default_hooks.allreduce_hook:
        plain = network().insert(1, nn.BatchNorm1d(8))
        model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)).npu()
        model[0].weight.data += rank  # DDP starts from the weights of rank 0
        wrapped = DistributedDataParallel(
            model,
            device_ids=[torch.npu.current_device()],
            bucket_cap_mb=1e-4,
            find_unused_parameters=hook is None,
            gradient_as_bucket_view=hook is None,
        )
        if hook:
            wrapped.register_comm_hook(None, hook)
        train(wrapped, share(rank, size))
        check(model.state_dict(), plain)


@on_ranks(2, 4)
def test_fsdp1(rank, size):
    model = FullyShardedDataParallel(
        network(),
        auto_wrap_policy=dist.fsdp.wrap.ModuleWrapPolicy([nn.Linear]),
        device_id=torch.device("npu", torch.npu.current_device()),
    )
    check(train(model, share(rank, size)).state_dict(), network())


@on_ranks(2)
def test_an_overflow_on_one_rank_stops_the_step_on_all(rank, size):
    weight, scaler = nn.Parameter(torch.ones(2).npu()), ShardedGradScaler(init_scale=4.0)
    optimizer = torch.optim.SGD([weight], lr=1.0)
    for slope, expected in (torch.inf if rank else 1.0, 1.0), (3.0, -2.0):
        optimizer.zero_grad()
        scaler.scale((weight * slope).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert weight.tolist() == [expected] * 2 and scaler.get_scale() == 2.0


def sharded(model, mesh):
    for layer in model[::2]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@on_ranks(1, 2, 4)
def test_fsdp2_with_uneven_and_empty_shards(rank, size):
    model = train(sharded(network(7).npu(), mesh_of(size)), share(rank, size))
    assert len(model[4].weight.to_local()) == (rank == 0)
    check(model.state_dict(), network(7))


def split(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


@on_ranks(2, 4)
def test_tensor_parallelism(rank, size):
    model = split(network().npu(), mesh_of(size))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    check(train(model, torch.Tensor.npu, optimizer=optimizer).state_dict(), network())


@on_ranks(4)
def test_fsdp2_over_tensor_parallelism(rank, size):
    mesh = mesh_of(2, 2, mesh_dim_names=("data", "tensor"))
    model = sharded(split(network().npu(), mesh["tensor"]), mesh["data"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    check(train(model, share(rank // 2, 2), optimizer=optimizer).state_dict(), network())


@on_ranks(2)
def test_random_operators_differ_between_shards_but_not_between_replicas(rank, size):
    mesh = mesh_of(size)
    draws = (torch.rand_like, torch.Tensor.normal_, lambda x: nn.functional.dropout(x, 0.5))
    for draw in draws:
        for placement in Shard(0), Replicate():
            seen = []
            for _ in range(2):
                x = draw(distribute_tensor(torch.ones(8, 64).npu(), mesh, [placement])).to_local()
                dist.all_gather(parts := [torch.empty_like(x) for _ in range(size)], x)
                assert torch.equal(*parts) == placement.is_replicate()
                seen.append(x)
            assert not torch.equal(*seen)


@on_ranks(2)
def test_pipeline_stages(rank, size):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

    for schedule_class in ScheduleGPipe, Schedule1F1B:
        part = (network()[2:] if rank else network()[:2]).npu()
        stage = PipelineStage(part, rank, size, torch.device("npu", torch.npu.current_device()))
        schedule, optimizer = schedule_class(stage, 4, loss_fn=nn.functional.mse_loss), sgd(part)
        for step in range(4):
            inputs, targets = (x.npu() for x in batch(step))
            optimizer.zero_grad()
            schedule.step(target=targets) if rank else schedule.step(inputs)
            optimizer.step()
        dist.all_gather_object(states := [None] * size, part.cpu().state_dict())
        check({name: x.npu() for name, x in (states[0] | states[1]).items()}, network())


def train_and_save(rank, size, folder):
    model = sharded(network(7).npu(), mesh_of(size))
    train(model, share(rank, size), range(2), optimizer := sgd(model))
    weights, momenta = get_state_dict(model, optimizer)
    checkpoint.save({"weights": weights, "momenta": momenta}, checkpoint_id=folder)


def load_and_train(rank, size, folder):
    model = sharded(network(7).npu(), mesh_of(size))
    weights, momenta = get_state_dict(model, optimizer := sgd(model))
    checkpoint.load({"weights": weights, "momenta": momenta}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=momenta)
    check(train(model, share(rank, size), range(2, 4), optimizer).state_dict(), network(7))


def test_a_checkpoint_from_two_ranks_resumes_on_four(tmp_path):
    ranks.run(2, train_and_save, tmp_path)
    ranks.run(4, load_and_train, tmp_path)
