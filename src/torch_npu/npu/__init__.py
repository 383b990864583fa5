"""`torch.npu`: the device's runtime."""

# ruff: noqa: F401 (PyTorch and other libraries look up the underscored names here)

from typing import Any

from torch_npu.npu import npu_config, random, streams, utils
from torch_npu.npu._devices import (
    _get_device_index,
    can_device_access_peer,
    current_device,
    device,
    device_of,
    get_device_capability,
    get_device_name,
    get_device_properties,
    get_soc_version,
    is_bf16_supported,
    set_device,
    synchronize,
    utilization,
)
from torch_npu.npu._state import (
    _is_in_bad_fork,
    _lazy_call,
    _lazy_init,
    device_count,
    init,
    is_available,
    is_initialized,
)
from torch_npu.npu.npu_config import _CubeMathType as CubeMathType
from torch_npu.npu.npu_config import (
    are_compatible_impl_enabled,
    config,
    conv,
    get_mm_bmm_format_nd,
    is_jit_compile_false,
    matmul,
    set_compile_mode,
    set_mm_bmm_format_nd,
    set_option,
    use_compatible_impl,
)
from torch_npu.npu.random import (
    _get_generator,
    _get_rng_state_offset,
    _set_rng_state_offset,
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from torch_npu.npu.streams import (
    Event,
    ExternalStream,
    Stream,
    StreamContext,
    SyncLaunchStream,
    _sleep,
    current_stream,
    default_stream,
    set_stream,
    stream,
)

__all__ = [
    "CubeMathType",
    "Event",
    "ExternalStream",
    "Stream",
    "StreamContext",
    "SyncLaunchStream",
    "are_compatible_impl_enabled",
    "can_device_access_peer",
    "config",
    "conv",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "device_of",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_mm_bmm_format_nd",
    "get_rng_state",
    "get_rng_state_all",
    "get_soc_version",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "is_jit_compile_false",
    "manual_seed",
    "manual_seed_all",
    "matmul",
    "npu_config",
    "random",
    "seed",
    "seed_all",
    "set_compile_mode",
    "set_device",
    "set_mm_bmm_format_nd",
    "set_option",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stream",
    "streams",
    "synchronize",
    "use_compatible_impl",
    "utilization",
    "utils",
]


def __getattr__(name: str) -> Any:
    """The attributes whose values change as the runtime starts."""
    if name == "default_generators":
        return random._generators()[: device_count()]
    if name == "_initialized":
        return is_initialized()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
