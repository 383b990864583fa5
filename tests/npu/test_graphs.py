import copy

import pytest
import torch
from torch import nn

import torch_npu
from torch_npu.emulator.testing import assert_close


def capture(function, **options):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, **options):
        result = function()
    return graph, result


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_replay_runs_the_operators_and_not_the_python(mode):
    x, weight, calls = torch.zeros(2, 4).npu(), torch.randn(4).npu(), []
    scale = torch.tensor(2.0)

    def work():
        calls.append(torch.npu.is_current_stream_capturing())
        y = torch_npu.npu_rms_norm(x.t().contiguous().t() * scale + 1, weight)[0]
        y[0, 0] = 5.0
        return y.half().float().reshape(8)[torch.arange(8, device="npu")]

    with mode():
        graph, out = capture(work)
    assert out.isnan().all()
    address = out.data_ptr()
    for _ in range(2):
        x.copy_(torch.randn(2, 4))
        scale.fill_(9)
        graph.replay()
        scale.fill_(2)
        assert torch.equal(out, work())
    assert calls == [True, False, False] and out.data_ptr() == address


def test_a_capture_changes_no_state():
    count, norm = torch_npu.npu_format_cast(torch.zeros(3, 2).npu(), 29), nn.BatchNorm1d(2).npu()
    random_state = torch.npu.get_rng_state()
    graph, (_, noise) = capture(lambda: (norm(count.add_(1)), torch.rand(4, device="npu")))
    assert not count.any() and not norm.running_mean.any() and norm.num_batches_tracked == 0
    assert torch.equal(torch.npu.get_rng_state(), random_state)
    graph.replay()
    first = noise.clone()
    graph.replay()
    assert (count == 2).all() and norm.num_batches_tracked == 2 and not torch.equal(noise, first)


def test_a_rebound_tensor_is_not_seen():
    weight = nn.Parameter(torch.ones(2).npu())
    graph, out = capture(lambda: weight * 3)
    weight.data = torch.zeros(2).npu()
    graph.replay()
    assert out.tolist() == [3, 3]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x.cpu(),
        lambda x: x.tolist(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: torch.ones(2).npu(),
        lambda x: torch.tensor([1, 2], device="npu"),
        lambda x: torch.npu.synchronize(),
        lambda x: torch.npu.current_stream().synchronize(),
        lambda x: torch.npu.current_stream().record_event().synchronize(),
    ],
)
def test_a_host_synchronisation_raises(wait, mode):
    x, graph = torch.ones(2).npu(), torch.npu.NPUGraph()
    with pytest.raises(RuntimeError, match="makes the host wait"), mode(), torch.npu.graph(graph):
        wait(x.add_(1))
    assert x.tolist() == [1, 1] and torch.npu.current_stream() == torch.npu.default_stream()
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()


def test_asynchronous_copies_are_replayed():
    source, target = torch.ones(2).pin_memory(), torch.zeros(2).pin_memory()
    graph, _ = capture(lambda: target.copy_(source.npu(non_blocking=True) * 2, non_blocking=True))
    assert target.tolist() == [0, 0]
    source.fill_(4)
    graph.replay()
    torch.npu.synchronize()
    assert target.tolist() == [8, 8]


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.SiLU(), nn.LayerNorm(8), nn.Linear(8, 2))


def training_step(model, x, optimizer):
    model(x).square().mean().backward()
    optimizer.step()


def test_a_whole_training_step_follows_the_cpu():
    reference = network().double()
    model, x = copy.deepcopy(reference).float().npu(), torch.empty(3, 4).npu()
    optimizers = [torch.optim.SGD(m.parameters(), 0.1) for m in (model, reference)]
    graph, _ = capture(lambda: training_step(model, x, optimizers[0]))
    for batch in torch.randn(3, 3, 4):
        x.copy_(batch)
        graph.replay()
        reference.zero_grad()
        training_step(reference, batch.double(), optimizers[1])
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(actual, expected, terms=24)


def test_graphed_callables_accumulate_gradients():
    reference = network().double()
    model, square = torch.npu.make_graphed_callables(
        (copy.deepcopy(reference).float().npu(), torch.square),
        ((torch.zeros(3, 4).npu(),), (torch.zeros(3, 2).npu().requires_grad_(),)),
    )
    for batch in torch.randn(2, 3, 4):
        square(model(batch.npu())).sum().backward()
        reference(batch.double()).square().sum().backward()
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(actual.grad, expected.grad, terms=48)
    assert model.eval()(torch.zeros(7, 4).npu()).shape == (7, 2)


def test_update_changes_an_attention_operators_lengths():
    q, k, v = (torch.randn(1, 2, length, 16).half().npu() for length in (1, 8, 8))

    def attend(length):
        return torch_npu.npu_fused_infer_attention_score(
            q, k, v, num_heads=2, input_layout="BNSD", actual_seq_lengths_kv=[length]
        )[0]

    graph, out = capture(lambda: attend(8), auto_dispatch_capture=True)
    graph.update([{"actual_seq_lengths_kv": [3]}])
    graph.replay()
    assert torch.equal(out, attend(3)) and not torch.equal(out, attend(8))


def test_misuse_is_named():
    graph, _ = capture(lambda: torch.ones(1, device="npu"))
    with pytest.raises(RuntimeError, match="already owns"), torch.npu.graph(graph):
        pass
    with pytest.raises(RuntimeError, match="auto_dispatch_capture"):
        graph.update([{}])
    graph.reset()
    with pytest.raises(RuntimeError, match="non-default stream"):
        graph.capture_begin()
    with pytest.raises(RuntimeError, match="before capture_begin"):
        graph.capture_end()
