"""Shows other processes how much of each device this one holds, for `npu-smi`.

The figures lie in a file with no path, which `/proc` shows to the same user. So nothing is written
to a disk, and nothing outlives the process. The file is native int64s: the process id, the
machine's id for each device index, and then each index's reserved bytes, or -1 if it is unused.
"""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from torch_npu._chips.settings import MAX_DEVICES

_NAME = "npu-emulator-usage-1"  # the number is the format's version
_CLOSE_ON_EXEC = 1


class _Page(ctypes.Structure):
    _fields_ = (
        ("pid", ctypes.c_int64),
        ("devices", ctypes.c_int64 * MAX_DEVICES),
        ("reserved", ctypes.c_int64 * MAX_DEVICES),
    )


class Use(NamedTuple):
    device: int
    pid: int
    name: str
    nbytes: int


def publish(device_ids: Sequence[int]) -> int:
    """Return the address of the reserved bytes, which the core keeps up to date."""
    libc = ctypes.CDLL(None, use_errno=True)  # conda builds Python without os.memfd_create
    if (file := libc.memfd_create(_NAME.encode(), _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.ftruncate(file, ctypes.sizeof(_Page))
    memory = mmap.mmap(file, 0)
    os.close(file)  # the mapping has a descriptor of its own
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))  # tensors outlive the modules
    page = _Page.from_buffer(memory)
    page.reserved[:] = [-1] * MAX_DEVICES
    page.devices[: len(device_ids)] = device_ids
    page.pid = os.getpid()
    return ctypes.addressof(page.reserved)


def current() -> list[Use]:
    uses: set[Use] = set()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):  # another user's, or starting, or gone
            uses.update(_uses_of(process))
    return sorted(uses)


def _uses_of(process: Path) -> Iterator[Use]:
    for descriptor in (process / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # closed meanwhile
            if not os.readlink(descriptor).startswith(f"/memfd:{_NAME} "):
                continue
            page = _Page.from_buffer_copy(descriptor.read_bytes())
            if page.pid == int(process.name):  # not a forked child's copy
                name = os.fsdecode((process / "comm").read_bytes()).strip()
                held = zip(page.devices, page.reserved, strict=True)
                yield from (Use(device, page.pid, name, n) for device, n in held if n >= 0)
