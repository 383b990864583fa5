"""The host's wait for a stream that is itself waiting. Where a card would hang, this raises."""

import threading
import time
from collections.abc import Callable

from torch_npu._chips import rules
from torch_npu._core import native
from torch_npu._ops.library import never_traced

PATIENCE_SECONDS = 30.0  # for another thread to record an event, while no stream can move
_POLL_SECONDS = 0.05


def wait(what: str, is_over_within: Callable[[float], bool]) -> None:
    awaited: list[native.Signal] = []
    since, seconds = time.monotonic(), 0.0
    while not is_over_within(seconds):
        before, awaited, seconds = awaited, native.awaited_signals(), _POLL_SECONDS
        if awaited != before:
            since = time.monotonic()
        if not awaited:
            continue
        if waived := [signal for signal in awaited if signal.waived]:
            _do_without_update(what, waived[0], "it was not called for this replay")
        elif threading.active_count() == 1:
            _give_up(what, awaited, "there is no other thread that could do so")
        elif time.monotonic() - since > PATIENCE_SECONDS:
            _give_up(what, awaited, f"no thread has done so for {PATIENCE_SECONDS:g} seconds")
        else:
            continue
        seconds = 0.0


def _give_up(what: str, awaited: list[native.Signal], reason: str) -> None:
    for signal in awaited:
        if signal.for_update:
            return _do_without_update(what, signal, reason)
    native.drop_backlogs()
    rules.refuse(
        f"{what} would never return: a stream waits until an ExternalEvent is recorded, and "
        f"{reason}. Record the event once for each wait, on a stream that is not behind that "
        "wait. The waiting work has been dropped."
    )


def _do_without_update(what: str, signal: native.Signal, reason: str) -> None:
    try:
        rules.limit(
            False,
            f"{what} would never return: a replay waits until NPUGraph.update is called, and "
            f"{reason}. With auto_dispatch_capture=True, each replay needs an update.",
        )
    except rules.Refusal:
        native.drop_backlogs()
        raise
    signal.waived = True
    signal.set()


never_traced(wait)
native.set_waiter(wait)
