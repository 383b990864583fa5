"""The devices' default generators. Seeding them does not initialise the runtime."""

from collections.abc import Iterable

import torch

from torch_npu._chips.settings import settings
from torch_npu._core import native
from torch_npu.npu import _state
from torch_npu.npu._devices import Device, existing_index

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]


def _generators() -> tuple[torch.Generator, ...]:
    # Until the runtime starts, any of the machine's devices may still become visible.
    started = _state.is_initialized() or _state._is_in_bad_fork()
    count = _state.device_count() if started else settings().devices
    return tuple(map(native.default_generator, range(count)))


def _get_generator(device: Device = "npu") -> torch.Generator:
    if device in (None, "npu", torch.device("npu")):  # asking for its index would initialise
        return native.default_generator(-1)
    return native.default_generator(existing_index(device))


def get_rng_state(device: Device = "npu") -> torch.Tensor:
    """16 bytes on the CPU: the seed, then the offset."""
    _state._lazy_init()
    return _get_generator(device).get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(_state.device_count())]


def set_rng_state(new_state: torch.Tensor, device: Device = "npu") -> None:
    _get_generator(device).set_state(new_state)


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def manual_seed(seed: int) -> None:
    """Seed the current device. Without a device, this does nothing."""
    if settings().devices:
        _get_generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for generator in _generators():
        generator.manual_seed(int(seed))


def seed() -> None:
    """Give the current device a random seed."""
    manual_seed(torch.Generator().seed())


def seed_all() -> None:
    """Give every device the same random seed."""
    manual_seed_all(torch.Generator().seed())


def initial_seed() -> int:
    _state._lazy_init()
    return _get_generator().initial_seed()


def _get_rng_state_offset(device: Device = "npu") -> int:
    _state._lazy_init()
    return _get_generator(device).get_offset()


def _set_rng_state_offset(offset: int, device: Device = "npu") -> None:
    _get_generator(device).set_offset(offset)
