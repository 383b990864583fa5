"""The parts of CANN's Python binding that frameworks call, written from their calls.

As there, a function's last or only result is a status, which is 0 for success.
"""

from typing import NoReturn

from torch_npu._chips.settings import settings
from torch_npu._stand_ins.acl import rt

__all__ = ["finalize", "get_soc_name", "init", "rt"]


def init(config_path: str = "") -> int:
    """The device starts on first use, so this has nothing to do."""
    if config_path:
        raise NotImplementedError("acl.init: the emulator does not read a configuration file.")
    return rt.SUCCESS


def finalize() -> int:
    return rt.SUCCESS


def get_soc_name() -> str:
    return settings().chip.name


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"torch-npu-emulator's stand-in for acl has no {name!r}.")
