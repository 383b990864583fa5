"""Packing and unpacking, beside the same in PyTorch's operators and beside a plain copy."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_npu
from benchmarks.timing import ENGINE, Row, best_times, check, dtype_name
from torch_npu import Format, npu_format_cast

# Each format's shape, the split of its padded shape into blocks, and the order of those.
_FORMATS = {
    Format.NC1HWC0: ((64, 60, 56, 56), (64, 4, 16, 56, 56), (0, 1, 3, 4, 2)),
    Format.FRACTAL_Z: ((1024, 1020, 3, 3), (1024, 64, 16, 3, 3), (1, 3, 4, 0, 2)),
    Format.FRACTAL_NZ: ((4096, 3068), (4096, 192, 16), (1, 0, 2)),
}
SHAPES = {format: shape for format, (shape, _, _) in _FORMATS.items()}


def packing(scale: int = 1) -> Iterator[Row]:
    for dtype in (torch.float32, torch.float16):
        for format, (shape, split, order) in _FORMATS.items():
            x = torch.randn(shape[0] * scale, *shape[1:], device=ENGINE).to(dtype)
            yield from _pack_and_unpack(x, format, (len(x), *split[1:]), order)


def _pack_and_unpack(
    x: Tensor, format: Format, split: tuple[int, ...], order: tuple[int, ...]
) -> Iterator[Row]:
    padding = (0, 0) * (x.dim() - 2) + (0, -x.shape[1] % 16)
    back = [order.index(dim) for dim in range(len(order))]

    def pack() -> Tensor:
        return F.pad(x, padding).view(split).permute(order).contiguous()

    dense, blocked = x.npu(), pack()
    packed, spare = npu_format_cast(dense, format), torch.empty_like(blocked)
    raw = torch_npu._core.native.physical_bytes(packed).view(x.dtype)
    check(f"pack {format}", (raw, npu_format_cast(packed, Format.ND)), (blocked.flatten(), x))
    directions: dict[str, tuple[Callable[[], Tensor], ...]] = {
        "pack": (lambda: npu_format_cast(dense, format), pack),
        "unpack": (
            lambda: npu_format_cast(packed, Format.ND),
            lambda: blocked.permute(back).flatten(1, 2)[:, : x.shape[1]].contiguous(),
        ),
    }
    for name, (ours, theirs) in directions.items():
        contenders = {"npu": ours, "aten": theirs, "limit": lambda: spare.copy_(blocked)}
        yield Row(f"{name} {format} {dtype_name(x.dtype)}", best_times(contenders))
