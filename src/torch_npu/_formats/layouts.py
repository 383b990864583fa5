"""Where each format puts a tensor's elements."""

import enum
import math
import warnings
from collections.abc import Sequence

from torch_npu._core import native


class Format(enum.IntEnum):
    """The order of a storage's bytes, by the vendor's names and numbers."""

    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NC1HWC0_C04 = 12
    HWCN = 16
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    NC = 35
    NCL = 47
    FRACTAL_NZ_C0_16 = 50
    FRACTAL_NZ_C0_32 = 51
    FRACTAL_NZ_C0_2 = 52
    FRACTAL_NZ_C0_4 = 53
    FRACTAL_NZ_C0_8 = 54

    def __str__(self) -> str:
        return self.name


BASE_FORMATS = (Format.NCHW, Format.NHWC, Format.ND, Format.NCDHW)
_NZ_BLOCKS = {
    Format.FRACTAL_NZ_C0_2: 2,
    Format.FRACTAL_NZ_C0_4: 4,
    Format.FRACTAL_NZ_C0_8: 8,
    Format.FRACTAL_NZ_C0_16: 16,
    Format.FRACTAL_NZ_C0_32: 32,
}
_NZ_FORMATS = (Format.FRACTAL_NZ, *_NZ_BLOCKS)

# Each format's logical axes, then its physical axes from the outermost inwards. The capital letter
# counts blocks of that axis, whose elements lie innermost. A starred axis is padded to 16s.
_ORDERS = {
    Format.NC1HWC0: ("nchw", "n C h w"),
    Format.FRACTAL_Z: ("nchw", "C h w n*"),
    Format.NDC1HWC0: ("ncdhw", "n d C h w"),
    Format.FRACTAL_Z_3D: ("ncdhw", "d C h w n*"),
    Format.NDHWC: ("ncdhw", "n d h w C"),
}
_AXES_AT_LOW_RANK = {1: "c", 2: "ch", 3: "chw"}


def known_format(number: int) -> Format:
    usable = [*BASE_FORMATS, *_ORDERS, *_NZ_FORMATS]
    if number not in usable:
        choices = ", ".join(f"{format.name} ({format.value})" for format in sorted(usable))
        raise RuntimeError(f"unknown format type: {int(number)}. The formats are {choices}.")
    return Format(number)


def default_format(rank: int) -> Format:
    return {4: Format.NCHW, 5: Format.NCDHW}.get(rank, Format.ND)


def ranks_held(format: Format) -> range:
    if format in _ORDERS:
        return range(1, 5) if _ORDERS[format][0] == "nchw" else range(5, 6)
    return range(2 if format in _NZ_FORMATS else 0, 1 << 16)


def blocks_of(format: Format) -> tuple[int, ...]:
    """The block sizes that a private format can have."""
    if format == Format.FRACTAL_NZ:
        return 8, 16, 32
    return (_NZ_BLOCKS.get(format, 1 if format == Format.NDHWC else 16),)


def adjusted(format: Format, rank: int) -> Format:
    """The format that a new storage gets when `format` is asked for."""
    if rank == 0:
        return Format.ND
    if format in _NZ_FORMATS and rank < 2:
        warnings.warn(
            "Cannot create tensor with NZ format while dim < 2, so it gets the ND format.",
            stacklevel=1,
        )
        return Format.ND
    if format == Format.NCDHW:
        return default_format(rank)
    if format in (Format.ND, Format.NCHW):
        return Format.NCHW if rank == 4 else Format.ND
    return format


def layout_for(
    format: Format, shape: Sequence[int], itemsize: int, nz_block: int | None = None
) -> native.Layout:
    """Describe a private format to the core. `nz_block` overrides FRACTAL_NZ's block size."""
    held = ranks_held(format)
    if len(shape) not in held:
        ranks = f"{held[0]} to {held[-1]}" if len(held) > 1 else str(held[0])
        raise RuntimeError(
            f"A tensor of shape {tuple(shape)} cannot convert to {format}: "
            f"it has rank {len(shape)}, and the format holds rank {ranks}."
        )
    if format in _NZ_FORMATS:
        block = _NZ_BLOCKS.get(format) or nz_block or (32 if itemsize == 1 else 16)
        batch = [str(dim) for dim in range(len(shape) - 2)]
        axes, order = [*batch, "m", "k"], [*batch, "K", "m*"]
    else:
        (block,) = blocks_of(format)
        axes = list(_AXES_AT_LOW_RANK.get(len(shape), _ORDERS[format][0]))
        order = _ORDERS[format][1].split()

    sizes, strides, numel = dict(zip(axes, shape, strict=True)), {}, block
    gaps = {}  # (start, end) within each run of `end` elements, by whether the axis is blocked
    for physical in reversed(order):
        axis = physical.rstrip("*").lower()
        size = sizes.get(axis, 1)
        strides[axis] = numel
        if physical.isupper():
            blocked_dim = axes.index(axis)
            full, extent = size // block, -(-size // block)
        else:
            full, extent = size, size + -size % 16 if physical.endswith("*") else size
        if full < extent:
            gaps[physical.isupper()] = (full * numel, extent * numel)
        numel *= extent
    if min(shape) < 0 or numel * itemsize >= 1 << 63:
        raise RuntimeError(f"Cannot create a tensor of shape {tuple(shape)}: a size is invalid.")
    regions = {
        blocked: (start, numel // end, end, end - start)
        for blocked, (start, end) in gaps.items()
        if numel
    }
    return native.Layout(
        format,
        shape,
        [strides[axis] for axis in axes],
        blocked_dim,
        block,
        numel,
        itemsize,
        format in _NZ_FORMATS or numel == math.prod(shape),
        regions.get(False),
        regions.get(True),
    )
