"""Memory statistics and limits. The core counts as the vendor's caching allocator would."""

import warnings
from collections import OrderedDict
from typing import Any

import torch

from torch_npu._chips import rules
from torch_npu._chips.settings import settings
from torch_npu._core import native
from torch_npu.npu import _originals
from torch_npu.npu._devices import Device, existing_index, synchronize
from torch_npu.npu._graph import is_current_stream_capturing
from torch_npu.npu._memory import configuration
from torch_npu.npu._memory.pinned import (
    host_empty_cache,
    host_memory_stats,
    host_memory_stats_as_nested_dict,
    reset_accumulated_host_memory_stats,
    reset_peak_host_memory_stats,
)
from torch_npu.npu._memory.pools import (
    MemPool,
    NPUPluggableAllocator,
    change_current_allocator,
    get_allocator_backend,
    use_mem_pool,
)
from torch_npu.npu._memory.snapshots import (  # noqa: F401 (programs use the underscored names)
    _dump_snapshot,
    _record_memory_history,
    _snapshot,
    memory_snapshot,
)
from torch_npu.npu._memory.summary import format_summary, nested
from torch_npu.npu._state import _lazy_call, _lazy_init, device_count, is_initialized

__all__ = [
    "MemPool",
    "NPUPluggableAllocator",
    "caching_allocator_alloc",
    "caching_allocator_delete",
    "change_current_allocator",
    "empty_cache",
    "empty_virt_addr_cache",
    "get_allocator_backend",
    "get_per_process_memory_fraction",
    "host_empty_cache",
    "host_memory_stats",
    "host_memory_stats_as_nested_dict",
    "ipc_collect",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_snapshot",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "reset_accumulated_host_memory_stats",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_host_memory_stats",
    "reset_peak_memory_stats",
    "set_per_process_memory_fraction",
    "use_mem_pool",
]

_fractions: dict[int, float] = {}
_allocator_settings: dict[str, str] = {}
_raw_blocks: dict[int, torch.Tensor] = {}


def memory_stats(device: Device = None) -> OrderedDict[str, Any]:
    """The keys of `torch.cuda.memory_stats`. It is empty until the runtime is initialised."""
    if not is_initialized():
        return OrderedDict()
    return OrderedDict(native.memory_stats(existing_index(device)))


def memory_stats_as_nested_dict(device: Device = None) -> dict[str, Any]:
    return nested(memory_stats(device))


def memory_allocated(device: Device = None) -> int:
    return memory_stats(device).get("allocated_bytes.all.current", 0)


def max_memory_allocated(device: Device = None) -> int:
    return memory_stats(device).get("allocated_bytes.all.peak", 0)


def memory_reserved(device: Device = None) -> int:
    return memory_stats(device).get("reserved_bytes.all.current", 0)


def max_memory_reserved(device: Device = None) -> int:
    return memory_stats(device).get("reserved_bytes.all.peak", 0)


def reset_peak_memory_stats(device: Device = None) -> None:
    native.reset_peak_memory_stats(existing_index(device))


def reset_accumulated_memory_stats(device: Device = None) -> None:
    native.reset_accumulated_memory_stats(existing_index(device))


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    index = existing_index(device)
    _lazy_init()
    return format_summary(index, memory_stats(index), abbreviated)


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The free and the total bytes of a device. Only this process's memory counts as used."""
    index = existing_index(device)
    _lazy_init()
    return native.free_memory(index), settings().memory


def empty_cache() -> None:
    """Give unused segments back to the devices, and cached blocks back to the host.

    It first waits for each device in use, as the vendor's allocator does, except in a capture.
    """
    if is_initialized():
        for index in () if is_current_stream_capturing() else range(device_count()):
            if memory_reserved(index):
                synchronize(index)
        native.empty_cache()


def empty_virt_addr_cache() -> None:
    """On a card, unmaps unused segments and keeps their pages. Here it is `empty_cache`."""
    if is_initialized():
        rules.limit(
            _allocator_settings.get("expandable_segments") == "True",
            "Unsupported config for empty_virt_addr_cache, please enable expandable_segments in "
            "PYTORCH_NPU_ALLOC_CONF.",
        )
        empty_cache()


def ipc_collect() -> None:
    """Release freed tensors that were kept until another process had received them."""
    _lazy_init()
    native.collect_shared_memory()


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    """Let this process reserve only a fraction of a device's capacity."""
    if not isinstance(fraction, float):
        raise TypeError(f"Invalid type for fraction: {type(fraction).__name__}, must be `float`.")
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. It must be from 0 to 1.")
    _lazy_init()
    index = existing_index(device)
    native.set_memory_fraction(index, fraction)
    _fractions[index] = fraction


def get_per_process_memory_fraction(device: Device = None) -> float:
    _lazy_init()
    return _fractions.get(existing_index(device), 1.0)


def _set_allocator_settings(settings: str) -> None:
    """Take the text of PYTORCH_NPU_ALLOC_CONF. It adds to what earlier calls have set."""
    given = configuration.parse(settings)
    _allocator_settings.update(given)
    native.set_heap_options(configuration.heap_options(_allocator_settings))
    if fraction := given.get("per_process_memory_fraction"):
        for index in range(device_count()):
            set_per_process_memory_fraction(float(fraction), index)


_lazy_call(lambda: _set_allocator_settings(configuration.from_environment()))


def caching_allocator_alloc(
    size: int, device: Device = None, stream: torch.Stream | int | None = None
) -> int:
    """Allocate `size` bytes and return their address, for `caching_allocator_delete`."""
    if not isinstance(stream, _originals.Stream | int | None):
        raise TypeError(f"Invalid type for stream: {type(stream).__name__}.")
    block = torch.empty(size, dtype=torch.uint8, device=f"npu:{existing_index(device)}")
    if size:
        _raw_blocks[block.data_ptr()] = block
    return block.data_ptr()


def caching_allocator_delete(mem_ptr: int) -> None:
    if mem_ptr and _raw_blocks.pop(mem_ptr, None) is None:
        raise RuntimeError(f"invalid device pointer: {mem_ptr:#x} is not an allocated block.")


def _warn_renamed(old: str, new: str) -> None:
    warnings.warn(f"torch.npu.{old} now calls torch.npu.{new}.", DeprecationWarning, stacklevel=3)


def memory_cached(device: Device = None) -> int:
    _warn_renamed("memory_cached", "memory_reserved")
    return memory_reserved(device)


def max_memory_cached(device: Device = None) -> int:
    _warn_renamed("max_memory_cached", "max_memory_reserved")
    return max_memory_reserved(device)


def reset_max_memory_allocated(device: Device = None) -> None:
    _warn_renamed("reset_max_memory_allocated", "reset_peak_memory_stats")
    reset_peak_memory_stats(device)


def reset_max_memory_cached(device: Device = None) -> None:
    _warn_renamed("reset_max_memory_cached", "reset_peak_memory_stats")
    reset_peak_memory_stats(device)
