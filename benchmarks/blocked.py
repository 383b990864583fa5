"""The families on private formats, beside their own time on as many plain bytes."""

from collections.abc import Iterator

import torch

from benchmarks.families import Family, check_direction, families
from benchmarks.formats import SHAPES
from benchmarks.timing import Row, best_times, dtype_name, passes
from torch_npu import Format, npu_format_cast


def run() -> Iterator[Row]:
    """An affine grid has another rank than its input, so the two never share a format."""
    torch.npu.config.allow_internal_format = True
    try:
        for dtype in (torch.float32, torch.float16):
            for format, shape in SHAPES.items():
                padded = (shape[0], shape[1] + -shape[1] % 16, *shape[2:])
                plain = families(padded, dtype)
                for name, family in families(shape, dtype).items():
                    if name != "affine_grid":
                        yield from _compare(name, family, plain[name], format)
    finally:
        torch.npu.config.allow_internal_format = False


def _compare(name: str, family: Family, plain: Family, format: Format) -> Iterator[Row]:
    function, inputs = family

    def blocked(tensor: torch.Tensor) -> torch.Tensor:
        moved = tensor.npu()
        return npu_format_cast(moved, format) if tensor.dim() > 1 else moved

    ours, dense = passes(function, inputs, blocked), passes(*plain, "npu")
    for direction, exact in passes(function, [t.float() for t in inputs], "cpu").items():
        case = f"{name} {direction} {dtype_name(inputs[0].dtype)}"
        check_direction(case, ours[direction], exact)
        contenders = {"npu": ours[direction], "dense": dense[direction]}
        yield Row(f"{case} {format}", best_times(contenders))
