"""Versions, and the device and stream functions that the vendor also offers under this name."""

import re

from torch_npu._chips.catalogue import CANN_VERSION
from torch_npu.npu._devices import (
    _get_device_index,
    current_device,
    device,
    device_of,
    get_soc_version,
    is_bf16_supported,
    set_device,
    synchronize,
)
from torch_npu.npu.streams import StreamContext, current_stream, default_stream, set_stream, stream

__all__ = [
    "StreamContext",
    "_get_device_index",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_of",
    "get_cann_version",
    "get_soc_version",
    "is_bf16_supported",
    "set_device",
    "set_stream",
    "stream",
    "synchronize",
]

_CANN_MODULES = ("CANN", "RUNTIME", "COMPILER", "HCCL", "TOOLKIT", "OPP", "OPP_KERNEL")


def get_cann_version(module: str = "CANN") -> str:
    """The release of CANN whose behaviour is emulated, or "" for a module that it lacks."""
    return CANN_VERSION if module in _CANN_MODULES else ""


def _release(version: str) -> tuple[int, int, int] | None:
    """A sort key. Candidates and previews, such as 9.1.RC1 and 9.1.T2, come before 9.1.0."""
    match = re.match(r"(\d+)\.(\d+)\.(\d+|RC|T)", version)
    if not match:
        return None
    return int(match[1]), int(match[2]), int(match[3]) if match[3].isdecimal() else -1


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    if module == "DRIVER":
        raise RuntimeError("When the module is DRIVER, versions cannot be compared.")
    ours, wanted = _release(get_cann_version(module)), _release(version)
    if wanted and wanted < (8, 1, -1):
        raise RuntimeError(f'The version {version} is less than "8.1.RC1", the first to compare.')
    return bool(ours and wanted and ours >= wanted)
