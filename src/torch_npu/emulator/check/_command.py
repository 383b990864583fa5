"""`npu-emulator check`: runs a program as a child, and reports what its processes recorded."""

import contextlib
import dataclasses
import fcntl
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from torch_npu._chips.settings import CHECK_FOLDER_VARIABLE, settings
from torch_npu.emulator import _report
from torch_npu.emulator.check._findings import Finding, merged

CLEAN, FINDINGS, FAILED = 0, 1, 2
_GRACE = 5  # seconds that a failed rank gives the others, which may be waiting for it for ever


def check(program: list[str], json_file: Path | None) -> int:
    if shared := _folder_of_all_ranks():
        return _check_as_rank(program, json_file, shared)
    with tempfile.TemporaryDirectory(prefix="npu-emulator-", ignore_cleanup_errors=True) as folder:
        return _conclude(Path(folder), _run(program, Path(folder)), json_file)


def _run(program: list[str], folder: Path) -> int:
    environment = os.environ | {CHECK_FOLDER_VARIABLE: str(folder)}
    child = subprocess.Popen([sys.executable, *program], env=environment, close_fds=False)
    # Outlive the program, to report on it. A terminal sends Ctrl-C to both of us.
    previous = {
        signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None),
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: child.terminate()),
    }
    try:
        return child.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _conclude(folder: Path, status: int, json_file: Path | None) -> int:
    records = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    findings = merged(Finding(**fields) for record in records for fields in record["findings"])
    peak = max((record["peak_memory"] for record in records), default=0)
    failed = status != 0 and not any(record["stopped_by_finding"] for record in records)

    chip = settings().chip.title
    parts = [_report.headline(chip, findings)]
    if findings:
        parts.append(_report.table(findings))
    if peak:
        parts.append(f"Peak memory: {_report.size(peak)} of {_report.size(settings().memory)}.")
    elif not (findings or status):
        parts.append("The program put nothing on an npu, so nothing was checked.")
    if status:
        ending = f"status {status}" if status > 0 else f"signal {-status}"
        how = f"failed with {ending}" if failed else "could not carry on past a finding"
        parts.append(f"The program {how}, so the rest of it is unchecked.")
    print("\n" + "\n\n".join(parts), file=sys.stderr)

    if json_file:
        document = {"chip": chip, "findings": [dataclasses.asdict(f) for f in findings]}
        json_file.write_text(json.dumps(document, indent=2) + "\n")
    return FAILED if failed else FINDINGS if findings else CLEAN


def _folder_of_all_ranks() -> Path | None:
    """When torchrun starts one of these commands for each rank, they meet in its own folder."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if error_file.parent.name != os.environ.get("LOCAL_RANK") or not error_file.parent.is_dir():
        return None
    folder = error_file.parent.parent / "npu-emulator-check"
    folder.mkdir(exist_ok=True)
    return folder


def _check_as_rank(program: list[str], json_file: Path | None, folder: Path) -> int:
    """No rank leaves before one has reported for all, since torchrun would then stop the rest."""
    status = _run(program, folder)
    with _locked(folder):
        (folder / f"{os.environ['LOCAL_RANK']}.status").write_text(str(status))
    verdict, ranks = folder / "verdict", int(os.environ["LOCAL_WORLD_SIZE"])
    deadline = time.monotonic() + _GRACE
    while True:
        with _locked(folder):
            statuses = [int(path.read_text()) for path in folder.glob("*.status")]
            over = len(statuses) == ranks or (status and time.monotonic() > deadline)
            if over and not verdict.exists():
                verdict.write_text(str(_conclude(folder, max(statuses, key=abs), json_file)))
            if verdict.exists():
                return int(verdict.read_text())
        time.sleep(0.05)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
