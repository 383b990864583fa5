"""The host's pinned memory. The CPU engine caches none of it, and the CUDA engine's is CUDA's."""

from collections import OrderedDict
from typing import Any

import torch

from torch_npu._chips.settings import settings
from torch_npu._core import native
from torch_npu.npu._memory.summary import nested
from torch_npu.npu._state import is_initialized


def host_memory_stats() -> OrderedDict[str, Any]:
    """The keys of `torch.cuda.host_memory_stats`. A block's size counts as a power of two."""
    if settings().engine == "cuda":
        stats = torch._C._cuda_hostMemoryStats()
        flat = {name: value for name, value in stats.items() if not isinstance(value, dict)}
        for name in stats.keys() - flat.keys():
            flat |= {f"{name}.{part}": value for part, value in stats[name].items()}
        return OrderedDict(sorted(flat.items()))
    return OrderedDict(native.pinned_statistics())


def host_memory_stats_as_nested_dict() -> dict[str, Any]:
    return nested(host_memory_stats())


def reset_accumulated_host_memory_stats() -> None:
    if settings().engine == "cuda":
        torch._C._cuda_resetAccumulatedHostMemoryStats()
    native.reset_pinned_statistics(peaks=False)


def reset_peak_host_memory_stats() -> None:
    if settings().engine == "cuda":
        torch._C._cuda_resetPeakHostMemoryStats()
    native.reset_pinned_statistics(peaks=True)


def host_empty_cache() -> None:
    """Release cached pinned memory."""
    if is_initialized() and settings().engine == "cuda":
        torch._C._host_emptyCache()
