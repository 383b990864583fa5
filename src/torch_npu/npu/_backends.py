"""The switches of `torch.backends.cuda` that the vendor has too."""

import warnings

import torch
from torch.backends.cuda import (
    enable_flash_sdp,
    enable_math_sdp,
    enable_mem_efficient_sdp,
    flash_sdp_enabled,
    math_sdp_enabled,
    mem_efficient_sdp_enabled,
    sdp_kernel,
)

from torch_npu.npu._devices import get_soc_version

__all__ = [
    "enable_flash_sdp",
    "enable_math_sdp",
    "enable_mem_efficient_sdp",
    "flash_sdp_enabled",
    "get_soc_version",
    "math_sdp_enabled",
    "mem_efficient_sdp_enabled",
    "preferred_linalg_library",
    "sdp_kernel",
]


def preferred_linalg_library(backend: object = None) -> torch._C._LinalgBackend:
    """As with the vendor, it warns, and the default stays."""
    warnings.warn("torch.npu.preferred_linalg_library has no libraries to choose.", stacklevel=2)
    return torch._C._LinalgBackend.Default
