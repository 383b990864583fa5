"""Tracing, without the cost of generating code."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import torch_npu
from torch_npu._patches import compiler as patches
from torch_npu.emulator.testing import assert_close


def test_questions_to_the_runtime_break_no_graph():
    def work(x):
        cores = torch.npu.get_device_properties(0).cube_core_num
        flags = torch.npu.is_available() + torch.npu.is_bf16_supported() + x.is_npu
        blank = torch_npu.empty_with_format([2], device="npu").zero_()
        return x.cpu().npu() + blank + cores + flags + torch.npu.current_device()

    x = torch.ones(2).npu()
    assert torch.equal(torch.compile(work, backend="aot_eager", fullgraph=True)(x), work(x))


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_streams_and_in_place_casts_run_between_graphs():
    def work(x):
        with torch.npu.stream(torch.npu.Stream()):
            y = x * 2
        torch.npu.synchronize()
        torch_npu.npu_format_cast_(y, 29)
        return y + int(torch_npu.get_npu_format(y))

    assert torch.compile(work, backend="aot_eager")(torch.ones(1, 1).npu()).item() == 31


def test_the_python_behind_an_eager_operator_is_not_compiled():
    @torch.compiler.disable(recursive=False)
    def eager(x):
        return F.silu(torch_npu.npu_format_cast(x, 29)).cpu()

    counter, x = CompileCounterWithBackend("eager"), torch.randn(13, 11)
    with mock.patch(
        "torch._dynamo.convert_frame._compile", wraps=torch._dynamo.convert_frame._compile
    ) as spy:
        result = torch.compile(lambda x: eager(x), backend=counter)(x.npu())
    assert_close(result, F.silu(x.double()))
    files = {call.args[0].co_filename for call in spy.call_args_list}
    assert not any("/torch_npu/_ops/aten/planned" in file or "/_kernels/" in file for file in files)


def test_the_cuda_engine_runs_graphs_without_generating_code():
    from torch._inductor import compile_fx

    reference = nn.Sequential(nn.Linear(3, 4), nn.PReLU(4))
    model, x = copy.deepcopy(reference).npu(), torch.randn(5, 3)
    with mock.patch.object(compile_fx, "compile_fx", side_effect=AssertionError("Inductor ran")):
        patches.run_npu_graphs_without_inductor()
        torch.compile(model, fullgraph=True)(x.npu()).sum().backward()
        assert torch.compile(lambda: torch.ones(2, device="npu"), backend="npu")().is_npu
        with pytest.raises(Exception, match="Inductor ran"):
            torch.compile(lambda x: x + 1)(x)
    reference.double()(x.double()).sum().backward()
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(actual.grad, expected.grad, terms=5)


def test_a_compiled_function_can_be_captured():
    x, graph = torch.zeros(2).npu(), torch.npu.NPUGraph()
    compiled = torch.compile(lambda x: x + 1, fullgraph=True)
    with torch.npu.graph(graph):
        y = compiled(x)
    x.fill_(2)
    graph.replay()
    assert y.tolist() == [3, 3]


def test_a_backend_that_is_called_directly_can_be_captured():
    def function(x):
        return ((x + 3).relu(),)

    x, graph = torch.zeros(2).npu(), torch.npu.NPUGraph()
    backend = torch_npu.dynamo.torchair.get_npu_backend()
    with torch.npu.graph(graph):
        (y,) = backend(torch.fx.symbolic_trace(function), [x])(x)
    x.copy_(torch.tensor([-5, 1]))
    graph.replay()
    assert y.tolist() == [0, 4]


def test_compiled_code_sees_a_capture_and_its_constants_outlive_it():
    def function(x):
        scale = torch.tensor([2.0, 3.0], device="npu")
        return x * scale if torch.npu.is_current_stream_capturing() else x

    x, graph = torch.ones(2).npu(), torch.npu.NPUGraph()
    compiled = torch.compile(function, fullgraph=True)
    assert compiled(x).tolist() == [1, 1]
    with torch.npu.graph(graph):
        y = compiled(x)
    graph.replay()
    assert y.tolist() == [2, 3] and compiled(x).tolist() == [1, 1]
