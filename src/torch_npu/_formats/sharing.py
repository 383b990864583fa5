"""Sends npu storages to other processes.

Both processes then use the same memory, as with CUDA, and it keeps its address in the sender. So
views, exports, graphs and other threads that use it are not disturbed.
"""

import pickle
import time
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import (
    StorageWeakRef,
    reduce_storage,
    shared_cache,
    storage_from_cache,
)

from torch_npu._core import native
from torch_npu._formats import storage
from torch_npu._formats.layouts import BASE_FORMATS, Format, layout_for

_RETRY_SECONDS = 0.002


def register() -> None:
    ForkingPickler.register(torch.UntypedStorage, _reduce)


def send(data: torch.UntypedStorage) -> bytes:
    """A handle for `receive`, in another process. The memory lasts until that has been called."""
    memory, _, *label = _reduce(data)[1]
    return bytes(ForkingPickler.dumps((memory, *label)))


def receive(handle: bytes, device: int) -> torch.UntypedStorage:
    memory, *label = pickle.loads(handle)
    if memory is None:
        return _rebuild(memory, device, *label)
    # Views that are sent apart must have one storage again.
    key = (memory.data_ptr(), memory.numel(), device, *label)
    known = storage_from_cache(torch.UntypedStorage, key)
    if known is None or known.data_ptr() != memory.data_ptr():
        known = _rebuild(memory, device, *label)
        shared_cache[key] = StorageWeakRef(known)
    return known


def _reduce(data: torch.UntypedStorage) -> tuple[Any, ...]:
    if data.device.type != "npu":
        return reduce_storage(data)
    whole = storage.whole(data, (data.nbytes(),), 1)
    memory = native.physical_bytes(whole)
    if memory.is_cpu and memory.numel() and not native.can_share(memory):
        # The pages of memory that another library lent us are not ours to replace.
        native.swap_memory(whole, whole.clone())
        if not native.can_share(native.physical_bytes(whole)):
            raise RuntimeError("Memory from a pluggable allocator cannot be sent to a process.")
    anchor = native.anchor(whole, booked=False)
    info, memory = storage.describe(anchor), native.physical_bytes(anchor)
    label = (info.format, info.shape, *storage.block_and_itemsize(info))
    if not memory.numel():
        return _rebuild, (None, data.device.index, *label)
    # PyTorch shares a GPU's memory where it stands.
    return _rebuild, (_Sent(memory) if memory.is_cpu else memory, data.device.index, *label)


class _Sent:
    """It is unpickled as an engine tensor on the same bytes."""

    def __init__(self, memory: torch.Tensor) -> None:
        self._memory = memory

    def __reduce__(self) -> tuple[Any, ...]:
        while (ticket := native.share_memory(self._memory)) is None:
            time.sleep(_RETRY_SECONDS)  # a collective is writing to it
        return _receive, (ticket, self._memory.numel())


def _receive(ticket: tuple[int, int, int], nbytes: int) -> torch.Tensor:
    return native.receive_memory(ticket, nbytes)


def _rebuild(
    memory: torch.Tensor | None,
    device: int,
    format: Format,
    shape: tuple[int, ...],
    block: int,
    itemsize: int,
) -> torch.UntypedStorage:
    # This starts the device, as any factory does.
    received = torch.empty(0, dtype=torch.uint8, device=torch.device("npu", device))
    if memory is not None:
        received = native.adopt(memory, device)
    if format in BASE_FORMATS:
        native.label_storage(received, format, shape)
    else:
        native.impose_layout(received, layout_for(format, shape, itemsize, block))
    return received.untyped_storage()
