import re
import runpy
from pathlib import Path

from torch_npu._ops.planning import launchers


def test_the_demo_agrees_with_the_cpu_and_uses_all_five_families(monkeypatch, capsys):
    names = ["silu", "_prelu_kernel", "threshold", "affine_grid_generator", "binary_cross_entropy"]
    before = [launchers[name].runs for name in names]
    monkeypatch.setattr("sys.argv", ["demo.py", "--steps", "3"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/demo.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert float(re.search(r"difference in loss: (\S+)", output)[1]) < 1e-5
    assert "as FRACTAL_Z" in output
    assert all(launchers[name].runs > runs for name, runs in zip(names, before, strict=True))
