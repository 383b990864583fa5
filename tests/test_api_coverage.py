import runpy

import torch_npu
from docs.pages import ROOT
from torch_npu._chips import hardware_only


def test_names_are_sorted_into_present_raising_missing_and_differing(monkeypatch):
    tool = runpy.run_path(str(ROOT / "tools/api_coverage.py"))
    monkeypatch.setattr(hardware_only, "REASONS", {})
    sensor = hardware_only.hardware_only("torch_npu.Sensor", "It reads a sensor.")
    monkeypatch.setattr(torch_npu, "Sensor", sensor, raising=False)
    signatures = {
        "Sensor": "(port)",
        "nothing.here": "()",
        "contrib.Mish.nothing": "(self)",
        "contrib.function.roll.roll": "(x: torch.Tensor, shifts, dims) -> torch.Tensor",
        "contrib.matmul_transpose": "(*args, **kwargs)",
        "contrib.Prefetcher": "(loader, stream=<Stream at 0x1>)",
        "contrib.roll": "(x, dims, shifts)",
        "contrib.NpuDropPath": "(drop_prob=0.5)",
        "erase_stream": "(tensor, *, stream)",
    }
    schema = {f"torch_npu.{name}": {"signature": text} for name, text in signatures.items()}
    found = tool["measure"](schema | {"func: abs": {"signature": "(Tensor self)"}})
    assert found.raising == ["torch_npu.Sensor"]
    assert found.missing == ["torch_npu.contrib.Mish.nothing", "torch_npu.nothing.here"]
    differing = [name.rpartition(".")[2] for name in found.differing]
    assert differing == ["NpuDropPath", "roll", "erase_stream"]
    assert tool["report"](found).startswith("Exist: 7 of 9")
