"""Named marks and ranges, which a profile records if its configuration has `mstx=True`."""

import collections
import contextlib
import itertools
import threading
import warnings
from collections.abc import Callable
from typing import Any

from torch.autograd.profiler import record_function

from torch_npu.npu import _originals

__all__ = ["annotate", "mstx"]

_domain_filters: list[Callable[[str], bool]] = []  # one for each profile that is recording
_open_ranges: dict[int, record_function | None] = {}
_range_ids = itertools.count(1)


class _Stacks(threading.local):
    def __init__(self) -> None:
        self.by_domain: dict[str, list[int]] = collections.defaultdict(list)


_stacks = _Stacks()


class annotate(contextlib.ContextDecorator):
    """A range around a `with` block or a function. A function's name is its default message."""

    def __init__(self, message: str = "", stream: Any = None, domain: str = "default") -> None:
        self.message, self.stream, self.domain = message, stream, domain
        self._ranges: list[int] = []

    def __call__(self, func: Any) -> Any:
        self.message = self.message or func.__name__
        return super().__call__(func)

    def __enter__(self) -> "annotate":
        self._ranges.append(mstx.range_start(self.message, self.stream, self.domain))
        return self

    def __exit__(self, *exception: object) -> None:
        mstx.range_end(self._ranges.pop(), self.domain)


class mstx:
    """As with the vendor, a bad argument gives a warning and never stops the program."""

    annotate = mstx_range = annotate

    @staticmethod
    def mark(message: str, stream: Any = None, domain: str = "default") -> None:
        mstx.range_end(mstx.range_start(message, stream, domain), domain)

    @staticmethod
    def range_start(message: str, stream: Any = None, domain: str = "default") -> int:
        """Open a range, and return the id that closes it, or 0 for a bad argument."""
        if problem := _problem(message, stream, domain):
            warnings.warn(f"Invalid {problem}.", stacklevel=2)
            return 0
        span = None
        if any(records(domain) for records in _domain_filters):
            span = record_function(message)
            span.__enter__()
        _open_ranges[range_id := next(_range_ids)] = span
        return range_id

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        if not isinstance(range_id, int):
            warnings.warn(f"Invalid mstx range id {range_id!r}: use range_start's.", stacklevel=2)
        elif span := _open_ranges.pop(range_id, None):
            span.__exit__(None, None, None)

    @staticmethod
    def range_push(message: str, stream: Any = None, domain: str = "default") -> int:
        """Open a nested range, and return its depth from 0, or -1 for a bad argument."""
        if not (range_id := mstx.range_start(message, stream, domain)):
            return -1
        _stacks.by_domain[domain].append(range_id)
        return len(_stacks.by_domain[domain]) - 1

    @staticmethod
    def range_pop(domain: str = "default") -> int:
        """Close the innermost range, and return its depth, or -1 if there is none."""
        if not (stack := _stacks.by_domain[domain]):
            return -1
        mstx.range_end(stack.pop(), domain)
        return len(stack)


def _problem(message: object, stream: object, domain: object) -> str:
    for name, text in ("message", message), ("domain", domain):
        if not (text and isinstance(text, str)):
            return f"mstx {name} {text!r}: it must be a string that is not empty"
    if stream is not None and not isinstance(stream, _originals.Stream):
        return f"mstx stream {stream!r}: it must be an npu stream or None"
    return ""
