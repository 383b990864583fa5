"""Lets `npu-emulator check` record what the chip would refuse, so that the program can carry on."""

from collections.abc import Callable

listener: Callable[[str, str], bool] | None = None


def tolerated(kind: str, message: str) -> bool:
    """Whether a running check has recorded this. If not, the caller raises the chip's error."""
    return listener is not None and listener(kind, message)
