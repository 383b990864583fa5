"""Reads, makes and converts the format of a tensor's storage."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_npu._core import native
from torch_npu._formats.layouts import BASE_FORMATS, Format, adjusted, layout_for, ranks_held


class StorageInfo(NamedTuple):
    format: Format
    shape: tuple[int, ...]  # of the tensor that the storage was made for
    physical_nbytes: int
    layout: native.Layout | None  # None for base formats


def describe(tensor: torch.Tensor) -> StorageInfo:
    format, shape, nbytes, layout = native.describe_storage(tensor)
    return StorageInfo(Format(format), tuple(shape), nbytes, layout)


def allocate(
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    format: Format,
    nz_block: int | None = None,
) -> torch.Tensor:
    format = adjusted(format, len(shape))
    if format in BASE_FORMATS:
        tensor = torch.empty(shape, dtype=dtype, device=device)
        native.label_storage(tensor, format, shape)
        return tensor
    layout = layout_for(format, shape, dtype.itemsize, nz_block)
    return native.empty_with_layout(layout, dtype, -1 if device.index is None else device.index)


def whole(storage: torch.UntypedStorage, shape: Sequence[int], itemsize: int) -> torch.Tensor:
    """All of a storage, as a tensor whose dtype only carries the element size."""
    dtype = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(itemsize)
    empty = torch.empty(0, dtype=dtype or torch.complex128, device=storage.device)
    return empty.set_(storage, 0, shape, ())


def converts(tensor: torch.Tensor, format: Format, nz_block: int | None = None) -> bool:
    """Whether a cast to `format` moves bytes."""
    info = describe(tensor)
    if info.layout is None:
        return format not in BASE_FORMATS
    return format != info.format or nz_block not in (None, info.layout.block)


def cast(tensor: torch.Tensor, format: Format, nz_block: int | None = None) -> torch.Tensor:
    """Return `tensor` in `format`. Between base formats that only relabels its own storage."""
    info = describe(tensor)
    if not converts(tensor, format, nz_block):
        if format != info.format:
            native.label_storage(tensor, format, info.shape)
        return tensor
    tensor = tensor.resolve_conj().resolve_neg()
    if not _follows_its_storage(tensor, info, format):
        return allocate(tensor.shape, tensor.dtype, tensor.device, format, nz_block).copy_(tensor)
    result = allocate(info.shape, tensor.dtype, tensor.device, format, nz_block)
    result.copy_(tensor.as_strided(info.shape, result.stride(), 0))
    return result.as_strided_(tensor.shape, tensor.stride(), tensor.storage_offset())


def cast_like(tensor: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    """Return `tensor` in the format of `model`, if that can hold it."""
    info = describe(model)
    if tensor.dim() not in ranks_held(info.format):
        return tensor
    return cast(tensor, info.format, info.layout.block if info.layout else None)


def _follows_its_storage(tensor: torch.Tensor, info: StorageInfo, format: Format) -> bool:
    """Whether a cast converts the whole storage by its own shape, and keeps the view on top."""
    return (
        tensor.shape != info.shape
        and len(info.shape) in ranks_held(format)
        and math.prod(info.shape) * tensor.itemsize == tensor.untyped_storage().nbytes()
    )


def inherit_format(result: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Give an operator's new result the private format of its input, where that can hold it."""
    format = describe(source).format
    if (
        result.device != source.device
        or result.layout != torch.strided
        or result.dtype == torch.float64
        or result.dim() != source.dim()
        or result.dim() not in ranks_held(format)
    ):
        return result
    return allocate(result.shape, result.dtype, result.device, format).copy_(result)


def copy_format(source: torch.UntypedStorage, target: torch.UntypedStorage) -> None:
    """Convert `target`, which holds a base-format copy of `source`, to the format of `source`."""
    info = describe(whole(source, (0,), 1))
    convert_storage(target, info.format, info.shape, *block_and_itemsize(info))


def block_and_itemsize(info: StorageInfo) -> tuple[int, int]:
    return (info.layout.block, info.layout.itemsize) if info.layout else (0, 0)


def convert_storage(
    storage: torch.UntypedStorage, format: Format, shape: Sequence[int], block: int, itemsize: int
) -> None:
    """Repack a base-format storage where it stands, so that all of its tensors follow."""
    probe = whole(storage, (0,), 1)
    if describe(probe).layout is not None:
        return  # another of its tensors came first
    if format in BASE_FORMATS:
        native.label_storage(probe, format, shape)
        return
    if math.prod(shape) * itemsize != storage.nbytes():
        raise RuntimeError(
            f"A storage of {storage.nbytes()} bytes cannot hold a {format} tensor of shape "
            f"{tuple(shape)} with {itemsize}-byte elements."
        )
    dense = whole(storage, shape, itemsize)
    native.swap_memory(
        dense, allocate(shape, dense.dtype, dense.device, format, block).copy_(dense)
    )
