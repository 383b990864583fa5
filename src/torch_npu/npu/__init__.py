"""`torch.npu`: the device's runtime."""

from torch_npu.npu.devices import (
    _is_in_bad_fork,
    _lazy_init,
    current_device,
    device,
    device_count,
    get_device_name,
    init,
    is_available,
    is_initialized,
    set_device,
    synchronize,
)
from torch_npu.npu.random import get_rng_state, manual_seed, manual_seed_all, set_rng_state

__all__ = [
    "_is_in_bad_fork",
    "_lazy_init",
    "current_device",
    "device",
    "device_count",
    "get_device_name",
    "get_rng_state",
    "init",
    "is_available",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "set_device",
    "set_rng_state",
    "synchronize",
]
