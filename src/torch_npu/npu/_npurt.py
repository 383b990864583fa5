"""What `torch.npu.npurt()` gives: four of the driver's calls. Each returns 0, or an error code."""

import ctypes

from torch_npu._core import native
from torch_npu.npu import streams

_SUCCESS, _INVALID_PARAMETER = 0, 100000
_MAPPED, _PINNED = 0x2, 0x10000000
_streams: set[int] = set()


def npuHostRegister(ptr: int, size: int, flags: int) -> int:
    """Make the program's own host memory pinned."""
    is_valid = ptr > 0 and size > 0 and flags and not flags & ~(_MAPPED | _PINNED)
    return _code(is_valid and native.register_pinned(ptr, size))


def npuHostUnregister(ptr: int) -> int:
    return _code(native.unregister_pinned(ptr))


def npuStreamCreate(ptr: int) -> int:
    """Write a new stream's handle, for `ExternalStream`, to the address `ptr`."""
    if ptr:
        handle = ctypes.c_void_p.from_address(ptr).value = streams.Stream().npu_stream
        _streams.add(handle)
    return _code(ptr)


def npuStreamDestroy(ptr: int) -> int:
    existed = ptr in _streams
    _streams.discard(ptr)
    return _code(existed)


def _code(succeeded: object) -> int:
    return _SUCCESS if succeeded else _INVALID_PARAMETER
