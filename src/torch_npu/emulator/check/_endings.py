"""Tells whether a refusal is what ended a program, whoever caught the error on its way.

A worker may log the error and exit, and a program may have its own `excepthook`. So a thread counts
as stopped from the refusal on, until it uses the npu again or is seen to end for another reason.
"""

import sys
import threading
from collections.abc import Callable

from torch_npu._core import native


class Endings:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._stopped: set[threading.Thread] = set()

    def any_stopped(self) -> bool:
        return bool(self._stopped)

    def forget(self) -> None:
        self._stopped = set()

    def refused(self, thread: threading.Thread | None = None) -> None:
        """A thread, by default this one, is about to get an error that stands for a finding."""
        if thread is None:
            native.note_refusal()
        if (thread := thread or threading.current_thread()) not in self._stopped:
            self._stopped.add(thread)
            self._on_change()

    def carries_on(self) -> bool:
        """This thread has made another call. While it handles an error, that is only tidying up."""
        if sys.exc_info()[1] is not None:
            return False
        self.unrelated()
        return True

    def unrelated(self) -> None:
        """Whatever becomes of this thread, no refusal so far is the cause."""
        if (thread := threading.current_thread()) in self._stopped:
            self._stopped.discard(thread)
            self._on_change()


def watch_threads(ended_by: Callable[[BaseException | None], None]) -> Callable[..., object]:
    """Hear of each error that ends a thread. Returns the hook that this wraps."""
    previous = threading.excepthook

    def excepthook(failure: threading.ExceptHookArgs) -> None:
        ended_by(failure.exc_value)
        previous(failure)

    threading.excepthook = excepthook
    return previous
