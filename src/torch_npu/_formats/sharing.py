"""Sends npu storages to other processes.

Both processes then use the same memory, as with CUDA. The engine's own mechanism carries it. A
storage in a private format arrives as a copy, in that format.
"""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_storage

from torch_npu._core import native
from torch_npu._formats import storage

# On a storage whose memory is shared: the engine tensor that owns that memory.
_OWNER = "_npu_shared_bytes"


def register() -> None:
    ForkingPickler.register(torch.UntypedStorage, _reduce)


def _reduce(data: torch.UntypedStorage) -> tuple[Any, ...]:
    if data.device.type != "npu":
        return reduce_storage(data)
    whole = storage.whole(data, (data.nbytes(),), 1)
    info = storage.describe(whole)
    if info.layout is not None:
        sent = native.engine_alias(whole.clone())
    else:
        sent = _shared_bytes(data, whole)
        native.label_storage(whole, info.format, info.shape)
    label = (info.format, info.shape, *storage.block_and_itemsize(info))
    return _rebuild, (sent, data.device.index, label)


def _shared_bytes(data: torch.UntypedStorage, whole: torch.Tensor) -> torch.Tensor:
    owner = getattr(data, _OWNER, None)
    if owner is not None and owner.data_ptr() == data.data_ptr():
        return owner
    alias = native.engine_alias(whole)
    if not alias.is_cpu:
        return alias  # a GPU can share any of its memory
    owner = alias.clone().share_memory_()
    native.swap_memory(whole, native.adopt(owner, whole.device.index))
    setattr(data, _OWNER, owner)
    return owner


def _rebuild(sent: torch.Tensor, device: int, label: tuple[Any, ...]) -> torch.UntypedStorage:
    torch.empty(0, device=torch.device("npu", device))  # starts the device, as any factory does
    data = native.adopt(sent, device).untyped_storage()
    storage.convert_storage(data, *label)
    setattr(data, _OWNER, sent)
    return data
