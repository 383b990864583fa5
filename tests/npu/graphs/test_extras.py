"""Host functions, handlers for a library's operators, super kernels and dumps."""

import json
from unittest import mock

import pytest
import torch

import torch_npu
from npu.graphs.capturing import capture
from torch_npu.npu import _graph_handlers


def test_a_host_function_runs_in_its_place_at_each_replay_and_behind_a_wait():
    x, seen = torch.zeros(1, device="npu"), []

    def step():
        x.add_(1)
        torch.npu._launch_host_func(torch.npu.current_stream(), lambda t: seen.append(t.item()), x)
        x.add_(10)

    graph, _ = capture(step)
    assert seen == []
    graph.replay()
    event = torch.npu.ExternalEvent()
    event.wait()
    step()
    assert seen == [1]
    event.record(torch.npu.Stream())
    assert seen == [1, 12]


def test_a_graph_prints_and_saves_an_intermediate_at_each_replay(tmp_path, capsys):
    x = torch.zeros(2, device="npu")

    def step():
        torch_npu.print_npugraph_tensor(x + 1, tensor_name="y")
        torch_npu.save_npugraph_tensor(x + 2, save_path=str(tmp_path / "y.pt"))
        torch_npu.save_npugraph_tensor([x, x + 3], save_path=str(tmp_path / "z"), overwrite=True)
        return x + 4  # it reuses their memory

    graph, _ = capture(step)
    assert not capsys.readouterr().out and not list(tmp_path.iterdir())
    x.fill_(10)
    graph.replay()
    assert capsys.readouterr().out == "y=tensor([11., 11.]), shape=(2,), dtype=torch.float32\n"
    assert torch.load(tmp_path / "y_device_0_0.pt").tolist() == [12, 12]
    assert [t.tolist() for t in torch.load(tmp_path / "z_device_0.pt")] == [[10, 10], [13, 13]]
    step()
    assert (tmp_path / "y_device_0_1.pt").exists()
    with pytest.raises(ValueError, match="must include a file name"):
        torch_npu.save_npugraph_tensor(x, save_path=f"{tmp_path}/")


def test_a_compiler_keeps_the_print(capsys):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(x):
        torch.npu.super_kernel_scope_begin("all")
        torch_npu.print_npugraph_tensor(x + 1)
        torch.npu.super_kernel_scope_end("all")
        return x * 2

    assert step(torch.ones(1, device="npu")).item() == 2
    assert capsys.readouterr().out.startswith("tensor([2.])")


@mock.patch.dict(_graph_handlers.HANDLERS)
def test_a_handler_makes_an_operator_updatable():
    @torch.npu.register_npu_graph_handler(["roll.default", "roll.out"])
    class Roll(torch.npu.NpuGraphOpHandler):
        UPDATE_SPECS = {"roll.out": [("arg", 1, "shifts")]}  # noqa: RUF012

        @classmethod
        def prepare_capture(cls, func, args, kwargs):
            return torch.ops.aten.roll.out, args, {"out": torch.empty_like(args[0])}

        @classmethod
        def postprocess_result(cls, result, kwargs):
            return kwargs["out"]

    x = torch.arange(5.0)
    on_npu = x.npu()
    graph, y = capture(lambda: (on_npu.roll(1) * on_npu).roll(1), auto_dispatch_capture=True)
    for first, second in (2, 0), (3, 1):
        graph.replay()
        graph.update([{"shifts": [first]}, {"shifts": [second]}])
        assert y.tolist() == (x.roll(first) * x).roll(second).tolist()
    graph.update([{"shifts": [2]}])
    graph.replay()
    assert y.tolist() == (x.roll(2) * x).roll(2).tolist()


def test_a_dump_lists_the_kernels(tmp_path):
    x, path = torch.ones(2, device="npu"), tmp_path / "graph.json"
    with pytest.warns(UserWarning, match="without a preceding successful capture"):
        torch.npu.NPUGraph().debug_dump(path)
    capture(lambda: x.neg().cumsum(0))[0].debug_dump(path)
    assert [task["name"] for task in json.loads(path.read_text())] == ["aten::neg", "aten::cumsum"]
    assert (tmp_path / "graph.aligned.json").read_text() == path.read_text()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ([], "optimize_options must be dict"),
        ({"speed": 1}, "Invalid optimize_options key 'speed'"),
        ({"split_mode": "4"}, r"\['split_mode'\] must be int"),
        ({"dcci_after_kernel_end": ["a", 1]}, r"\[1\] must be str"),
        ({"aggressive_opt_strategies": {"task_breaker_bypass": ""}}, "must be int"),
    ],
)
def test_super_kernels_change_no_result_and_their_options_are_checked(options, complaint):
    x = torch.ones(2, device="npu")
    graph, y = capture(lambda: x + 1)
    graph.super_kernel_optimize({"split_mode": 4}, {"debug_sync_all": 1})
    graph.replay()
    assert y.tolist() == [2, 2]
    with pytest.raises(RuntimeError, match=complaint):
        graph.super_kernel_optimize(options)
    with pytest.raises(RuntimeError, match="non-empty string"):
        torch.npu.super_kernel_scope_begin(" ")
