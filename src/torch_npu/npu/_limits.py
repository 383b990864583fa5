"""Limits on the cores and the time that operators may use. They are kept, and bind nothing."""

import torch

from torch_npu.npu._devices import existing_index, get_device_properties
from torch_npu.npu._effects import effect
from torch_npu.npu._state import _lazy_init
from torch_npu.npu.streams import _checked

_device_limits: dict[int, dict[str, int]] = {}
_stream_limits: dict[torch.Stream, dict[str, int]] = {}


def _all_cores(device: int) -> dict[str, int]:
    if type(device) is not int:
        raise TypeError(f"device must be an int, but got {type(device).__name__}")
    chip = get_device_properties(existing_index(device))
    return {"cube_core_num": chip.cube_core_num, "vector_core_num": chip.vector_core_num}


def _chosen_cores(device: int, cube_num: int, vector_num: int) -> dict[str, int]:
    chosen = {}
    for (kind, most), count in zip(_all_cores(device).items(), (cube_num, vector_num), strict=True):
        if not -1 <= count <= most:
            raise ValueError(f"{kind} must be from 0 to {most}, or -1 to keep it, but is {count}.")
        if count != -1:
            chosen[kind] = count
    return chosen


def set_device_limit(device: int, cube_num: int = -1, vector_num: int = -1) -> None:
    """A process may call this only once."""
    chosen = _chosen_cores(device, cube_num, vector_num)
    if _device_limits:
        raise RuntimeError("set_device_limit has already been called, and works only once.")
    _device_limits[device] = chosen


def get_device_limit(device: int) -> dict[str, int]:
    return _all_cores(device) | _device_limits.get(device, {})


def set_stream_limit(stream: torch.Stream, cube_num: int = -1, vector_num: int = -1) -> None:
    chosen = _chosen_cores(_checked(stream).device_index, cube_num, vector_num)
    _stream_limits.setdefault(stream, {}).update(chosen)


def get_stream_limit(stream: torch.Stream) -> dict[str, int]:
    return get_device_limit(_checked(stream).device_index) | _stream_limits.get(stream, {})


def reset_stream_limit(stream: torch.Stream) -> None:
    _stream_limits.pop(_checked(stream), None)


def set_op_timeout_ms(timeout: int) -> None:
    if not isinstance(timeout, int) or not 0 <= timeout < 1 << 32:
        raise ValueError(f"timeout must be an integer from 0 to 2**32 - 1, but is {timeout!r}.")
    _lazy_init()


effect("set_op_timeout_ms(int timeout) -> ()")(set_op_timeout_ms)
