import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

ENTRY = "import sys, _npu_emulator_command as c; sys.exit(c.npu_smi())"


def run(arguments, **variables):
    command = [sys.executable, "-c", ENTRY, *arguments.split()]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def show(arguments, chip="Ascend910B3"):
    done = run(arguments, NPU_EMULATOR_CHIP=chip, NPU_EMULATOR_DEVICES="4")
    assert done.returncode == 0, done.stderr
    return done.stdout


def fields(text):
    return dict(re.findall(r"^\t(.+?) *: (.*)$", text, re.MULTILINE))


def cells(text):
    return [[cell.split() for cell in line.strip("|").split("|")] for line in text.splitlines()]


@pytest.mark.parametrize(
    ("chip", "model", "cards"),
    [("Ascend910B3", "910B3", 4), ("Ascend910_9382", "Ascend910", 2), ("Ascend310P3", "310P3", 4)],
)
def test_a_script_can_work_out_the_chip(chip, model, cards):
    overview = show("info", chip)
    assert len(set(map(len, overview.splitlines()))) == 1
    assert [row[0][1] for row in cells(overview) if row[1:2] == [["OK"]]] == [model] * 4
    assert fields(show("info -l", chip))["Total Count"] == str(cards)
    assert [line.split()[2] for line in show("info -m", chip).splitlines()[1:]] == list("0123")
    board = fields(show("info -t board -i 1 -c 0", chip))
    name = board.get("Chip Type", "") + board["Chip Name"]
    assert "_".join(filter(None, [name, board.get("NPU Name")])) == chip


def test_it_shows_what_a_process_holds():
    def held():
        rows = cells(show("info"))
        return {row[0][0]: int(row[3][0]) for row in rows if row[1:2] == [[str(os.getpid())]]}

    x = torch.empty(300 << 20, dtype=torch.uint8, device="npu:1")
    assert held()["1"] == torch.npu.memory_reserved(1) >> 20 >= 300
    assert f"Process id:{os.getpid()}" in show("info -t proc-mem -i 1")
    assert int(re.findall(r"(\d+) */ 62432", show("info"))[1]) >= 300
    del x
    torch.npu.empty_cache()
    assert held()["1"] == torch.npu.memory_reserved(1) >> 20 < 300


def test_the_other_topics():
    assert re.fullmatch(r"\d+\.\d+\.\d+", fields(show("info -t board -i 1"))["Software Version"])
    assert fields(show("info -i 0 -t health"))["Health Status"] == "OK"
    assert fields(show("info -t usages -i 3"))["HBM Capacity(MB)"] == "62432"
    assert show("info -t topo").splitlines()[2].split()[:5] == ["NPU1", "HCCS", "X", "HCCS", "HCCS"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("info -t board -i 9", "a card's id, one of [0, 1]"),
        ("info -t board -i 0 -c 1", "card 0 has no chip 1"),
        ("info -t ecc -i 0", "invalid choice: 'ecc'"),
        ("set", "invalid choice: 'set'"),
    ],
)
def test_a_bad_call_names_its_cause(arguments, cause):
    done = run(arguments, NPU_EMULATOR_DEVICES="2")
    assert done.returncode == 2 and cause in done.stderr


def test_a_real_tool_is_not_shadowed(tmp_path):
    shutil.copy(shutil.which("printf"), tmp_path / "npu-smi")
    assert run("real:%s info", PATH=f"{os.environ['PATH']}:{tmp_path}").stdout == "real:info"
