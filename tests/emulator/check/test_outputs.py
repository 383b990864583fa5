"""`--json` replaces an earlier report, and no other file."""

import pytest

from emulator.check.commands import document

REPORT = '{"chip": "Ascend910B3", "findings": []}'


@pytest.mark.parametrize(
    ("contents", "name", "program"),
    [
        ("print(1)", "job.py", "-m job"),
        ("", "job.py", "-m job"),
        ("print(1)", "job.py", "-m torch.distributed.run job.py"),
        ('{"lr": 1}', "config.json", "program.py"),
        ("\0\1", "weights.pt", "program.py"),
        (REPORT, "old.json", "program.py old.json"),
        (REPORT, "old.json", "program.py --compare=./old.json"),
    ],
)
@pytest.mark.parametrize("by_link", [False, True])
def test_an_input_is_kept(run, tmp_path, contents, name, program, by_link):
    (tmp_path / name).write_text(contents)
    (tmp_path / "link").symlink_to(name)
    done = run("check", "--json", "link" if by_link else name, *program.split(), script="print(2)")
    assert (done.returncode, done.stdout) == (2, "") and "will not overwrite" in done.stderr
    assert (tmp_path / name).read_text() == contents


def test_the_programs_own_output_is_kept(run, tmp_path):
    done = run("check", "--json", "out", "program.py", script="open('out', 'w').write('mine')")
    assert done.returncode == 2 and "will not overwrite" in done.stderr
    assert (tmp_path / "out").read_text() == "mine"


@pytest.mark.parametrize("contents", ["", REPORT])
def test_an_empty_file_or_a_report_is_replaced(run, tmp_path, contents):
    (tmp_path / "out.json").write_text(contents)
    assert run("check", "--json", "out.json", "program.py").returncode == 0
    assert document(tmp_path / "out.json")["status"] == "finished"


def test_the_standard_output_will_do(run):
    assert '"status": "finished"' in run("check", "--json", "/dev/stdout", "program.py").stdout
