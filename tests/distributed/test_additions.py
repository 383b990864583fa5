"""The vendor's pipelines, context parallelism, launcher and the like."""

import copy
import socket

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import ScheduleGPipe, SplitPoint, pipe_split

import torch_npu
from distributed.ranks import LOOPBACK, backend_of, on_ranks
from processes import run_python
from torch_npu.distributed.pipelining import pipeline
from torch_npu.distributed.rpc.options import NPUTensorPipeRpcBackendOptions
from torch_npu.distributed.tensor.experimental import context_parallel
from torch_npu.emulator.testing import assert_close


class Branching(nn.Module):
    """No tracer can follow this."""

    def forward(self, x):
        return x.tanh() if x.isfinite().all() else x


class Network(nn.Module):
    def __init__(self, middle, marked=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList([nn.Linear(3, 4), middle, nn.Linear(4, 4)])
        self.gain, self.marked = nn.Parameter(torch.randn(4)), marked

    def forward(self, x):
        skip = self.layers[0](x)
        x = self.layers[1](skip)
        if self.marked:
            pipe_split()
        return self.layers[2](x) * self.gain + skip


@on_ranks(2)
def test_a_pipeline_has_the_gradients_of_one_process(rank, size):
    split = {"split_spec": {"layers.2": SplitPoint.BEGINNING}}
    for model, options in (
        (Network(nn.Tanh()), split),
        (Network(Branching()), split | {"mode": "fx", "atomic_units": ["layers.1"]}),
        (Network(nn.Tanh(), marked=True), {"mode": "fx"}),
    ):
        reference, x, target = copy.deepcopy(model).double(), torch.randn(4, 3), torch.randn(4, 4)
        F.mse_loss(reference(x.double()), target.double()).backward()
        pipe = pipeline(model.npu(), (x[:2].npu(),), **options)
        stage = pipe.build_stage(rank, torch.device("npu", torch.npu.current_device()))
        schedule = ScheduleGPipe(stage, 2, F.mse_loss)
        schedule.step(target=target.npu()) if rank else schedule.step(x.npu())
        parameters = dict(stage.submod.named_parameters())
        assert len(parameters) == 2 + rank
        for name, parameter in parameters.items():
            assert_close(parameter.grad, reference.get_parameter(name).grad, terms=16)


def test_a_pipeline_refuses_what_it_cannot_split():
    model, x = nn.Sequential(Network(nn.Tanh())), (torch.ones(2, 3),)
    with pytest.raises(ValueError, match="needs mode='fx'"):
        pipeline(model, x, atomic_units=["0"])
    with pytest.raises(ValueError, match="kept whole"):
        pipeline(model, x, None, {"0.layers.2": SplitPoint.END}, None, "fx", ["0"])


@on_ranks(2)
def test_context_parallel_attention(rank, size):
    mesh, attend = init_device_mesh("npu", (size,)), F.scaled_dot_product_attention
    for is_causal in True, False:
        torch.manual_seed(0)
        inputs, seed = torch.randn(3, 1, 2, 8, 4), torch.randn(1, 2, 8, 4)
        whole = inputs.double().requires_grad_()
        expected = attend(*whole, is_causal=is_causal)
        expected.backward(seed.double())
        buffers = [inputs.npu(), seed.npu(), torch.arange(8).npu()]
        with context_parallel(mesh, buffers=buffers, buffer_seq_dims=[3, 2, 0]):
            share, tokens = buffers[0].clone().requires_grad_(), buffers[2].cpu()
            result = F.scaled_dot_product_attention(*share, is_causal=is_causal)
            result.backward(buffers[1])
        assert len(tokens) == 4 and len(buffers[2]) == 8
        assert_close(result, expected[:, :, tokens], terms=8)
        assert_close(share.grad, whole.grad[:, :, :, tokens], terms=8)
    assert F.scaled_dot_product_attention is attend


@on_ranks(2)
def test_synchronised_batch_norms(rank, size):
    torch.manual_seed(0)
    x, seed = torch.randn(2, size, 4, 3)
    whole = x.double().requires_grad_()
    expected = F.batch_norm(whole.flatten(0, 1), None, None, training=True).view_as(x)
    expected.backward(seed.double())
    layer = torch_npu.contrib.FastSyncBatchNorm(3).npu()
    state = layer.weight, layer.bias, layer.running_mean, layer.running_var
    function = torch_npu.utils.syncbatchnorm.SyncBatchNorm
    for normalise in layer, lambda x: function.apply(x, *state, 1e-5, 0.1, dist.group.WORLD, size):
        share = x[rank].npu().requires_grad_()
        (result := normalise(share)).backward(seed[rank].npu())
        assert_close(result, expected[rank], terms=8)
        assert_close(share.grad, whole.grad[rank], terms=8)


def test_rpc_options_take_npu_devices():
    options = NPUTensorPipeRpcBackendOptions(devices=["npu:1"], device_maps={"b": {0: 1}})
    assert options.devices == [torch.device("npu:1")]
    options.set_device_map("b", {"npu:1": "npu:0"})
    assert {k.index: v.index for k, v in options.device_maps["b"].items()} == {0: 1, 1: 0}
    with pytest.raises(ValueError, match="npu devices"):
        options.set_devices(["cpu"])


def test_the_launcher_takes_the_vendors_flag():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    code = f"""
        from torch_npu.distributed import run
        run._main("--nproc_per_node=2 --master_addr=127.0.0.1 --master_port={port} --no-python "
                  "--enable_tiered_parallel_tcpstore=true printenv RANK".split())
    """
    assert sorted(run_python(code, **LOOPBACK).split()) == ["0", "1"]


@on_ranks(2)
def test_flops_of_products_that_communicate(rank, size):
    name, counter = backend_of().get_hccl_comm_name(rank), torch_npu.utils.FlopsCounter()
    x, weight = torch.ones(4, 256).half().npu(), torch.ones(256, 3).half().npu()
    for operator, arguments, rows in (
        (torch_npu.npu_all_gather_base_mm, [size], 4 * size),
        (torch_npu.npu_mm_reduce_scatter_base, [size], 4),
        (torch_npu.npu_mm_all_reduce_base, [], 4),
    ):
        counter.start()
        operator(x, weight, name, *arguments)
        counted, _ = counter.get_flops()
        counter.stop()
        assert counted == 2 * rows * 256 * 3
