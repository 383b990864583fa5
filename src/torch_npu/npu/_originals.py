"""PyTorch's own runtime functions and classes, as they were at import.

Libraries point these names at `torch.npu`'s, as vllm-ascend does with `torch.Event` and
`torch.accelerator.empty_cache`. Looking them up at each call would then lead back to us.
"""

from torch import Event, Stream
from torch.accelerator import (
    current_device_index,
    current_stream,
    set_device_index,
    set_stream,
    synchronize,
)

__all__ = [
    "Event",
    "Stream",
    "current_device_index",
    "current_stream",
    "set_device_index",
    "set_stream",
    "synchronize",
]
