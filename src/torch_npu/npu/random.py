"""The devices' default generators."""

import torch

from torch_npu._core import native
from torch_npu.npu.devices import Device, _index, device_count


def get_rng_state(device: Device = "npu") -> torch.Tensor:
    return native.default_generator(_index(device)).get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = "npu") -> None:
    native.default_generator(_index(device)).set_state(new_state)


def manual_seed(seed: int) -> None:
    native.default_generator(-1).manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for index in range(device_count()):
        native.default_generator(index).manual_seed(int(seed))
