"""Autoload, settings and the build cache."""

import importlib.metadata
import os
import pwd
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import torch_npu
from processes import finish, run_python, start_python
from torch_npu import _bootstrap
from torch_npu._build import cache, compiler, core
from torch_npu._chips.settings import settings


def test_import_torch_is_enough():
    assert run_python("import torch; print(torch.ones(1, device='npu').device)") == "npu:0\n"


def test_libraries_can_find_the_vendors_distribution_name():
    for name in "torch_npu", "torch-npu":
        assert importlib.metadata.version(name) == torch_npu.__version__
    assert torch_npu.__version__ == torch.__version__.split("+")[0] + "+emulator"


def test_a_missing_compiler_does_not_break_torch(tmp_path):
    code = """
        import torch
        print(torch.ones(1).item())
        try:
            import torch_npu
        except ImportError as error:
            print(error)
    """
    output, errors = finish(start_python(code, CXX="no-such-compiler", NPU_EMULATOR_CACHE=tmp_path))
    assert output.startswith("1.0\n") and "apt install g++" in output
    assert errors.count("could not start") == 1 and "no-such-compiler" in errors


def test_a_failed_registration_is_reported_again(monkeypatch):
    monkeypatch.setattr(_bootstrap, "_failure", None)
    with pytest.raises(ImportError, match="one plug-in device") as first:
        _bootstrap.install()
    with pytest.raises(ImportError) as second:
        _bootstrap.install()
    assert second.value is first.value


def test_a_compiler_error_is_reported(tmp_path):
    (tmp_path / "bad.cpp").write_text("not C++")
    with pytest.raises(cache.BuildError, match=r"bad\.cpp.*error"):
        compiler.run_compiler("-fsyntax-only", tmp_path / "bad.cpp")


def read_settings(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"NPU_EMULATOR_{name}", value)
    return settings.__wrapped__()


def test_settings_forgive_case_and_spaces(monkeypatch):
    read = read_settings(
        monkeypatch, CHIP=" ascend 310p ", DEVICES=" 4", MEMORY="1.5 gib", ENGINE="CPU"
    )
    assert (read.chip.name, read.devices, read.memory) == ("Ascend310P3", 4, 3 << 29)
    assert read_settings(monkeypatch, MEMORY="2MB").memory == 2_000_000


def test_there_is_a_device_for_each_local_rank(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert read_settings(monkeypatch, DEVICES="").devices == 8


@pytest.mark.parametrize(
    ("name", "value"),
    [("CHIP", "H100"), ("DEVICES", "-1"), ("DEVICES", "65"), ("MEMORY", "0"), ("ENGINE", "tpu")],
)
def test_a_bad_setting_names_the_variable_and_what_it_accepts(monkeypatch, name, value):
    with pytest.raises(ValueError, match=f"NPU_EMULATOR_{name} is '{value}', but it must be .+"):
        read_settings(monkeypatch, **{name: value})


def test_the_cuda_engine_needs_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(RuntimeError, match="NPU_EMULATOR_ENGINE is 'cuda', but torch"):
        read_settings(monkeypatch, ENGINE="cuda")


def test_the_cuda_engine_needs_a_recent_torch(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    with pytest.raises(RuntimeError, match=r"needs 2\.11 or newer"):
        read_settings(monkeypatch, ENGINE="cuda")


def test_hccl_needs_the_pybind11_that_torch_was_built_with(monkeypatch):
    monkeypatch.setattr(torch_npu._core.native, "KNOWS_C10D", False)
    with pytest.raises(RuntimeError, match="conda install pybind11"):
        torch_npu._C._distributed_c10d.ProcessGroupHCCL(torch.distributed.HashStore(), 0, 1)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NPU_EMULATOR_CACHE", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


def test_eight_builders_share_one_build(empty_cache):
    builds = []

    def build(path):
        builds.append(path)
        time.sleep(0.1)
        path.write_text("whole")

    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(lambda _: cache.cached("entry", build).read_text(), range(8)))
    assert texts == ["whole"] * 8 and len(builds) == 1


def test_a_killed_build_leaves_nothing_behind(empty_cache):
    code = """
        import os, runpy, signal
        def build(path):
            path.write_text("half")
            os.kill(os.getpid(), signal.SIGKILL)
        runpy.run_path(os.environ["MODULE"])["cached"]("entry", build)
    """
    process = start_python(code, MODULE=cache.__file__)
    process.communicate()
    assert process.returncode == -9
    assert cache.cached("entry", lambda path: path.write_text("whole")).read_text() == "whole"
    assert sorted(os.listdir(empty_cache)) == ["entry", "entry.lock"]


def test_an_unusable_cache_folder_is_named(empty_cache):
    empty_cache.write_text("a file")
    with pytest.raises(cache.BuildError, match="Set NPU_EMULATOR_CACHE"):
        cache.cached("entry", Path.touch)


@pytest.mark.parametrize("victim", ["entry", "entry.lock"])
@pytest.mark.parametrize("damage", [b"", b"who", b"whale", None])
def test_a_damaged_entry_is_built_again_once(empty_cache, victim, damage):
    builds = []

    def read():
        return cache.cached(
            "entry", lambda path: builds.append(path.write_text("whole"))
        ).read_text()

    read()
    file = empty_cache / victim
    file.unlink() if damage is None else file.write_bytes(damage)
    assert [read(), read(), len(builds)] == ["whole", "whole", 2]


def test_a_noexec_cache_is_named_before_any_build(empty_cache, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(f_flag=os.ST_NOEXEC))
    with pytest.raises(cache.BuildError, match=r"mounted noexec\. Set NPU_EMULATOR_CACHE"):
        cache.cached("entry.so", pytest.fail)


@pytest.mark.parametrize("chosen", ["", "~/cache"])
def test_a_missing_home_folder_is_named(monkeypatch, chosen):
    monkeypatch.setenv("NPU_EMULATOR_CACHE", chosen)
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    with pytest.raises(cache.BuildError, match=r"no home folder.*Set NPU_EMULATOR_CACHE"):
        cache.cached("entry", Path.touch)


def test_an_edit_changes_the_key(tmp_path):
    source = tmp_path / "source"
    keys = {source.write_text(text) and cache.digest(source) for text in ("a", "b", "a")}
    assert len(keys) == 2


def test_a_prebuilt_core_and_our_kernels_need_no_compiler(tmp_path):
    """Lays the package out as `make wheel` does."""
    package = Path(torch_npu.__file__).parent
    shutil.copytree(package, tmp_path / "torch_npu", ignore=shutil.ignore_patterns("*.pyc"))
    core.export(tmp_path / "torch_npu" / core.PREBUILT.relative_to(package))
    code = """
        import warnings, torch, torch_npu
        from torch_npu.emulator.testing import assert_matches_cpu
        warnings.simplefilter("error")
        assert_matches_cpu(torch.nn.functional.silu, torch.randn(3, 500, requires_grad=True))
        print(torch_npu._core.native.__spec__.origin)
    """
    paths = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    bare = {"PATH": tmp_path, "CXX": "", "NPU_EMULATOR_CACHE": tmp_path / "cache"}
    output, errors = finish(start_python(code, PYTHONPATH=paths, **bare))
    assert Path(output.strip()).parent == tmp_path / "torch_npu/_core/prebuilt" and not errors
