"""Tensors and storages made from their parts, under the names of the vendor's extension."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_npu._core import native
from torch_npu._formats import storage as formats
from torch_npu._formats.layouts import BASE_FORMATS, Format, layout_for
from torch_npu.npu._devices import existing_index


def _empty_strided_npu(
    size: Sequence[int], stride: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device="npu")


def _construct_storage_from_data_pointer(
    data_ptr: int, device: torch.device, nbytes: int
) -> torch.UntypedStorage:
    """The bytes as they lie, whatever format their owner has. It must outlive this storage."""
    return native.borrow_memory(data_ptr, nbytes, existing_index(device)).untyped_storage()


def _construct_NPU_Tensor_From_Storage_And_Metadata(
    metadata: dict[str, Any], storage: torch.UntypedStorage
) -> torch.Tensor:
    """The keys are dtype, size, stride, storage_offset and, to declare a format, npu_format."""
    size, dtype = metadata["size"], metadata["dtype"]
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, 0, (0,), (1,))
    present = formats.describe(tensor).format
    if (wanted := Format(metadata.get("npu_format", present))) != present:
        if wanted in BASE_FORMATS:
            native.label_storage(tensor, wanted, size)
        else:
            native.impose_layout(tensor, layout_for(wanted, size, dtype.itemsize, None))
    return tensor.as_strided_(size, metadata["stride"], metadata["storage_offset"])


def _tensor_construct_from_storage(storage: Any) -> torch.Tensor:
    """All of a storage, in the shape and dtype that it was made for, or else as int8."""
    untyped = getattr(storage, "_untyped_storage", storage)
    raw = formats.whole(untyped, (untyped.nbytes(),), 1)
    shape, dtype = formats.describe(raw).shape, native.storage_dtype(raw)
    if dtype is None or math.prod(shape) * dtype.itemsize != untyped.nbytes():
        return raw
    return torch.empty(0, dtype=dtype, device=raw.device).set_(untyped, 0, shape, ())
