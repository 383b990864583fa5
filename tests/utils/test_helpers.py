"""The smaller modules of `utils`, and `jit`."""

import gc
import os
import threading

import pytest
import torch
import torch.nn.functional as F
import torch.utils.collect_env

import torch_npu
from ops.harness import check, leaves
from processes import run_python
from torch_npu import utils
from torch_npu.emulator.testing import assert_close
from torch_npu.testing import common_methods_invocations as samples
from torch_npu.utils._path_manager import PathManager


def test_combined_tensors_share_one_buffer():
    values = [torch.randn(2, 3), torch.randn(()), torch.randn(4)]
    tensors = [torch.nn.Parameter(value.npu()) for value in values]
    combined = utils.npu_combine_tensors(tensors)
    assert list(map(torch_npu.get_storage_size, tensors)) == [6, 1, 4]
    assert utils.is_combined_tensor_valid(combined, tensors)
    assert not utils.is_combined_tensor_valid(combined, [tensors[0].clone()])
    combined.mul_(2)
    utils.get_part_combined_tensor(combined, 7, 4).neg_()
    with pytest.raises(RuntimeError, match=r"index \+ size"):
        utils.get_part_combined_tensor(combined, 8, 4)
    del combined
    gc.collect()
    sum(tensor.square().sum() for tensor in tensors).backward()
    for tensor, value, factor in zip(tensors, values, (2, 2, -2), strict=True):
        assert_close(tensor, value * factor)
        assert_close(tensor.grad, value * factor * 2)


def test_a_private_format_keeps_its_padded_share():
    blocked, last = torch_npu.npu_format_cast(torch.eye(2).npu(), 29), torch.ones(1).npu()
    combined = utils.npu_combine_tensors([blocked, last])
    assert len(combined) == 257 and combined[256] == 1 and blocked.tolist() == [[1, 0], [0, 1]]
    assert not utils.npu_combine_tensors([last], require_copy_value=False).any() and last == 0


def test_what_cannot_be_combined():
    x = torch.ones(2, 2).npu()
    assert utils.npu_combine_tensors([]) is None
    for other, problem in (None, "None"), (x.half(), "dtype"), (x.cpu(), "NPU"), (x.T, "contig"):
        with pytest.raises(RuntimeError, match=problem):
            utils.npu_combine_tensors([x, other])


def test_save_async_writes_the_values_at_the_call(tmp_path):
    x = torch.arange(3.0).npu()
    utils.save_async({"x": x}, tmp_path / "x.pt")
    x.zero_()
    for thread in threading.enumerate():
        if thread.name == "save_async":
            thread.join()
    loaded = utils.serialization.load(tmp_path / "x.pt")["x"]
    assert loaded.is_npu and loaded.tolist() == [0, 1, 2]


def test_affinity_needs_its_mode(monkeypatch):
    before = os.sched_getaffinity(0)
    core = max(before)
    for setting, expected in ("0", before), ("mode:1,npu0:0-1", {core}), ("2", {core}):
        monkeypatch.setenv("CPU_AFFINITY_CONF", setting)
        utils.set_thread_affinity([[core, core]])
        bound = os.sched_getaffinity(0)
        utils.reset_thread_affinity()
        assert (bound, os.sched_getaffinity(0)) == (expected, before)
    with pytest.warns(UserWarning, match="none of the cores"):
        utils.set_thread_affinity([90000, 90001])
    for wrong in [], [3, 1], [[0, 1], 2], (0, 1):
        with pytest.raises(ValueError, match="Invalid core range"):
            utils.set_thread_affinity(wrong)


def test_the_report_on_the_environment(monkeypatch, tmp_path):
    theirs = torch.utils.collect_env.SystemEnv
    blank = theirs(*[None] * len(theirs._fields))._replace(os="Plan 9", pip_packages="a\nb")
    monkeypatch.setattr(torch.utils.collect_env, "get_env_info", lambda: blank)
    text = utils.collect_env.get_pretty_env_info()
    for line in f"CANN: {torch.version.cann}", torch_npu.__version__, "OS: Plan 9", ":\na\nb":
        assert line in text
    (tmp_path / "link").symlink_to(tmp_path)
    for name, problem in ("link", "symbolic link"), ("absent", "does not exist"):
        with pytest.raises(RuntimeError, match=problem):
            utils.collect_env.check_directory_path_readable(tmp_path / name)


