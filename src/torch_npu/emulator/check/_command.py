"""`npu-emulator check`: runs a program as a child, and reports what its processes recorded."""

import contextlib
import dataclasses
import fcntl
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from torch_npu._chips.settings import CHECK_FOLDER_VARIABLE, settings
from torch_npu.emulator import _outputs
from torch_npu.emulator._text import printable, size
from torch_npu.emulator.check import _report
from torch_npu.emulator.check._findings import Finding, merged
from torch_npu.emulator.check._processes import GRACE, Supervisor

CLEAN, FINDINGS, FAILED = 0, 1, 2


class Exit(NamedTuple):
    status: int  # the program's, or the negated signal that ended it
    interruption: int  # the signal that this command got, or 0


def check(program: list[str], json_file: Path | None) -> int:
    with Supervisor() as supervisor:
        if shared := _folder_of_all_ranks():
            return _check_as_rank(supervisor, program, json_file, shared)
        with tempfile.TemporaryDirectory(
            prefix="npu-emulator-", ignore_cleanup_errors=True
        ) as name:
            return _conclude(Path(name), _run(supervisor, program, Path(name)), json_file)


def objection(json_file: Path, arguments: Sequence[str] = ()) -> str:
    """Why the report may not go to this file, or nothing."""

    def is_report(text: bytes) -> bool:
        try:
            document = json.loads(text)
        except (ValueError, RecursionError):
            return False
        return isinstance(document, dict) and {"chip", "findings"} <= document.keys()

    return _outputs.objection(json_file, arguments, is_report)


def _run(supervisor: Supervisor, program: list[str], folder: Path) -> Exit:
    environment = os.environ | {CHECK_FOLDER_VARIABLE: str(folder)}
    return Exit(supervisor.run([sys.executable, *program], environment), supervisor.signal)


def _conclude(folder: Path, ending: Exit, json_file: Path | None) -> int:
    records = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    findings = merged(Finding(**fields) for record in records for fields in record["findings"])
    peak = max((record["peak_memory"] for record in records), default=0)
    stopped = bool(findings) and any(record["stopped_by_finding"] for record in records)
    status, how = _status(ending, stopped)
    failed = ending.status != 0 and status != "stopped"

    chip = settings().chip.title
    parts = [_report.headline(chip, findings, how)]
    if findings:
        parts.append(_report.table(findings))
    if peak:
        parts.append(f"Peak memory: {size(peak)} of {size(settings().memory)}.")
    elif not (findings or how):
        parts.append("The program put nothing on an npu, so nothing was checked.")
    if how:
        parts.append(f"The program {how}, so the rest of it is unchecked.")
    _say("\n" + "\n\n".join(parts))

    if json_file and (problem := objection(json_file)):  # the program may have made it
        _say(f"npu-emulator: --json {printable(problem)}.")
        return FAILED
    if json_file:
        document = {
            "chip": chip,
            "findings": [dataclasses.asdict(finding) for finding in findings],
            "status": status,
            "program_exit_status": ending.status,
        }
        json_file.write_text(json.dumps(document, indent=2) + "\n")
    return FAILED if failed else FINDINGS if findings else CLEAN


def _status(ending: Exit, stopped_by_finding: bool) -> tuple[str, str]:
    """The word for the JSON, and what the program did if it did not finish."""
    if ending.interruption:
        return "interrupted", f"was interrupted by {signal.Signals(ending.interruption).name}"
    if not ending.status:
        return "finished", ""
    if stopped_by_finding:
        return "stopped", "could not carry on past a finding"
    cause = f"status {ending.status}" if ending.status > 0 else f"signal {-ending.status}"
    return "failed", f"failed with {cause}"


def _say(text: str) -> None:
    """After SIGHUP the terminal may be gone. Nothing stays in a buffer, to fail again at exit."""
    with (
        contextlib.suppress(OSError),
        open(2, "w", errors="backslashreplace", closefd=False) as out,
    ):
        print(text, file=out)


def _folder_of_all_ranks() -> Path | None:
    """When torchrun starts one of these commands for each rank, they meet in its own folder."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if error_file.parent.name != os.environ.get("LOCAL_RANK") or not error_file.parent.is_dir():
        return None
    folder = error_file.parent.parent / "npu-emulator-check"
    folder.mkdir(exist_ok=True)
    return folder


def _check_as_rank(
    supervisor: Supervisor, program: list[str], json_file: Path | None, folder: Path
) -> int:
    """No rank leaves before one has reported for all, since torchrun would then stop the rest."""
    ours = _run(supervisor, program, folder)
    with _locked(folder):
        (folder / f"{os.environ['LOCAL_RANK']}.status").write_text(json.dumps(ours))
    verdict, ranks = folder / "verdict", int(os.environ["LOCAL_WORLD_SIZE"])
    deadline = float("inf")
    while True:
        if ours.status or supervisor.signal:  # the others may be waiting for this rank for ever
            deadline = min(deadline, time.monotonic() + GRACE)
        with _locked(folder):
            exits = [Exit(*json.loads(path.read_text())) for path in folder.glob("*.status")]
            if (len(exits) == ranks or time.monotonic() > deadline) and not verdict.exists():
                status = max((each.status for each in exits), key=abs)
                interruption = max(supervisor.signal, *(each.interruption for each in exits))
                verdict.write_text(str(_conclude(folder, Exit(status, interruption), json_file)))
            if verdict.exists():
                return int(verdict.read_text())
        time.sleep(0.05)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
