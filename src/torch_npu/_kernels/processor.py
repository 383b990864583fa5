"""Every choice that depends on the host's processor. None of them may change the accuracy.

A test makes the machine act as a lesser one by naming it in `VARIABLE`, before the import.
"""

import functools
import os
import platform
from typing import NamedTuple

import torch

from torch_npu import _versions
from torch_npu._kernels.routines import Tile

VARIABLE = "_NPU_EMULATOR_PROCESSOR"


class Processor(NamedTuple):
    target: str | None  # LLVM's name for what our kernels are compiled for; None is the host
    has_bfloat16: bool = False  # ATen's bfloat16 products are faster than its float32 ones
    runs_tiles: bool = True  # it has at least the registers that our product is written for
    is_tuned: bool = True  # it was measured beside ATen's float32 product on such a processor
    shifts_float32: bool = False  # `ShiftedImages` is ahead of oneDNN even with nothing to widen
    tile: Tile = Tile(6, 1, 48, 512, 128)
    thin_tile: tuple[int, int] = (3, 2)  # the same for few rows, by rows and columns
    thin_rows: int = 12  # with more rows, it pays to widen the weight once, into panels
    has_int8: bool = False  # ATen's int8 product is exact, and faster than its float32 one


KINDS = {
    "x86-64": Processor("x86-64", runs_tiles=False),
    "avx2": Processor("haswell"),
    "avx512": Processor(
        "skylake-avx512", shifts_float32=True, tile=Tile(6, 4, 48, 768, 128), thin_tile=(4, 6),
        thin_rows=32,
    ),
    "neon": Processor("tsv110", is_tuned=False, thin_tile=(2, 2)),
}  # fmt: skip


@functools.cache
def processor() -> Processor:
    if kind := os.environ.get(VARIABLE):
        return KINDS[kind]
    capability = torch.backends.cpu.get_cpu_capability()
    kind = {"AVX512": "avx512", "AVX2": "avx2"}.get(capability, "x86-64")
    return KINDS["neon" if platform.machine() == "aarch64" else kind]._replace(
        target=None,
        has_bfloat16=_versions.processor_has_bfloat16() and torch.backends.mkldnn.is_available(),
        has_int8=capability == "AVX512" and _versions.processor_has_vnni(),
    )