def test_an_extension_links_against_torch():
    extension = utils.cpp_extension.NpuExtension("ops", ["ops.cpp"], libraries=["m"])
    assert extension.sources == ["ops.cpp"] and {"m", "torch"} <= set(extension.libraries)


@pytest.mark.parametrize("kind", ["TORCH", "ASCEND_PROFILER"])
def test_profile_records_one_step_and_exits(tmp_path, kind):
    profile = utils.profiler.Singleton(utils.profiler.Profile.__wrapped__)
    assert profile(2, tmp_path, kind) is profile()
    with pytest.raises(SystemExit):
        for operator in torch.sin, torch.cos, torch.tan:
            profile().start(), operator(torch.ones(2).npu()), profile().end()
    trace = next(tmp_path.rglob("*.json")).read_text()
    assert "aten::cos" in trace and "aten::sin" not in trace and profile().step_count == 2


def test_erase_stream_checks_its_arguments():
    x, stream = torch.ones(2).npu(), torch.npu.Stream()
    x.record_stream(stream)
    torch_npu.erase_stream(x, stream)
    with pytest.raises(TypeError, match="stream should be a Stream"):
        torch_npu.erase_stream(x, 0)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_jit_replaces_only_the_exact_gelu():
    class Both(torch.nn.Module):
        def forward(self, x):
            return F.gelu(x) + 2 * F.gelu(x, approximate="tanh")

    traced = torch.jit.trace(Both(), torch.ones(2).npu(), check_trace=False)
    torch_npu.jit.optimize(traced)
    check(
        traced, lambda x: x * (1.702 * x).sigmoid() + 2 * F.gelu(x, approximate="tanh"), *leaves(64)
    )


def test_the_samples_suit_their_operators():
    arguments = None, "npu", torch.float32, False
    normal = list(samples.sample_inputs_normal_tensor_second(*arguments))
    assert [torch.normal(s.input, *s.args).dim() for s in normal] == [2, 2, 4]
    empty, _, *others = samples.sample_inputs_median_custom(*arguments)
    assert empty.input.shape == (2, 0) and others and all(s.input.is_npu for s in others)


def test_what_frameworks_import_loads_on_first_use():
    run_python("""
        import sys, torch, torch_npu
        late = "contrib", "profiler", "jit", "utils.flops_count", "utils.hif8_tensor", "_inductor"
        assert not {f"torch_npu.{name}" for name in late} & set(sys.modules)
        from torch_npu.op_plugin.atb._atb_ops import _register_atb_extensions
        from torch_npu.utils import register_asd_hook
        _register_atb_extensions()
        assert torch.ops.atb._npu_paged_attention
        assert torch.nn.DropoutWithByteMask is torch_npu.contrib.DropoutWithByteMask
        assert not hasattr(torch.nn, "nothing") and not hasattr(torch_npu.utils, "nothing")

        kinds = torch_npu.profiler.ProfilerActivity
        torch_npu._apply_patches([
            ["profiler.profile", torch_npu.profiler.profile],
            ["profiler.ProfilerActivity.CUDA", kinds.NPU],
            ["profiler.ProfilerActivity.CPU", kinds.CPU],
            ["added.jit", torch_npu.jit],
        ])
        from torch.added.jit import optimize
        kinds = torch.profiler.ProfilerActivity
        with torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA]) as running:
            torch.ones(2).npu().cos()
        assert "aten::cos" in {event.name for event in running.events()}
    """)


def test_output_folders_are_made_and_removed_but_not_through_a_link(tmp_path):
    folder, link = tmp_path / "a" / "b", tmp_path / "link"
    PathManager.make_dir_safety(str(folder))
    link.symlink_to(folder)
    with pytest.raises(RuntimeError, match="symbolic link"):
        PathManager.remove_path_safety(f"{link}/")
    assert folder.is_dir()
    PathManager.remove_path_safety(str(folder))
    assert not folder.exists()
