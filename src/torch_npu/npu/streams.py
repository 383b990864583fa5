"""Streams and events. They are PyTorch's own, with the vendor's constructors and attributes."""

import ctypes
import os
import time
from typing import Any

import torch

from torch_npu._chips import rules
from torch_npu._core import native
from torch_npu.npu import _originals
from torch_npu.npu._devices import Device, existing_index
from torch_npu.npu._devices import device as _device_context
from torch_npu.npu._state import device_count

__all__ = ["Event", "ExternalEvent", "ExternalStream", "Stream", "SyncLaunchStream"]

_CYCLES_PER_SECOND = 1_000_000_000
_STREAM_ID_BITS = 40  # as in the core's stream_handle
_IPC_HANDLE_BYTES = 64


class Stream(torch.Stream):
    """A queue of work on one device."""

    def __new__(cls, device: Device = None, priority: int = 0, **identity: int) -> "Stream":
        identity.pop("is_sync_launch", None)
        if identity:  # stream_id, device_index and device_type name an existing stream
            if not _can_exist(**identity):
                raise RuntimeError(f"There is no npu stream with {identity}.")
            return super().__new__(cls, **identity)
        with _device_context(device):
            return super().__new__(cls, "npu", priority=priority)

    @property
    def npu_stream(self) -> int:
        """A number that stands for the raw handle. It is not an address."""
        return (self.device_index + 1) << _STREAM_ID_BITS | self.stream_id

    native_handle = npu_stream

    def synchronize(self) -> None:
        """Wait for all the work on this stream."""
        super().synchronize()

    @property
    def _as_parameter_(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.npu_stream)

    def set_data_preprocess_stream(self, is_data_preprocess_stream: bool = False) -> None:
        """On a card, keeps the stream's work off the AI cores. No result changes."""

    def wait_event(self, event: torch.Event) -> None:
        event.wait(self)

    def record_event(self, event: torch.Event | None = None) -> torch.Event:
        event = Event() if event is None else event
        event.record(self)
        return event

    def __repr__(self) -> str:
        name = type(self).__name__
        return f"<torch_npu.npu.{name} device={self.device} npu_stream={self.npu_stream:#x}>"


class SyncLaunchStream(Stream):
    """A stream that bypasses the vendor's host task queue, as every stream does here."""


class ExternalStream(Stream):
    """The stream whose `npu_stream` is `stream_ptr`. Only its maker may wait for it."""

    def __new__(cls, stream_ptr: int, device: Device = None, **kwargs: int) -> "ExternalStream":
        if unknown := kwargs.keys() - {"priority"}:
            raise TypeError(f"ExternalStream takes no argument {unknown.pop()!r}.")
        owner, stream_id = divmod(stream_ptr, 1 << _STREAM_ID_BITS)
        default = default_stream(device)
        if owner - 1 != default.device_index:
            raise RuntimeError(f"{stream_ptr:#x} is not the handle of a {default.device} stream.")
        return _same_stream(default, cls, stream_id)

    # The vendor's csrc/core/npu/NPUStream.cpp refuses these two.
    def query(self) -> bool:
        rules.limit(False, "Cannot query external NPU stream status.")
        return super().query()

    def synchronize(self) -> None:
        rules.limit(False, "External NPU stream is not supported in NPUStream::synchronize.")
        super().synchronize()


class Event(torch.Event):
    """A marker in a stream. Timing measures the machine that emulates the chip."""

    # PyTorch's elapsed_time refuses a subclass as its argument, so a plain event keeps the time.
    _timer: torch.Event
    _is_timed: bool
    _interprocess: bool
    _ipc_handle: bytes | None = None  # set once other processes may know it
    _recorded_at: int | None = None

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> "Event":
        event = super().__new__(
            cls, "npu", enable_timing=enable_timing, blocking=blocking, interprocess=interprocess
        )
        event._timer = _originals.Event("npu", enable_timing=enable_timing)
        event._is_timed, event._interprocess = enable_timing, interprocess
        return event

    @classmethod
    def from_ipc_handle(cls, device: Device, handle: bytes) -> "Event":
        if not isinstance(handle, bytes) or len(handle) != _IPC_HANDLE_BYTES:
            raise RuntimeError(f"handle must be the {_IPC_HANDLE_BYTES} bytes of an ipc_handle().")
        event = cls(interprocess=True)
        event.record(current_stream(device))
        event._ipc_handle = handle
        return event

    def ipc_handle(self) -> bytes:
        """From now on `record` waits for its stream, so no process ever finds the event pending."""
        if not self._interprocess:
            raise RuntimeError("Only an event made with interprocess=True has an IPC handle.")
        if not self.npu_event:
            self.record()
        self.synchronize()
        self._ipc_handle = self._ipc_handle or os.urandom(_IPC_HANDLE_BYTES)
        return self._ipc_handle

    def recorded_time(self) -> int:
        """When `record` was last called, in microseconds since the machine started."""
        if self._recorded_at is None:
            raise RuntimeError("Event must be recorded before getting recorded timestamp.")
        self.synchronize()
        return self._recorded_at

    @property
    def _as_parameter_(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.npu_event)

    @property
    def npu_event(self) -> int:
        """A number that stands for the raw handle, or 0 before the first `record`."""
        return self.event_id

    def record(self, stream: torch.Stream | None = None) -> None:
        stream = current_stream() if stream is None else _checked(stream)
        super().record(stream)
        self._timer.record(stream)
        self._recorded_at = time.monotonic_ns() // 1000
        if self._ipc_handle:
            self.synchronize()

    def wait(self, stream: torch.Stream | None = None) -> None:
        super().wait(current_stream() if stream is None else _checked(stream))

    def synchronize(self) -> None:
        """Wait for the work that came before this event."""
        super().synchronize()

    def elapsed_time(self, end_event: torch.Event) -> float:
        """Milliseconds from this event to `end_event`."""
        if not (self._is_timed and getattr(end_event, "_is_timed", True)):
            raise ValueError("Both events must be made with enable_timing=True.")
        end = end_event._timer if isinstance(end_event, Event) else end_event
        return self._timer.elapsed_time(end)

    def __repr__(self) -> str:
        state = f"{self.npu_event:#x}" if self.npu_event else "uninitialized"
        return f"<torch_npu.npu.Event {state}>"


