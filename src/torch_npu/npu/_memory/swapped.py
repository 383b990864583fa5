"""npu tensors whose memory is the host's."""

from collections.abc import Sequence

import torch

from torch_npu._chips import rules
from torch_npu._chips.catalogue import A2_A3
from torch_npu._core import native
from torch_npu.npu._devices import Device, existing_index


def empty_with_swapped_memory(
    size: Sequence[int], *, dtype: torch.dtype | None = None, device: Device = None
) -> torch.Tensor:
    """Like `torch.empty` on an npu, but it takes none of the device's memory."""
    rules.limit_chips(A2_A3, "empty_with_swapped_memory")
    index = existing_index(device)
    on_engine = native.engine_alias(torch.empty(0, dtype=dtype, device=f"npu:{index}"))
    return native.adopt(on_engine.new_empty(size), index, booked=False)
