"""`acl.rt`: devices, and memory by its address."""

import ctypes
from typing import NoReturn

import torch

from torch_npu import npu
from torch_npu._chips.catalogue import Family
from torch_npu._chips.settings import settings

SUCCESS = 0
# The statuses that Ascend/pytorch's NPUErrorCodes.h explains.
_INVALID_PARAMETER = 100000
_INVALID_DEVICE = 107001
_OUT_OF_MEMORY = 207001

_HOST_TO_HOST = 0
_COPY_KINDS = range(4)  # then host to device, device to host, and device to device
_ARCHITECTURE = 601  # the attribute that SGLang asks for

_blocks: dict[int, torch.Tensor] = {}  # by address


def get_device_count() -> tuple[int, int]:
    return npu.device_count(), SUCCESS


def get_device() -> tuple[int, int]:
    return npu.current_device(), SUCCESS


def set_device(device_id: int) -> int:
    if device_id not in range(npu.device_count()):
        return _INVALID_DEVICE
    npu.set_device(device_id)
    return SUCCESS


def get_device_info(device_id: int, attribute: int) -> tuple[int, int]:
    if attribute != _ARCHITECTURE or settings().chip.family is Family.INFERENCE:
        raise NotImplementedError(
            f"acl.rt.get_device_info: the emulator does not know attribute {attribute} of "
            f"{settings().chip.name}."
        )
    return (2201, SUCCESS) if device_id in range(npu.device_count()) else (0, _INVALID_DEVICE)


def synchronize_device() -> int:
    npu.synchronize()
    return SUCCESS


def get_mem_info(attribute: int) -> tuple[int, int, int]:
    """The free and the total bytes. A device has one kind of memory, whichever is asked for."""
    return *npu.mem_get_info(), SUCCESS


def malloc(size: int, policy: int) -> tuple[int, int]:
    """`policy` chooses a page size on the chip, and nothing here."""
    return _allocate(size, "npu")


def malloc_host(size: int) -> tuple[int, int]:
    return _allocate(size, "cpu")


def free(address: int) -> int:
    return _release(address, "npu")


def free_host(address: int) -> int:
    return _release(address, "cpu")


def memcpy(target: int, target_size: int, source: int, count: int, kind: int) -> int:
    if kind not in _COPY_KINDS or not 0 <= count <= target_size or not (target and source):
        return _INVALID_PARAMETER
    if kind != _HOST_TO_HOST:
        _require_host_addresses("memcpy")
    ctypes.memmove(target, source, count)
    return SUCCESS


def memset(target: int, target_size: int, value: int, count: int) -> int:
    if not 0 <= count <= target_size or not target:
        return _INVALID_PARAMETER
    _require_host_addresses("memset")
    ctypes.memset(target, value, count)
    return SUCCESS


def _allocate(size: int, device: str) -> tuple[int, int]:
    if size <= 0:
        return 0, _INVALID_PARAMETER
    try:
        block = torch.empty(size, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:
        return 0, _OUT_OF_MEMORY
    _blocks[block.data_ptr()] = block
    return block.data_ptr(), SUCCESS


def _release(address: int, device: str) -> int:
    if address not in _blocks or _blocks[address].device.type != device:
        return _INVALID_PARAMETER
    del _blocks[address]
    return SUCCESS


def _require_host_addresses(function: str) -> None:
    if settings().engine != "cpu":
        raise NotImplementedError(f"acl.rt.{function} needs the CPU engine.")


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"torch-npu-emulator's stand-in for acl.rt has no {name!r}.")
