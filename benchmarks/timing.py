"""Times contenders side by side."""

import itertools
import os
import platform
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

# Where stock PyTorch runs. The GPU's peer process uses this module without the emulator.
ENGINE = os.environ.get("NPU_EMULATOR_ENGINE", "").strip().lower() or "cpu"
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
Run = Callable[[], object]
Move = Callable[[torch.Tensor], torch.Tensor]


class Row(NamedTuple):
    case: str
    seconds: dict[str, float]  # for "npu", then for each peer


def best_times(
    contenders: Mapping[str, Run], rounds: int = 5, calls: int = 1, seconds: float = 1.5
) -> dict[str, float]:
    """Seconds per call. Contenders take turns, and each one's best round counts.

    More rounds are added until `seconds` have passed. After a serial stretch, Linux can take half
    a second to spread the woken threads over the cores.
    """
    best, end = dict.fromkeys(contenders, float("inf")), time.perf_counter() + seconds
    for done in itertools.count():
        if done >= rounds and time.perf_counter() >= end:
            break
        for name, run in contenders.items():
            torch.accelerator.synchronize()
            started = time.perf_counter()
            for _ in range(calls):
                run()
            torch.accelerator.synchronize()
            best[name] = min(best[name], (time.perf_counter() - started) / calls)
    return best


def check(case: str, got: object, want: object) -> None:
    """A fast wrong answer does not count. `want` comes from float32 on the same inputs."""
    leaves = torch.utils._pytree.tree_leaves
    for actual, expected in zip(leaves(got), leaves(want), strict=True):
        expected = expected.detach().float()
        error = (actual.detach().to(expected) - expected).norm() / expected.norm()
        if not error < (1e-4 if actual.dtype == torch.float32 else 5e-2):
            raise SystemExit(f"{case}: the result is wrong, with a relative error of {error:.2g}")


def passes(
    function: Callable[..., torch.Tensor], inputs: list[torch.Tensor], device: str | Move
) -> dict[str, Run]:
    """The forward pass and any backward pass, on copies of `inputs`."""
    move = (lambda t: t.to(device, copy=True)) if isinstance(device, str) else device
    inputs = [move(t.detach()).requires_grad_(t.requires_grad) for t in inputs]
    leaves, output = [t for t in inputs if t.requires_grad], function(*inputs)
    if not leaves:
        return {"forward": lambda: function(*inputs)}
    seeded = torch.Generator(ENGINE).manual_seed(1)
    grad = torch.randn(output.shape, generator=seeded, device=ENGINE).bfloat16()
    grad = torch.empty_like(output).copy_(grad)
    return {
        "forward": lambda: function(*inputs),
        "backward": lambda: torch.autograd.grad(output, leaves, grad, retain_graph=True),
    }


def megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024 / 1e6


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def processor_name() -> str:
    """With the threads and the instructions in use. A virtual machine may hide the model's name."""
    info = Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(model name|cpu family|model|CPU part)\s*: (.*)", info, re.M))
    name = fields.pop("model name", platform.machine())
    numbers = ", ".join(map(" ".join, fields.items()))
    instructions = torch.backends.cpu.get_cpu_capability()
    return f"{name} ({numbers}), {torch.get_num_threads()} threads, {instructions}"
