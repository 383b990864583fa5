"""Conversions, targets and the cache of compiled kernels."""

import ctypes
import functools
import platform

import pytest
import torch

from launches import cpu_engine_only
from processes import run_python
from torch_npu._kernels import cpu, cuda, cuda_loops
from torch_npu._kernels.geometry import Operand
from torch_npu._kernels.plan import Plan
from torch_npu._kernels.tracing import trace
from torch_npu._ops.aten.planned import binary_cross_entropy
from torch_npu.emulator.testing import assert_close


def convert(source, dtype):
    """Run a copying kernel by hand, on CPU tensors."""
    tensors = [source, torch.empty(source.shape, dtype=dtype)]
    operands = [Operand(i, t.dtype, tuple(t.shape), t.stride()) for i, t in enumerate(tensors)]
    plan = Plan(torch.device("cpu"), 2)
    plan.map(lambda x: x, operands[:1], operands[1:])
    (launch,) = plan.launches
    words = torch.tensor(launch.words)
    words[:2] += torch.tensor([t.data_ptr() for t in tensors])
    kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(launch.function)
    kernel(words.data_ptr(), 0, launch.tasks)
    return tensors[1]


def assert_same_bits(got, want):
    assert torch.equal(got.isnan(), want.isnan())
    assert torch.equal(*(t.masked_fill(t.isnan(), 0).view(torch.int16) for t in (got, want)))


# The first x86-64 processors have no float16 instructions.
@pytest.mark.parametrize("processor", [None, *["x86-64"] * (platform.machine() == "x86_64")])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_conversions_are_exact(dtype, processor, monkeypatch):
    monkeypatch.setattr(cpu, "load", functools.partial(cpu.load, target=processor))
    every_value = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    assert_same_bits(convert(every_value, torch.float32), every_value.float())

    ties = (every_value[:-1].float() + every_value[1:].float()) / 2
    near_ties = [(ties.view(torch.int32) + step).view(torch.float32) for step in (-1, 0, 1)]
    anything = torch.randint(-(2**31), 2**31, (100_003,), dtype=torch.int32).view(torch.float32)
    wide = torch.cat([*near_ties, torch.tensor([65519.9, 65520]), anything])
    assert_same_bits(convert(wide, dtype), wide.to(dtype))


def test_a_formula_cannot_branch():
    with pytest.raises(TypeError, match="use where"):
        trace(lambda x: x if x > 0 else -x, (torch.float32,), False)


def test_a_shape_is_planned_once(monkeypatch):
    x = torch.randn(3, 1, 41).npu()
    first = torch.nn.functional.silu(x)
    monkeypatch.delattr(Plan, "map")
    assert torch.equal(torch.nn.functional.silu(x), first)


def test_a_warm_cache_needs_no_llvm():
    torch.nn.functional.silu(torch.ones(64).npu())
    code = """
        import sys, torch, torch_npu
        torch.nn.functional.silu(torch.ones(64).npu())
        runs = torch_npu._ops.planning.launchers["silu"].runs
        print(runs, "llvmlite.binding" in sys.modules)
    """
    assert run_python(code).split() == ["1", "False"]


def test_a_kernel_that_cannot_be_stored_is_left_to_aten(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NPU_EMULATOR_CACHE", str(tmp_path / "file"))
    for engine in (cpu, cuda):
        monkeypatch.setattr(engine, "load", engine.load.__wrapped__)
    x = torch.randn(2, 1, 1, 1, 1, 47)
    with pytest.warns(UserWarning, match="Cannot store compiled code"):
        assert_close(torch.nn.functional.silu(x.npu()), torch.nn.functional.silu(x.double()))


@cpu_engine_only
def test_a_kernel_that_cannot_be_loaded_is_left_to_aten(monkeypatch, tmp_path):
    monkeypatch.setenv("NPU_EMULATOR_CACHE", str(tmp_path))
    monkeypatch.setattr(cpu, "load", cpu.load.__wrapped__)
    monkeypatch.setattr(cpu, "run_compiler", lambda *words: words[-1].write_text("no library"))
    x = torch.randn(2, 1, 1, 1, 1, 43)
    with pytest.warns(UserWarning, match="Cannot load.*NPU_EMULATOR_CACHE"):
        assert_close(torch.nn.functional.silu(x.npu()), torch.nn.functional.silu(x.double()))


def test_gpu_kernels_compile_without_a_gpu(monkeypatch):
    listings = []
    monkeypatch.setattr(
        cuda, "load", lambda spec, _: listings.append(cuda_loops.ptx(spec, 90)) or 0
    )
    p, target = (Operand(slot, torch.bfloat16, (4096,), (1,)) for slot in range(2))
    binary_cross_entropy._plan(Plan(torch.device("cuda"), 4), p, target, None, 1)
    assert "lg2.approx" in listings[0] and "shfl.sync" in listings[0]
    assert ".v4." in listings[0] or ".v2.b64" in listings[0]  # 16-byte loads
