"""Waits for Gloo in a way that Ctrl-C can end."""

import ctypes
import signal
import time
from typing import Any

from torch_npu._core import native

# How long a call may go on after Ctrl-C. One that is merely slow should leave its group usable.
GRACE_SECONDS = 1.0
_BETWEEN_SIGNALS_SECONDS = 0.1


def interrupted_since(moment: float) -> bool:
    """Whether Ctrl-C has come since then. A handler of the program's own may mean to go on."""
    if native.last_interrupt() <= moment:
        return False
    return signal.getsignal(signal.SIGINT) is signal.default_int_handler


def wait_for(work: Any, backend: Any) -> None:
    """Wait for a collective of `backend`. On the main thread, signal handlers run meanwhile."""
    started = time.monotonic()
    try:
        while not native.finishes_within(work, _BETWEEN_SIGNALS_SECONDS):
            # The main thread may be waiting for a future, as DDP does. Only a failure wakes it.
            if native.has_pending_futures() and interrupted_since(started) and _grace_is_over():
                raise InterruptedError("it was interrupted.")
    except BaseException:
        if not work.is_completed():  # Gloo cannot cancel it, and its destructor would wait for it
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((work, backend)))
        raise


def _grace_is_over() -> bool:
    return time.monotonic() > native.last_interrupt() + GRACE_SECONDS
