"""Shows npu tensors to a transport as flat buffers: zero-copy where possible, else staged.

Devices are named only to `torch.ops`, because `transfer_to_npu` rewrites "cuda" everywhere else.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu._core import native
from torch_npu._formats import storage


class Anchors:
    """A call works on the memory that its tensors had when it was made, as a card's kernel does.

    The program may resize or replace that memory before the call runs.
    """

    def __init__(self) -> None:
        self._originals: dict[int, Tensor] = {}

    def replace(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return [self.replace(item) for item in argument]
        if not isinstance(argument, Tensor):
            return argument
        anchor = native.anchor(argument, booked=False)
        self._originals[id(anchor)] = argument
        return anchor

    def originals(self, anchors: Sequence[Tensor]) -> list[Tensor]:
        return [self._originals[id(anchor)] for anchor in anchors]


def is_private(tensor: Tensor) -> bool:
    return native.describe_storage(tensor)[3] is not None


def allocate(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.ops.aten.empty.memory_format([count], dtype=dtype, device=device)


def read(tensor: Tensor, device: torch.device) -> Tensor:
    """The values in logical order. The result may share memory with the tensor."""
    if is_private(tensor):
        tensor = _plain_like(tensor).copy_(tensor.data)
    return _flatten(native.engine_alias(tensor), device)


def read_all(tensors: Sequence[Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Each tensor's values in turn."""
    if len(tensors) == 1:
        return read(tensors[0], device)
    counts = [tensor.numel() for tensor in tensors]
    joined = allocate(sum(counts), dtype, device)
    for part, tensor in zip(joined.split(counts or [0]), tensors, strict=False):
        part.copy_(read(tensor, device))
    return joined


def write(tensor: Tensor, values: Tensor) -> None:
    if not is_private(tensor):
        native.engine_alias(tensor).copy_(values.view(tensor.shape))
        return
    plain = _plain_like(tensor)
    write(plain, values)
    with torch.inference_mode():  # the tensor may have been made in that mode
        tensor.data.copy_(plain)


def write_all(tensors: Sequence[Tensor], values: Tensor) -> None:
    for tensor, part in zip(tensors, values.split([t.numel() for t in tensors]), strict=True):
        write(tensor, part)


@contextlib.contextmanager
def updating(tensor: Tensor, device: torch.device, *, raw: bool = False) -> Iterator[Tensor]:
    """A buffer with the tensor's values, whose changes reach the tensor.

    With `raw`, a private format gives its whole storage as it lies in memory.
    """
    if is_private(tensor) and not raw:
        buffer = read(tensor, device)
        yield buffer
        write(tensor, buffer)
        return
    alias = _raw(tensor) if is_private(tensor) else native.engine_alias(tensor)
    buffer = _flatten(alias, device)
    yield buffer
    if buffer.data_ptr() != alias.data_ptr():
        alias.copy_(buffer.view(alias.shape))


def describe(tensor: Tensor, *, raw: bool = False) -> str:
    text = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    if not (raw and is_private(tensor)):
        return text
    info = storage.describe(tensor)
    return (
        f"{text} in {info.format} (a storage of {list(info.shape)}, {info.physical_nbytes} bytes)"
    )


def _raw(tensor: Tensor) -> Tensor:
    return native.physical_bytes(tensor).view(tensor.dtype)


def _plain_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _flatten(alias: Tensor, device: torch.device) -> Tensor:
    if alias.device != device or alias.is_conj() or alias.is_neg() or not alias.is_contiguous():
        alias = allocate(alias.numel(), alias.dtype, device).view(alias.shape).copy_(alias)
    return alias.as_strided([alias.numel()], [1])
