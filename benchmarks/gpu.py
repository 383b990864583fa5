"""The CUDA engine beside stock CUDA.

PyTorch runs autograd for one accelerator in a process, so the peer gets a process without the
emulator. The two run one after the other, on the same inputs.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks import families, models, networks
from benchmarks.timing import DTYPES, Row, best_times, check, dtype_name, passes


def time_families(device: str, batch: int, calls: int) -> dict[str, dict[str, float]]:
    """The limit is the time that a device copy needs for as many bytes as the kernel touches."""
    times, shape = {}, (batch, *families.SHAPE[1:])
    for dtype in DTYPES:
        source, target = (torch.ones(shape, dtype=dtype, device="cuda") for _ in range(2))
        copy = best_times({"copy": lambda a=target, b=source: a.copy_(b)}, 5, calls)["copy"]
        for name, (function, inputs) in families.families(shape, dtype).items():
            if device == "npu":  # float64 crosses the bridge to ATen's kernels
                exact = passes(function, [t.double() for t in inputs], device)
            for direction, run in passes(function, inputs, device).items():
                case = f"{name} {direction} {dtype_name(dtype)}"
                if device == "npu":
                    families.check_direction(case, run, exact[direction])
                limit = copy * families.tensors_touched(name, direction) / 2
                times[case] = best_times({device: run}, 5, calls) | {"limit": limit}
    return times


def time_training(device: str) -> tuple[float, float]:
    """The loss after two updates, and the time of a step."""
    with torch.device("cuda"):
        model = networks.Llama(networks.SIZE_1B).bfloat16()
    tokens = torch.randint(networks.SIZE_1B.vocabulary, (2, 2048))
    step = models.training_step(model, tokens, tokens.roll(-1), device, torch.bfloat16)
    losses = [step() for _ in range(3)]
    return float(losses[-1]), best_times({device: step}, 10)[device]


def on_both(function: str, *arguments: int) -> list[Any]:
    results = []
    for device in ("npu", "cuda"):
        done = subprocess.run(
            [sys.executable, "-m", __spec__.name, function, device, *map(str, arguments)],
            env=os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": str(int(device == "npu"))},
            stdout=subprocess.PIPE,
            check=True,
        )
        results.append(json.loads(done.stdout))
    return results


def five_families(batch: int, calls: int) -> Iterator[Row]:
    ours, theirs = on_both("time_families", batch, calls)
    for case, times in ours.items():
        yield Row(
            case, {"npu": times["npu"], "aten": theirs[case]["cuda"], "limit": times["limit"]}
        )


def training() -> Iterator[Row]:
    (our_loss, ours), (their_loss, theirs) = on_both("time_training")
    case = "llama 1B step bfloat16"
    check(case, *torch.tensor([our_loss, their_loss], dtype=torch.bfloat16))
    yield Row(case, {"npu": ours, "aten": theirs})


if __name__ == "__main__":
    torch.manual_seed(0)
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2], *map(int, sys.argv[3:]))))
