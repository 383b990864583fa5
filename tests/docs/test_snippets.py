"""The examples in the docs run, and print what the docs show."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from docs.pages import ROOT, blocks
from processes import run_python

GUIDE = blocks((ROOT / "docs/guide.md").read_text())
# A block that starts with a file's name is run by the command in the next block.
FILES = {
    named[1]: position
    for position, (_, code) in enumerate(GUIDE)
    if (named := re.match(r"# (\w+\.py)\n", code))
}


def programs(page):
    """The Python blocks that start with an import."""
    found = blocks((ROOT / page).read_text())
    return [
        code for kind, code in found if kind == "python" and code.startswith(("import", "from"))
    ]


def run(command, folder, shown):
    """`shown` is the next block. If it is text, it is the start of a report with findings."""
    program, *arguments = shlex.split(command)
    program = Path(sys.executable).with_name(program)
    result = subprocess.run([program, *arguments], cwd=folder, capture_output=True, text=True)
    language, report = shown
    assert result.returncode == (language == "text"), result.stdout + result.stderr
    if language == "text":  # its lines break at the terminal's width
        assert " ".join(report.removesuffix("...\n").split()) in " ".join(result.stderr.split())


@pytest.mark.parametrize("name", FILES)
def test_the_guides_commands(name, tmp_path):
    (_, code), (_, command), shown = GUIDE[FILES[name] :][:3]
    (tmp_path / name).write_text(code)
    run(command, tmp_path, shown)


def test_the_readmes_report():
    (_, commands), shown, *_ = blocks((ROOT / "README.md").read_text())
    run(commands.splitlines()[-1], ROOT, shown)


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page}-{number}")
        for page in (
            "README.md",
            *(f"docs/{n}.md" for n in ("compile", "formats", "guide", "testing")),
        )
        for number, code in enumerate(programs(page))
    ],
)
def test_programs(code):
    if "transformers" in code:
        pytest.importorskip("transformers")
    exec(code, {})


def test_the_recipes_for_an_operator_and_a_kernel():
    """They register things for good, so they get a process of their own."""
    use = """
import torch
from torch_npu._ops import bridge, library, planning
from torch_npu.emulator.testing import assert_matches_cpu

x = torch.tensor([1.0, -2.0], device="npu", requires_grad=True)
y = torch.ops.npu.npu_double(x, bias=1.0)
assert y.tolist() == [3, -3] and torch.autograd.grad(y.sum(), x)[0].tolist() == [2, 2]

launcher = planning.launchers["sigmoid"]
bridge.bridge_at(library.DEVICE_KEY, "sigmoid", launcher=launcher)  # as the start-up would
assert_matches_cpu(torch.sigmoid, torch.linspace(-5, 5, 50), dtypes=[torch.float32])
print(launcher.runs)
"""
    assert run_python("\n".join([*programs("CONTRIBUTING.md"), use])) == "1\n"
