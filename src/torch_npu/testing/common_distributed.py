"""Helpers for tests that run on several npus."""

import functools
import unittest
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from torch_npu import npu

__all__ = ["TEST_SKIPS", "TestSkip", "init_pg", "skipIfUnsupportMultiNPU", "with_comms"]

_Test = Callable[..., Any]


class TestSkip(NamedTuple):
    exit_code: int
    message: str


def _too_few(needed: int) -> str:
    return f"Need at least {needed} npu devices. NPU_EMULATOR_DEVICES sets their number."


TEST_SKIPS = {
    "multi-npu": TestSkip(75, "Need several npu devices."),
    **{f"multi-npu-{needed}": TestSkip(75, _too_few(needed)) for needed in range(1, 9)},
    "hccl": TestSkip(76, "The hccl backend is not available."),
    "known_issues": TestSkip(77, "Skipped for a known issue."),
}


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Callable[[_Test], _Test]:
    """Skip a test if, when it runs, there are fewer devices."""

    def decorate(test: _Test) -> _Test:
        @functools.wraps(test)
        def run(*args: Any, **kwargs: Any) -> Any:
            if npu.device_count() < npu_number_needed:
                raise unittest.SkipTest(_too_few(npu_number_needed))
            return test(*args, **kwargs)

        return run

    return decorate


def init_pg(
    backend: str = "hccl", world_size: int = 1, rank: int = 0, file_name: str = "file://"
) -> None:
    """Join the default group through a file. On hccl, `npu:<rank>` becomes the current device."""
    if backend not in ("hccl", "gloo"):
        raise RuntimeError(f"Backend {backend} not supported: it must be hccl or gloo.")
    if backend == "hccl":
        if npu.device_count() < world_size:
            raise RuntimeError(_too_few(world_size))
        npu.set_device(rank)
    dist.init_process_group(backend, f"file://{file_name}", world_size=world_size, rank=rank)


def with_comms(func: _Test) -> _Test:
    """Run a method in a group: hccl, or gloo if there are fewer devices than ranks.

    Its class supplies `world_size`, `rank`, `file_name` and `destroy_pg()`.
    """
    if func is None:
        raise RuntimeError("with_comms needs a test function, but got None.")

    @functools.wraps(func)
    def run(self: Any, *args: Any, **kwargs: Any) -> None:
        backend = "hccl" if npu.device_count() >= self.world_size else "gloo"
        init_pg(backend, self.world_size, self.rank, self.file_name)
        npu.manual_seed(0)
        func(self, *args, **kwargs)
        self.destroy_pg()  # not after a failure: it may wait for ranks that never come

    return run
