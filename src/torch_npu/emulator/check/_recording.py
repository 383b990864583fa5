"""Runs a session in each process of a checked program, and leaves its record for the command."""

import atexit
import dataclasses
import functools
import json
import multiprocessing.process
import os
import sys
import tempfile
import threading
import time
import uuid
from pathlib import Path
from typing import Any

from torch_npu.emulator.check._session import Session


class Recorder:
    """Saves as it goes, since a process may be killed, as torchrun does when another rank fails."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.session = Session(self._found)
        self._begin()

    def _begin(self) -> None:
        self._file = self._folder / f"{uuid.uuid4().hex}.json"
        self._lock = threading.RLock()
        self._saved_at = 0.0
        self._stopped_by_finding = False
        self.session.forget_findings()

    def _found(self, is_new: bool) -> None:
        if is_new or time.monotonic() > self._saved_at + 1:
            self.save()

    def save(self) -> None:
        with self._lock:
            record = {
                "findings": [dataclasses.asdict(finding) for finding in self.session.findings()],
                "peak_memory": self.session.peak_memory(),
                "stopped_by_finding": self._stopped_by_finding,
            }
            self._saved_at = time.monotonic()
            try:
                handle, draft = tempfile.mkstemp(dir=self._folder)
            except FileNotFoundError:  # this process has outlived the command
                return
            with open(handle, "w") as file:
                json.dump(record, file)
            os.replace(draft, self._file)

    def ended_by(self, error: BaseException | None) -> None:
        if isinstance(error, SystemExit):  # as from a handler that prints the error and exits
            error = error.__context__ if error.code else None
        while error is not None and not self._stopped_by_finding:
            self._stopped_by_finding = self.session.explain(error)
            error = error.__cause__
        self.save()

    def install(self) -> None:
        print_error, run = sys.excepthook, multiprocessing.process.BaseProcess.run

        def excepthook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
            print_error(kind, error, trace)
            self.ended_by(error)

        @functools.wraps(run)
        def run_process(process: Any) -> None:  # its errors reach no hook, and it may skip atexit
            try:
                run(process)
            except BaseException as error:
                self.ended_by(error)
                raise
            self.save()

        sys.excepthook = excepthook
        multiprocessing.process.BaseProcess.run = run_process  # type: ignore[method-assign, assignment]
        os.register_at_fork(after_in_child=self._begin)
        atexit.register(self.save)
        atexit.register(self.session.stop)
        self.session.start()
