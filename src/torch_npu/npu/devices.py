"""Which devices exist, and which one is current."""

import torch

from torch_npu._chips.settings import settings

Device = torch.device | str | int | None
_initialized = False


def _lazy_init() -> None:
    global _initialized
    _initialized = True


def _is_in_bad_fork() -> bool:
    return False


def _index(device: Device) -> int:
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "npu":
            raise ValueError(f"Expected a npu device, but got: {device}")
        device = device.index
    return current_device() if device is None else device


class device(torch.accelerator.device_index):
    """Makes a device the current one inside a `with` block."""

    def __init__(self, device: Device) -> None:
        super().__init__(_index(device))


def init() -> None:
    _lazy_init()


def is_initialized() -> bool:
    return _initialized


def device_count() -> int:
    return settings().devices


def is_available() -> bool:
    return device_count() > 0


def current_device() -> int:
    return torch.accelerator.current_device_index()


def set_device(device: Device) -> None:
    torch.accelerator.set_device_index(_index(device))


def get_device_name(device: Device = None) -> str:
    return settings().chip.name


def synchronize(device: Device = None) -> None:
    torch.accelerator.synchronize(_index(device))
