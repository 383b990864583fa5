"""What HCCL refuses, in the vendor's key words. The `generic` chip lifts every `limit`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu._chips.rules import binding, limit, refuse, require
from torch_npu.distributed._buffers import describe, is_private

REDUCED = frozenset(
    [
        torch.int8,
        torch.int16,
        torch.int32,
        torch.int64,
        torch.float16,
        torch.bfloat16,
        torch.float32,
    ]
)
ALL_REDUCED = REDUCED | {torch.bool, torch.uint8}
_MOVED = ALL_REDUCED | {torch.uint16, torch.uint32, torch.uint64, torch.float64}
_MOVED |= {torch.float8_e4m3fn, torch.float8_e5m2}
_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)


def only(items: Sequence[Any]) -> Any:
    require(len(items) == 1, f"A rank drives one npu, but the list has {len(items)} entries.")
    return items[0]


def require_rank(role: str, rank: int, size: int) -> None:
    require(0 <= rank < size, f"The {role} is rank {rank}, but the group has {size} ranks.")


def require_one_each(tensors: Sequence[Tensor], size: int) -> None:
    require(len(tensors) == size, f"The list has {len(tensors)} tensors, for {size} ranks.")


def require_count(tensor: Tensor, count: int, role: str) -> None:
    if tensor.numel() != count:
        refuse(f"The {role} is {describe(tensor)}, but it must have {count} elements.")


def check(
    contiguous: Sequence[Tensor] = (), dense: Sequence[Tensor] = (), strided: Sequence[Tensor] = ()
) -> None:
    """Check the tensors of one call, which are grouped by the layout that HCCL needs of them."""
    tensors = [*contiguous, *dense, *strided]
    require(tensors, "Tensor list must be nonempty.")
    first = tensors[0]
    for tensor in tensors:
        if tensor.device.type != "npu" or tensor.layout != torch.strided:
            refuse(f"Tensors must be NPU and dense, not {tensor.layout} on {tensor.device}.")
        if tensor.device != first.device:
            refuse(f"Tensors must be on one device, not {first.device} and {tensor.device}.")
        if tensor.dtype != first.dtype:
            refuse(f"Tensors must have identical type, not {first.dtype} and {tensor.dtype}.")
    if not binding():
        return
    if first.dtype not in _MOVED:
        limit(False, f"Unsupported data type for HCCL process group: {first.dtype}.")
    for tensor in contiguous:
        if not tensor.is_contiguous() and not _is_channels_last(tensor):
            limit(False, f"Tensors must be contiguous, but {_strides(tensor)}")
    for tensor in dense:
        if not tensor.is_contiguous() and not torch.ops.aten.is_non_overlapping_and_dense(tensor):
            limit(False, f"Tensors must be non-overlapping and dense, but {_strides(tensor)}")
    for tensor in (*contiguous, *dense):
        if (offset := tensor.storage_offset()) and is_private(tensor):
            limit(False, f"In a private format, storage_offset must be 0, but it is {offset}.")


def _is_channels_last(tensor: Tensor) -> bool:
    return any(tensor.is_contiguous(memory_format=format) for format in _CHANNELS_LAST)


def _strides(tensor: Tensor) -> str:
    return f"{describe(tensor)} has the strides {list(tensor.stride())}."
