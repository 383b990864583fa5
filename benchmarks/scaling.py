"""Time and peak memory at ten times the usual sizes: python -m benchmarks.scaling"""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks import attention, families, formats, fused, models, networks
from benchmarks.timing import Run, best_times, megabytes, passes
from torch_npu import Format, npu_format_cast

Case = tuple[str, Callable[[int], Run], int]  # the last is how the work grows


def _both_passes(function: Callable[..., torch.Tensor], inputs: list[torch.Tensor]) -> Run:
    runs = passes(function, inputs, "npu").values()
    return lambda: [run() for run in runs]


def _family(name: str, scale: int) -> Run:
    shape = (families.SHAPE[0] * scale, *families.SHAPE[1:])
    return _both_passes(*families.families(shape, torch.float32)[name])


def _fused(name: str, scale: int) -> Run:
    function, _, inputs = fused.operators(torch.float32, scale)[name]
    return _both_passes(function, inputs)


def _blocks(format: Format, scale: int) -> Run:
    rows, *rest = formats.SHAPES[format]
    x = torch.randn(rows * scale, *rest).npu()
    return lambda: npu_format_cast(torch.threshold_(npu_format_cast(x, format), 0, 0), Format.ND)


def _attention(scale: int) -> Run:
    shape = (1, attention.HEADS, 2048 * scale, attention.WIDTH)
    function = functools.partial(attention.causal, attention.compressed_mask())
    return _both_passes(function, [torch.randn(shape, requires_grad=True) for _ in "qkv"])


def _training(name: str, scale: int) -> Run:
    return models.training_step(*models.tasks(scale)[name], "npu", torch.float32)


def _decoding(scale: int) -> Run:
    return models.decoder(networks.Llama(networks.SIZE_135M).bfloat16(), "npu", 16 * scale)


def _cases() -> Iterator[Case]:
    for name in ("silu", "prelu", "threshold", "bce", "affine_grid"):
        yield name, functools.partial(_family, name), 10
    for format in formats.SHAPES:
        yield f"pack, threshold, unpack {format}", functools.partial(_blocks, format), 10
    for name in ("rms_norm", "add_rms_norm", "cross_entropy", "swiglu", "rotary_mul"):
        yield name, functools.partial(_fused, name), 10
    yield "attention", _attention, 100
    for name in ("llama", "resnet18"):
        yield f"{name} step", functools.partial(_training, name), 10
    yield "decoding", _decoding, 10


def _measure(run: Run) -> tuple[float, float]:
    """Seconds, and the megabytes by which the process grows while it runs."""
    run()
    torch.npu.empty_cache()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the earlier peak
    before = megabytes("VmRSS")
    seconds = best_times({"npu": run}, rounds=2)["npu"]
    return seconds, megabytes("VmHWM") - before


def main() -> None:
    print(f"{'':36}{'work':>6}{'time':>8}{'memory':>8}")
    for name, build, growth in _cases():
        (time, memory), (large_time, large_memory) = (_measure(build(scale)) for scale in (1, 10))
        print(
            f"{name:36}{growth:5}x{large_time / time:7.1f}x{large_memory / memory:7.1f}x"
            f"   ({large_time:.3g} s, {large_memory:.0f} MB)",
            flush=True,
        )


if __name__ == "__main__":
    main()
