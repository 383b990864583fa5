"""What `npu-emulator check` adds to a training step: python -m benchmarks.check"""

import torch

from benchmarks import networks
from benchmarks.models import training_step
from benchmarks.timing import Run, best_times
from torch_npu.emulator.check._session import Session

CASES = [
    (networks.SMALL, (4, 256)),
    (networks.SMALL, (1, 32)),
    (networks.LlamaSize(64, 32, 48, 2, 4, 2), (2, 16)),
]


def checked(step: Run) -> Run:
    session = Session()

    def run() -> None:
        session.start()
        step()
        session.stop()

    return run


def main() -> None:
    for size, batch in CASES:
        tokens = torch.randint(size.vocabulary, batch)
        step = training_step(networks.Llama(size), tokens, tokens.roll(-1), "npu", torch.float32)
        off, on = best_times({"off": step, "on": checked(step)}).values()
        case = f"llama of width {size.width}, {tokens.numel()} tokens"
        print(f"{case:36}{off * 1e3:8.1f} ms, checked {on * 1e3:8.1f} ms {on / off:6.2f}x")


if __name__ == "__main__":
    main()
