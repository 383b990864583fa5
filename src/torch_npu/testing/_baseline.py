"""The record of how long each test takes, kept when ``PERF_TEST_ENABLE`` is on."""

import atexit
import json
import os
from pathlib import Path

PERF_TEST_ENABLE = os.getenv("PERF_TEST_ENABLE", "").lower() in {"1", "on", "true", "y", "yes"}
PERF_BASELINE_FILE = os.path.realpath(os.getenv("PERF_BASELINE_FILE", "performance_baseline.json"))


class Baseline:
    """Seconds by test id, read from and saved to a JSON file."""

    def __init__(self, baselineFile: str | os.PathLike[str]) -> None:
        self._path = Path(baselineFile)
        self._seconds: dict[str, float] = {}
        if self._path.exists():
            self._seconds = json.loads(self._path.read_text())

    def get_baseline(self, resourceId: str) -> float | None:
        return self._seconds.get(resourceId)

    def set_baseline(self, resourceId: str, baseline: float) -> None:
        self._seconds[resourceId] = baseline

    def save_baseline(self) -> None:
        self._path.write_text(json.dumps(self._seconds.copy(), indent=1, sort_keys=True))


PerfBaseline = Baseline(PERF_BASELINE_FILE)


@atexit.register
def dump_baseline() -> None:
    """Save the shared record, if timing is on."""
    if PERF_TEST_ENABLE:
        PerfBaseline.save_baseline()
