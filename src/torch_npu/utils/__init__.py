"""Helpers that the vendor offers beside the runtime. They load on first use."""

import importlib
import importlib.util
from typing import Any

from torch_npu.npu.utils import get_cann_version

_HOMES = {
    "FlopsCounter": "flops_count",
    "get_part_combined_tensor": "combine_tensors",
    "is_combined_tensor_valid": "combine_tensors",
    "npu_combine_tensors": "combine_tensors",
    "register_asd_hook": "asd_detector",
    "reset_thread_affinity": "affinity",
    "save_async": "serialization",
    "set_asd_loss_scale": "asd_detector",
    "set_thread_affinity": "affinity",
}
__all__ = ["collect_env", "get_cann_version"]
__all__ += _HOMES


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
