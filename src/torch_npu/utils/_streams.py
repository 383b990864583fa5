"""Undoes `Tensor.record_stream`."""

import torch

from torch_npu.npu.streams import Stream


def erase_stream(tensor: torch.Tensor, stream: Stream) -> None:
    """On a card, lets the tensor's memory be reused without a wait for `stream`.

    The emulator's allocator counts memory as free once it is released, so nothing is left to do.
    """
    for name, value, kind in ("tensor", tensor, torch.Tensor), ("stream", stream, Stream):
        if not isinstance(value, kind):
            raise TypeError(f"{name} should be a {kind.__name__}, not {type(value).__name__}.")