class ExternalEvent:
    """An event that a stream may wait for before it is recorded, also from inside a graph.

    Each record lets one wait pass.
    """

    def __init__(self) -> None:
        self.device = current_stream().device
        self._signal, self._is_awaited = native.Signal(), False

    @property
    def npu_event(self) -> int:
        """A number that stands for the raw handle."""
        return id(self._signal)

    def record(self, stream: torch.Stream | None = None) -> None:
        stream = current_stream() if stream is None else _checked(stream)
        if stream.device != self.device:
            raise RuntimeError(
                f"Event device {self.device} does not match recording stream's device "
                f"{stream.device}."
            )
        self._is_awaited = False
        self._signal.record(stream)

    def wait(self, stream: torch.Stream | None = None) -> None:
        """Returns at once. The stream's later work is put off until the event is recorded."""
        stream = current_stream() if stream is None else _checked(stream)
        # The vendor's NPUEvent::block checks this.
        rules.limit(not self._is_awaited, "An ExternalEvent takes one wait for each record.")
        self._signal.wait(stream)
        self._is_awaited = True

    def reset(self, stream: torch.Stream | None = None) -> None:
        """As in the vendor's current releases, `wait` has done this already."""
        if stream is not None:
            _checked(stream)

    def __repr__(self) -> str:
        return f"<torch_npu.npu.ExternalEvent {self.npu_event:#x}>"


def _can_exist(stream_id: int, device_index: int, device_type: int) -> bool:
    is_npu = device_type == torch.autograd.DeviceType.PrivateUse1.value
    return is_npu and stream_id >= 0 and 0 <= device_index < device_count()


def _checked(stream: object) -> torch.Stream:
    if not isinstance(stream, _originals.Stream) or stream.device.type != "npu":
        raise TypeError(f"Expected an npu stream, but got {stream!r}.")
    return stream


def _same_stream(stream: torch.Stream, cls: type = Stream, stream_id: int | None = None) -> Any:
    return _originals.Stream.__new__(
        cls,
        stream_id=stream.stream_id if stream_id is None else stream_id,
        device_index=stream.device_index,
        device_type=stream.device_type,
    )


def current_stream(device: Device = None) -> Stream:
    index = existing_index(None if device == -1 else device)
    return _same_stream(_originals.current_stream(index))


def default_stream(device: Device = None) -> Stream:
    return _same_stream(current_stream(device), stream_id=0)


def set_stream(stream: torch.Stream | None) -> None:
    """Make `stream`, and its device, current for this thread."""
    if stream is not None:
        _originals.set_stream(_checked(stream))


class StreamContext:
    """Makes a stream, and its device, current inside a `with` block. None changes nothing."""

    def __init__(self, stream_ctx: torch.Stream | None) -> None:
        self.stream = None if stream_ctx is None else _checked(stream_ctx)
        self._outer: list[tuple[Stream, Stream]] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._outer.append((current_stream(self.stream.device), current_stream()))
            set_stream(self.stream)

    def __exit__(self, *exception: object) -> None:
        if self.stream is not None:
            for outer in self._outer.pop():
                set_stream(outer)


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)


def _sleep(cycles: int) -> None:
    """Keep the current stream busy. A cycle lasts a nanosecond."""
    if not isinstance(cycles, int):
        raise RuntimeError(f"torch.npu._sleep(): expected 'int', but got {type(cycles).__name__}")
    native.call_on_host(current_stream(), lambda: time.sleep(max(cycles, 0) / _CYCLES_PER_SECOND))
