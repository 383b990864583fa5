"""Whether the runtime has started, how many devices it sees, and the fork rule."""

import contextlib
import os
import re
import threading
from collections.abc import Callable

from torch_npu._chips import rules, usage
from torch_npu._chips.settings import settings
from torch_npu._core import native

_initialized = False
_in_bad_fork = False
_device_ids: list[int] = []  # fixed by initialisation
_queued_calls: list[Callable[[], object]] = []
_lock = threading.RLock()


def parse_visible_devices(text: str | None, installed: int) -> list[int]:
    """The devices that a value of ASCEND_RT_VISIBLE_DEVICES selects, by the driver's rules."""
    if text is None:
        return list(range(installed))
    readable = re.match(r"[0-9]+(,[0-9]+)*", text)
    chosen: list[int] = []
    for device_id in map(int, readable.group().split(",") if readable else []):
        if chosen and device_id <= chosen[-1]:
            return []
        if device_id >= installed:
            break
        chosen.append(device_id)
    return chosen


def visible_devices() -> list[int]:
    """The machine's id for each device index. Until the first use, the variable may change."""
    return _device_ids or parse_visible_devices(
        os.environ.get("ASCEND_RT_VISIBLE_DEVICES"), settings().devices
    )


def device_count() -> int:
    """The number of visible devices. It does not initialise them."""
    return len(visible_devices())


def is_available() -> bool:
    return device_count() > 0


def is_initialized() -> bool:
    return _initialized


def init() -> None:
    """Initialise the runtime now. The first use of a device does so by itself."""
    _lazy_init()


def _is_in_bad_fork() -> bool:
    return _in_bad_fork


def _lazy_init() -> None:
    """PyTorch calls this before its first use of the device."""
    global _initialized, _device_ids
    if _initialized:
        return
    if _in_bad_fork:
        rules.refuse(
            "Cannot re-initialize NPU in forked subprocess. The parent has used the device "
            "already, so start this process with the 'spawn' start method.",
            "device",
        )
    with _lock:
        if _initialized:
            return
        _device_ids = visible_devices()
        if not _device_ids:
            raise RuntimeError(_why_no_device())
        native.set_device_count(len(_device_ids))
        with contextlib.suppress(OSError):  # only `npu-smi` would miss it
            native.publish_reserved(usage.publish(_device_ids))
        _initialized = True
        try:
            while _queued_calls:
                _queued_calls[0]()
                del _queued_calls[0]
        except BaseException:
            _initialized = False
            raise


def _why_no_device() -> str:
    if not settings().devices:
        return "No NPU is available: NPU_EMULATOR_DEVICES is 0."
    return (
        f"No NPU is available: ASCEND_RT_VISIBLE_DEVICES is "
        f"{os.environ['ASCEND_RT_VISIBLE_DEVICES']!r}. It must list ascending ids below "
        f"{settings().devices}, such as '0,1'. NPU_EMULATOR_DEVICES sets that number."
    )


def _lazy_call(callback: Callable[[], object], **_: object) -> None:
    """Call `callback` once the runtime is initialised, which may be now."""
    with _lock:
        if not _initialized:
            _queued_calls.append(callback)
            return
    callback()


def _after_fork_in_child() -> None:
    global _initialized, _in_bad_fork, _lock
    _lock = threading.RLock()
    if _initialized:
        _initialized, _in_bad_fork = False, True
        native.require_lazy_init()


os.register_at_fork(after_in_child=_after_fork_in_child)
