"""Binds a thread to cores. As with the vendor, only if CPU_AFFINITY_CONF has the mode 1 or 2."""

import os
import re
import threading
import warnings
from typing import Any

_before = threading.local()


def set_thread_affinity(core_range: list[int] | list[list[int]] | None = None) -> None:
    """Bind this thread, and those that it starts, to [first, last] or to a list of such ranges.

    Without a range, the thread gets back the cores that it had.
    """
    if core_range is None:
        return reset_thread_affinity()
    cores = _cores(core_range)
    if re.search(r"^[12]$|\bmode:\s*[12]\b", os.environ.get("CPU_AFFINITY_CONF", "")):
        vars(_before).setdefault("cores", os.sched_getaffinity(0))
        try:
            os.sched_setaffinity(0, cores)
        except OSError:  # the script was written for a larger machine
            warnings.warn(f"This machine offers none of the cores {core_range}.", stacklevel=2)


def reset_thread_affinity() -> None:
    """Give this thread the cores that it had before `set_thread_affinity`."""
    if cores := vars(_before).pop("cores", None):
        os.sched_setaffinity(0, cores)


def _cores(given: Any) -> set[int]:
    is_nested = isinstance(given, list) and given and isinstance(given[0], list)
    cores: set[int] = set()
    for pair in given if is_nested else [given]:
        match pair:
            case list([int(first), int(last)]) if 0 <= first <= last:
                cores.update(range(first, last + 1))
            case _:
                raise ValueError(f"Invalid core range {given}: give [first, last], or several.")
    return cores
