"""The profiler's schedule, its other threads, and profiling on request."""

import json
import os
import re
import threading

import pytest
import torch

from processes import run_python
from torch_npu import profiler
from torch_npu.profiler import dynamic_profile

pytestmark = pytest.mark.filterwarnings("ignore:Profiler won't be using warmup")


@pytest.fixture
def save(monkeypatch, tmp_path):
    monkeypatch.setattr(dynamic_profile, "_state", dynamic_profile._State())
    dynamic_profile.init(tmp_path / "watched")
    file = tmp_path / "watched/profiler_config.json"

    def save(**changes):
        config = json.loads(file.read_text()) | {"prof_dir": str(tmp_path), "analyse": True}
        later = file.stat().st_mtime + 1
        file.write_text(json.dumps(config | changes))
        os.utime(file, (later, later))

    yield save
    dynamic_profile._finish()


def train(steps):
    for number in steps:
        with torch.profiler.record_function(f"work {number}"):
            torch.ones(2).npu().cos()
        dynamic_profile.step()


def recorded(folder, pattern=r"work (\d+)"):
    traces = folder.glob("*/ASCEND_PROFILER_OUTPUT/trace_view.json")
    return sorted({int(n) for trace in traces for n in re.findall(pattern, trace.read_text())})


def test_each_saved_configuration_runs_once(save, tmp_path):
    train(range(2))
    save(start_step=4, warmup=1, active=2, metadata={"job": 17})
    train(range(2, 9))
    assert recorded(tmp_path) == recorded(tmp_path, r"ProfilerStep#([56])") == [5, 6]
    assert recorded(tmp_path, r'"job": (\d+)') == [17]
    save(start_step=-1, warmup=0, active=1)
    train(range(9, 13))
    assert recorded(tmp_path) == [5, 6, 10]


def test_starting_by_hand_after_a_resume(save, tmp_path):
    dynamic_profile.set_state({"cur_step": 50})
    save(start_step=52)
    train(range(50, 54))
    dynamic_profile.start()
    train(range(54, 56))
    assert recorded(tmp_path) == [52, 54]


def test_another_ranks_or_a_bad_configuration_records_nothing(save, tmp_path):
    save(start_step=-1, is_rank=True, rank_list=[1])
    train(range(3))
    for changes, problem in (
        ({"is_rank": False, "start_step": 1}, "has passed"),
        ({"start_step": "soon"}, "start_step must be of type int"),
        ({"start_step": -1, "activities": ["TPU"]}, "TPU"),
    ):
        save(**changes)
        with pytest.warns(UserWarning, match=problem):
            train(range(3))
    assert recorded(tmp_path) == []


def test_the_variable_needs_no_change_to_the_script(tmp_path):
    code = f"""
        import json, pathlib, time, torch, torch_npu
        optimizers = [torch.optim.SGD([torch.ones(1, requires_grad=True)]) for _ in range(2)]
        config = dict(start_step=2, analyse=True, prof_dir="{tmp_path}")
        time.sleep(0.05)  # a tick of the file system's clock
        pathlib.Path("{tmp_path}/profiler_config.json").write_text(json.dumps(config))
        for number in range(4):
            with torch.profiler.record_function(f"work {{number}}"):
                pass
            for optimizer in optimizers:
                optimizer.step()
    """
    run_python(code, PROF_CONFIG_PATH=tmp_path)
    assert recorded(tmp_path) == [2]


def test_a_schedule_mends_a_bad_argument():
    with pytest.warns(UserWarning, match="active: 0 becomes 1"):
        schedule = profiler.schedule(1, 0, 1, repeat=1)
    assert [schedule(n).name for n in range(4)] == ["NONE", "WARMUP", "RECORD_AND_SAVE", "NONE"]


def test_only_a_thread_that_joins_is_recorded():
    def work():
        torch.ones(2).npu().sin()
        profiler.profile.enable_profiler_in_child_thread()
        torch.ones(2).npu().cos()
        profiler.profile.disable_profiler_in_child_thread()
        torch.ones(2).npu().tan()

    with profiler.profile() as running:
        thread = threading.Thread(target=work)
        thread.start(), thread.join()
    names = {event.name for event in running.events()}
    assert names & {"aten::sin", "aten::cos", "aten::tan"} == {"aten::cos"}
    with pytest.warns(UserWarning, match="No profile is recording"):
        work()
