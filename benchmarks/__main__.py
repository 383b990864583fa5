"""Times npu beside stock PyTorch in one run: python -m benchmarks [SECTION...]"""

import argparse
import csv
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

# With a warm heap the peers pay no page faults, so ratios compare kernels and not allocators.
WARM_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
if any(os.environ.get(name) != value for name, value in WARM_HEAP.items()):
    os.execve(sys.executable, sys.orig_argv, os.environ | WARM_HEAP)

# Linux may wake a worker on the core that is already busy, which costs a time slice of 4 ms.
if os.environ.get("NPU_EMULATOR_ENGINE", "").strip().lower() != "cuda":
    os.environ.setdefault("OMP_PROC_BIND", "true")
CORES = os.sched_getaffinity(0)  # OpenMP binds this thread to the first, when torch is imported

import torch._functorch.config  # noqa: E402

from benchmarks import (  # noqa: E402
    attention,
    blocked,
    collectives,
    compiled,
    families,
    formats,
    fused,
    gpu,
    model_calls,
    models,
    overhead,
    triton_kernels,
)
from benchmarks.timing import ENGINE, Row, processor_name  # noqa: E402

SECTIONS: dict[str, dict[str, Callable[[], Iterator[Row]]]] = {
    "cpu": {
        "families": families.run,
        "packing": formats.packing,
        "blocked": blocked.run,
        "fused": fused.run,
        "overhead": overhead.run,
        "compiled": compiled.run,
        "triton": triton_kernels.run,
        "triton-product": triton_kernels.products,
        "triton-overhead": triton_kernels.overhead,
        "attention": attention.run,
        "model-calls": model_calls.run,
        "untouched": model_calls.untouched,
        "training": models.training,
        "decoding": models.decoding,
        "collectives": lambda: collectives.run(CORES),
    },
    "cuda": {
        "families": lambda: gpu.five_families(batch=64, calls=50),
        "large-families": lambda: gpu.five_families(batch=2048, calls=5),
        "packing": lambda: formats.packing(scale=16),
        "training": gpu.training,
    },
}


def report(rows: Iterator[Row]) -> list[Row]:
    """Print each row as it comes. A ratio above 1 means that npu is the faster."""
    done = []
    for row in rows:
        ours, peers = row.seconds["npu"], list(row.seconds)[1:]
        ratios = (f"{row.seconds[peer] / ours:7.2f}x {peer}" for peer in peers)
        print(f"  {row.case:40}{ours * 1e3:10.4g} ms", *ratios, flush=True)
        done.append(row)
    for peer in list(done[0].seconds)[1:]:
        all_ratios = [row.seconds[peer] / row.seconds["npu"] for row in done]
        mean = statistics.geometric_mean(all_ratios)
        print(f"  against {peer}: geometric mean {mean:.2f}x, worst {min(all_ratios):.2f}x")
    return done


def main() -> None:
    sections = SECTIONS[ENGINE]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(sections)}; all by default")
    parser.add_argument("--csv", type=Path, help="write every time to this file")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(sections):
        parser.error(f"no section {', '.join(unknown)}: choose from {', '.join(sections)}")
    torch._functorch.config.donated_buffer = False  # a compiled backward is run many times
    torch.manual_seed(0)

    print(processor_name())
    table = [("section", "case", "contender", "seconds"), ("processor", processor_name(), "", "")]
    for name in args.sections or sections:
        print(name, flush=True)
        for case, seconds in report(sections[name]()):
            table += [(name, case, who, f"{time:.4g}") for who, time in seconds.items()]
    if args.csv:
        with args.csv.open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(table)


if __name__ == "__main__":
    main()
