"""Profiles a running job whenever someone saves its `profiler_config.json`.

As with the vendor, a bad configuration gives a warning and never stops the job.
"""

import atexit
import copy
import json
import os
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_npu.profiler import experimental_config as options
from torch_npu.profiler.profiler import ProfilerActivity, profile, tensorboard_trace_handler
from torch_npu.profiler.scheduler import Schedule

__all__ = ["init", "set_state", "start", "step"]

Config = dict[str, Any]

_AT_ONCE = -1  # as a start_step
_SWITCHES = ("record_shapes", "profile_memory", "with_stack", "with_flops", "with_modules")
_DEFAULTS: Config = {
    "activities": ["CPU", "NPU"],
    "prof_dir": "./",
    "start_step": 0,
    "warmup": 0,
    "active": 1,
    "rank_list": [],
    "metadata": {},
    **dict.fromkeys(("analyse", "async_mode", "is_rank", *_SWITCHES), False),
    "experimental_config": asdict(options._ExperimentalConfig()) | {"aic_metrics": "AiCoreNone"},
}


@dataclass
class _State:
    file: Path | None = None
    saved_at: int = 0
    step: int = 0
    waiting: Config | None = None
    running: profile | None = None
    steps_left: int = 0


_state = _State()


def init(path: str) -> None:
    """Watch `profiler_config.json` in this folder. Both are made if they are missing."""
    if _state.file:
        warnings.warn(f"dynamic_profile already watches {_state.file}.", stacklevel=2)
        return
    file = Path(path, "profiler_config.json").absolute()
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        if not file.exists():  # whole or not at all, since other ranks may be looking
            draft = file.with_suffix(f".{os.getpid()}")
            draft.write_text(json.dumps(_DEFAULTS, indent=4))
            draft.replace(file)
        _state.file, _state.saved_at = file, file.stat().st_mtime_ns
    except OSError as error:
        warnings.warn(f"dynamic_profile cannot use {path}: {error}", stacklevel=2)


def step() -> None:
    """End a step of training, and look at the configuration."""
    _state.step += 1
    _notice_a_change()
    if _state.running:
        _state.running.step()
        _state.steps_left -= 1
        if not _state.steps_left:
            _finish()
    elif (config := _state.waiting) and config["start_step"] <= _state.step:
        _state.waiting = None
        if config["start_step"] in (_AT_ONCE, _state.step):
            _begin(config)
        elif config != _DEFAULTS:
            warnings.warn(f"start_step has passed: this is step {_state.step}.", stacklevel=2)


def start(config_path: str | None = None) -> None:
    """Start now, with this file's configuration or else the watched one's."""
    file = Path(config_path) if config_path else _state.file
    if _state.running or not file:
        problem = "is profiling already" if _state.running else "needs init() or a config_path"
        warnings.warn(f"dynamic_profile {problem}.", stacklevel=2)
    elif config := _read(file):
        _begin(config)


def set_state(state_step: dict[str, int]) -> None:
    """Go on counting from `state_step["cur_step"]`, as after a checkpoint is loaded."""
    number = state_step.get("cur_step", 0) if isinstance(state_step, dict) else None
    if isinstance(number, int) and number >= 0:
        _state.step = number
    else:
        warnings.warn(f"Expected {{'cur_step': a count}}, not {state_step!r}.", stacklevel=2)


def _follow_optimizer(path: str) -> None:
    """For PROF_CONFIG_PATH. The first optimizer to take a step sets the pace."""
    leaders: list[int] = []

    def after_step(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
        leaders[:] = leaders or [id(optimizer)]
        if id(optimizer) in leaders:
            step()

    init(path)
    register_optimizer_step_post_hook(after_step)


def _notice_a_change() -> None:
    try:
        saved_at = _state.file.stat().st_mtime_ns if _state.file else 0
    except OSError:  # an editor is replacing it
        return
    if _state.file and saved_at != _state.saved_at:
        config = _read(_state.file)
        is_ours = config and (not config["is_rank"] or _rank() in config["rank_list"])
        _state.saved_at, _state.waiting = saved_at, config if is_ours else None


def _rank() -> int:
    if torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return int(os.environ.get("RANK", 0))


def _read(file: Path) -> Config | None:
    try:
        config = copy.deepcopy(_DEFAULTS) | json.loads(file.read_text())
        for name, default in _DEFAULTS.items():
            if not isinstance(config[name], type(default)):
                raise TypeError(f"{name} must be of type {type(default).__name__}")
    except (OSError, ValueError, TypeError) as error:
        warnings.warn(f"dynamic_profile cannot use {file}: {error}", stacklevel=2)
        return None
    return config


def _begin(config: Config) -> None:
    schedule = Schedule(wait=0, active=config["active"], warmup=config["warmup"], repeat=1)
    extras = dict(config["experimental_config"])
    try:
        metric = extras.get("aic_metrics", "AiCoreNone")
        extras["aic_metrics"] = getattr(options.AiCMetrics, metric, metric)
        running = profile(
            activities=[ProfilerActivity[name.upper()] for name in config["activities"]],
            schedule=schedule,
            on_trace_ready=tensorboard_trace_handler(config["prof_dir"], None, config["analyse"]),
            experimental_config=options._ExperimentalConfig(**extras),
            **{name: config[name] for name in _SWITCHES},
        )
    except (AttributeError, KeyError, TypeError) as error:
        warnings.warn(f"dynamic_profile cannot use its configuration: {error!r}", stacklevel=3)
        return
    for key, value in config["metadata"].items():
        running.preset_metadata_json(key, json.dumps(value))
    running.step_num = first = _state.step  # so that the trace names the job's own steps
    running.schedule = lambda number: schedule(number - first)
    running.start()
    _state.running, _state.steps_left = running, schedule.warmup + schedule.active


@atexit.register
def _finish() -> None:
    running, _state.running = _state.running, None
    if running:
        running.stop()
