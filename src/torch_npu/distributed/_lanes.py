"""Runs communication beside the program and in order, as HCCL's streams do."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu import npu
from torch_npu._chips.settings import settings
from torch_npu._core import native
from torch_npu.distributed._waiting import GRACE_SECONDS, interrupted_since

_LINGER_SECONDS = 1.0
Job = Callable[[], None]


class Lane:
    """Jobs run one at a time, on a thread that exists only while it has recently had work."""

    def __init__(self) -> None:
        self._jobs: deque[Job] = deque()
        self._changed = threading.Condition()
        self._runner: int | None = None  # the thread that is in a job
        self._has_worker = False
        self._busy_since = 0.0
        self._streams: dict[torch.device, npu.Stream] = {}

    def submit(self, job: Job, may_block: bool) -> None:
        """If the caller may block and the lane is free, the caller runs the job itself."""
        caller = threading.get_ident()
        if self._runner == caller:
            # A future's callback. It comes next on every rank, wherever the callback runs.
            return job()
        with self._changed:
            if self._is_idle():
                self._busy_since = time.monotonic()
            if not (may_block and self._is_idle()):
                self._jobs.append(job)
                if not self._has_worker:
                    threading.Thread(target=self._work, name="hccl", daemon=True).start()
                    self._has_worker = True
                return self._changed.notify_all()
            self._runner = caller
        try:
            job()
        finally:
            self._release()

    def drain(self, seconds: float) -> None:
        """A program that cleans up after Ctrl-C must not wait again for what it was waiting for."""
        if interrupted_since(self._busy_since):
            seconds = min(seconds, GRACE_SECONDS)
        if self._runner != threading.get_ident():
            with self._changed:
                self._changed.wait_for(self._is_idle, seconds)

    def after_current_stream(self, tensors: Sequence[Tensor]) -> contextlib.AbstractContextManager:
        """A context for a job on these tensors: the lane's stream, behind earlier work."""
        if not (tensors and has_streams()):
            return contextlib.nullcontext()
        device = tensors[0].device
        if device not in self._streams:
            self._streams[device] = npu.Stream(device)
        stream = self._streams[device]
        stream.wait_stream(npu.current_stream(device))
        for tensor in tensors:
            tensor.record_stream(stream)
        return _using(stream, tensors[0])

    def _is_idle(self) -> bool:
        return self._runner is None and not self._jobs

    def _release(self) -> None:
        with self._changed:
            self._runner = None
            self._changed.notify_all()

    def _work(self) -> None:
        native.launch_directly(True)  # its jobs are on no stream of the program's
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs and not self._runner, _LINGER_SECONDS)
                if not self._jobs:
                    self._has_worker = False
                    return
                if self._runner:
                    continue
                self._runner, job = threading.get_ident(), self._jobs.popleft()
            try:
                job()
            finally:
                del job  # before the interpreter is allowed to exit
                self._release()


def has_streams() -> bool:
    """The CPU engine finishes each operator before it returns."""
    return settings().engine == "cuda"


@contextlib.contextmanager
def _using(stream: npu.Stream, tensor: Tensor) -> Iterator[None]:
    """Make the stream current both for npu operators and for those on engine aliases."""
    cuda: Any = torch._C  # `transfer_to_npu` replaces the functions of torch.cuda
    card = native.physical_bytes(tensor).device.index
    previous, _, kind = cuda._cuda_getCurrentStream(card)
    cuda._cuda_setStream(stream_id=stream.stream_id, device_index=card, device_type=kind)
    try:
        with npu.stream(stream):
            yield
    finally:
        cuda._cuda_setStream(stream_id=previous, device_index=card, device_type=kind)
