"""How `torch.multiprocessing` pickles npu tensors and events.

Frameworks pick these results apart: vLLM sends only the arguments, and it and SGLang change the
seventh, which is the device's index. So they have the vendor's order, and any pickler takes them.
"""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions as stock

from torch_npu._formats import sharing
from torch_npu.npu.streams import Event

__all__ = ["rebuild_npu_event", "rebuild_npu_tensor"]

_reduce_other_tensor = stock.reduce_tensor


def rebuild_npu_event(device: torch.device, handle: bytes) -> Event:
    return Event.from_ipc_handle(device, handle)


def rebuild_npu_tensor(
    tensor_cls: type,
    tensor_size: torch.Size,
    tensor_stride: tuple[int, ...],
    tensor_offset: int,
    storage_cls: type,
    dtype: torch.dtype,
    storage_device: int,
    storage_handle: bytes,
    storage_size_bytes: int,
    storage_offset_bytes: int,
    requires_grad: bool,
    ref_counter_handle: bytes,
    ref_counter_offset: int,
    event_handle: bytes,
    event_sync_required: bool,
) -> torch.Tensor:
    """A tensor on the sender's memory. The handle alone finds that memory, and counts its users."""
    memory = sharing.receive(storage_handle, storage_device)
    typed = torch.TypedStorage(wrap_storage=memory, dtype=dtype, _internal=True)
    view = tensor_offset, tensor_size, tensor_stride, requires_grad
    return stock.rebuild_tensor(tensor_cls, typed, view)


def _reduce_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    """PyTorch's own reduction refuses what cannot be sent, and takes compound tensors apart."""
    reduced = _reduce_other_tensor(tensor)
    if tensor.device.type != "npu" or reduced[0] is not stock.rebuild_tensor:
        return reduced
    kind, typed, (offset, size, stride, requires_grad) = reduced[1]
    memory = typed._untyped_storage
    place = memory.device.index, sharing.send(memory), memory.nbytes(), 0
    view = kind, size, stride, offset, type(typed), tensor.dtype
    return rebuild_npu_tensor, (*view, *place, requires_grad, b"", 0, b"", False)


def _reduce_event(event: Event) -> tuple[Any, ...]:
    handle = event.ipc_handle()
    return rebuild_npu_event, (event.device, handle)


def _register() -> None:
    stock.reduce_tensor = _reduce_tensor
    kinds: list[Any] = [*torch._tensor_classes, torch.Tensor, torch.nn.Parameter]
    for kind in kinds:
        ForkingPickler.register(kind, _reduce_tensor)
    ForkingPickler.register(Event, _reduce_event)
