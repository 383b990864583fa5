"""Files that are built once and shared between processes."""

import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path


class BuildError(ImportError):
    """Compiled code could not be built or stored."""


def cache_folder() -> Path:
    if chosen := os.environ.get("NPU_EMULATOR_CACHE", "").strip():
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torch-npu-emulator")


def digest(*parts: object) -> str:
    """Name an entry after everything that it depends on. A path stands for its contents."""
    state = hashlib.sha256()
    for part in parts:
        state.update(part.read_bytes() if isinstance(part, Path) else repr(part).encode())
        state.update(b"\0")
    return state.hexdigest()[:24]


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """Return the entry `name`. If it is missing, one process calls `build` to write it.

    `build` is given the path to write, in a scratch folder. An entry appears whole or not at all,
    and the kernel drops the lock of a process that dies, so a killed build does no harm.
    """
    entry = cache_folder() / name
    if os.path.exists(entry):
        return entry
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{entry}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not entry.exists():
                _build_entry(entry, build)
    except OSError as error:
        raise BuildError(
            f"Cannot store compiled code in {cache_folder()} ({error}). "
            "Set NPU_EMULATOR_CACHE to a folder that you can write to."
        ) from error
    return entry


def _build_entry(entry: Path, build: Callable[[Path], None]) -> None:
    prefix = f"{entry.name}.building-"
    for abandoned in entry.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=entry.parent) as scratch:
        draft = Path(scratch, entry.name)
        build(draft)
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(entry)
