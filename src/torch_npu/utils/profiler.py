"""Profiles one step of a training loop, and then ends the process."""

import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from torch_npu import profiler

__all__ = ["Profile", "Singleton"]


def Singleton(cls: type) -> Callable[..., Any]:
    """Every call gives the instance that the first one made."""
    made: list[object] = []

    @functools.wraps(cls, updated=())
    def instance(*args: Any, **kwargs: Any) -> Any:
        if not made:
            made.append(cls(*args, **kwargs))
        return made[0]

    return instance


@Singleton
class Profile:
    """Call `start` and `end` around every step. Steps count from 1.

    `profile_type` is "TORCH" or "ASCEND_PROFILER"; anything else profiles nothing. Further keywords
    go to that profiler.
    """

    def __init__(
        self, start_step: int = 10, save_path: str = "./npu_profiling",
        profile_type: str | None = None, use_npu: bool = True, record_shape: bool = True,
        experimental_config: profiler._ExperimentalConfig | None = None, **kwargs: Any,
    ) -> None:  # fmt: skip
        self.start_step, self.save_path, self.profile_type = start_step, save_path, profile_type
        self.step_count, self._inside = 0, False
        self.prof: Any = None
        if profile_type == "TORCH":
            self.prof = torch.autograd.profiler.profile(**kwargs)
        elif profile_type == "ASCEND_PROFILER":
            self.prof = profiler.profile(
                on_trace_ready=profiler.tensorboard_trace_handler(save_path),
                experimental_config=experimental_config,
                record_shapes=kwargs.pop("record_shapes", record_shape),
                **kwargs,
            )
        if self.prof:
            Path(save_path).mkdir(parents=True, exist_ok=True)

    def start(self) -> None:
        if self._inside:
            raise RuntimeError("Profile.start can only be called once before end.")
        self._inside = True
        self.step_count += 1
        if self.prof and self.step_count == self.start_step:
            self.prof.__enter__()

    def end(self) -> None:
        if not self._inside:
            raise RuntimeError("Profile.end must follow start.")
        self._inside = False
        if self.prof and self.step_count == self.start_step:
            self.prof.__exit__(None, None, None)
            if self.profile_type == "TORCH":
                name = time.strftime("torch_prof_%Y%m%d%H%M%S.json")
                self.prof.export_chrome_trace(str(Path(self.save_path, name)))
            sys.exit()
