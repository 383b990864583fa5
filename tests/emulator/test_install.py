"""Runs the real pip, offline, on wheels made here, and installs into a scratch folder."""

import os
import zipfile

import pytest

from torch_npu.emulator import _cli
from torch_npu.emulator._install import Request

WHEELS = {
    "trainer": [
        "torch-npu==2.7.1",
        "Triton_Ascend>=3",
        "helper",
        "native-part",
        'plots; extra == "report"',
        'unwanted; extra == "other"',
        'unwanted; python_version < "3"',
    ],
    "front": ["trainer[report]"],
    "helper": ["leaf"],
    **{name: [] for name in ("leaf", "plots", "unwanted", "native_part", "torch_npu")},
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    for name, requirements in WHEELS.items():
        lines = ["Metadata-Version: 2.1", f"Name: {name}", "Version: 2.7.1"]
        lines += ["Provides-Extra: report", *(f"Requires-Dist: {r}" for r in requirements)]
        with zipfile.ZipFile(tmp_path / f"{name}-2.7.1-py3-none-any.whl", "w") as wheel:
            info = f"{name}-2.7.1.dist-info"
            wheel.writestr(f"{info}/METADATA", "\n".join(lines))
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{info}/RECORD", "")
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        offline = ["--no-index", "--find-links", ".", "--target", "site", "--quiet"]
        status = _cli.main(["install", *arguments, "--without", "native.part", "--", *offline])
        names = os.listdir("site") if os.path.exists("site") else []
        return status, {name.partition("-")[0] for name in names}

    return run


def test_a_package_gets_all_that_it_requires_but_the_vendors(install, capfd):
    assert install("trainer[report]") == (0, {"trainer", "helper", "leaf", "plots"})
    assert "leaving out torch-npu==2.7.1" in capfd.readouterr().out


def test_a_dependency_that_requires_the_vendors_must_be_named(install, capfd, tmp_path):
    assert install("front") == (1, set())
    assert "name it in the command too" in capfd.readouterr().err
    (tmp_path / "npu.txt").write_text("torch_npu==2.7.1\ntorch_npu-2.7.1-py3-none-any.whl\ntrainer")
    assert install("front", "-r", "npu.txt") == (0, {"front", "trainer", "helper", "leaf", "plots"})


def test_a_requirements_file_as_people_save_it(tmp_path):
    (tmp_path / "base.txt").write_text("leaf\n")
    text = "\ufeffa>=1, \\\r\n <2  # why\r\n\r\n -rbase.txt\r\n-c pins.txt\r\n-e .\r\n--pre\r\n"
    (tmp_path / "all.txt").write_bytes(text.encode())
    request = Request()
    request.read(tmp_path / "all.txt")
    pins = str(tmp_path / "pins.txt")
    assert request == Request(["a>=1,  <2", "leaf"], ["."], ["-c", pins, "--pre"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("leaf".encode("utf-16"), "is not UTF-8 text"),
        (b"-r npu.txt", "includes itself"),
        (b"-r absent.txt", "No such file"),
        (b"leaf==1 --hash=sha256:00", "--hash"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(install, tmp_path, capsys, content, cause):
    (tmp_path / "npu.txt").write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        install("-r", "npu.txt")
    assert cause in capsys.readouterr().err
