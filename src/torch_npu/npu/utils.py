"""Versions and overflow checks. The vendor offers device and stream functions here as well."""

import math
import warnings

import torch

from torch_npu._chips.cann import CANN_VERSION, version_key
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
from torch_npu.npu._state import _lazy_init
from torch_npu.npu.streams import StreamContext, current_stream, default_stream, set_stream, stream

__all__ = [
    "StreamContext",
    "_get_device_index",
    "clear_npu_overflow_flag",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_of",
    "get_cann_version",
    "get_npu_overflow_flag",
    "get_soc_version",
    "is_bf16_supported",
    "is_support_inf_nan",
    "npu_check_overflow",
    "set_device",
    "set_stream",
    "stream",
    "synchronize",
]

_CANN_MODULES = ("CANN", "RUNTIME", "COMPILER", "HCCL", "TOOLKIT", "OPP", "OPP_KERNEL")


def get_cann_version(module: str = "CANN") -> str:
    """The release of CANN whose behaviour is emulated, or "" for a module that it lacks."""
    return CANN_VERSION if module in _CANN_MODULES else ""


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    """Whether `module` is at `version` or later. Text that is no version gives False."""
    if module == "DRIVER":
        raise RuntimeError("When the module is DRIVER, versions cannot be compared.")
    try:
        ours, wanted = version_key(get_cann_version(module)), version_key(version)
    except ValueError:
        return False
    if wanted < version_key("8.1.RC1"):
        raise RuntimeError(f'The version {version} is less than "8.1.RC1", the first to compare.')
    return ours >= wanted


def is_support_inf_nan() -> bool:
    """Always True: an overflow gives inf. The older chips' saturation is not emulated."""
    _lazy_init()
    return True


def npu_check_overflow(grad: torch.Tensor | float) -> bool:
    """Whether the sum of `grad`, taken in float32, is inf or NaN."""
    if not isinstance(grad, torch.Tensor | float):
        raise TypeError(f"grad must be a tensor or a float, but got {type(grad).__name__}.")
    return not math.isfinite(grad if isinstance(grad, float) else grad.float().sum().item())


def get_npu_overflow_flag() -> bool:
    raise RuntimeError(
        "Unsupported api when soc_version >= Ascend910B1, or on the emulator: there is no "
        "overflow flag. Use npu_check_overflow."
    )


def clear_npu_overflow_flag() -> None:
    warnings.warn("There is no overflow flag, so clear_npu_overflow_flag is useless.", stacklevel=2)
