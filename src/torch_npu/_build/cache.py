"""Files that are built once and shared between processes."""

import fcntl
import hashlib
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path

_ADVICE = "Set NPU_EMULATOR_CACHE to a folder that you can write to and run programs from."
_RECORD_VERSION = 1


class BuildError(ImportError):
    """Compiled code could not be built, stored or loaded."""


def cache_folder() -> Path:
    try:
        if chosen := os.environ.get("NPU_EMULATOR_CACHE", "").strip():
            return Path(chosen).expanduser().absolute()
        caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    except RuntimeError as error:
        raise BuildError(f"There is no home folder to keep compiled code in. {_ADVICE}") from error
    return Path(caches, "torch-npu-emulator")


def digest(*parts: object) -> str:
    """Name an entry after everything that it depends on. A path stands for its contents."""
    state = hashlib.sha256()
    for part in parts:
        state.update(part.read_bytes() if isinstance(part, Path) else repr(part).encode())
        state.update(b"\0")
    return state.hexdigest()[:24]


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """Return the entry `name`. If it is missing or damaged, one process calls `build` to write it.

    `build` is given the path to write, in a scratch folder. An entry appears whole or not at all,
    and the kernel drops the lock of a process that dies, so a killed build does no harm.

    Loading a damaged library can kill the process, so the entry's lock file holds a record to
    verify it by: `<version of the record> <size> <CRC-32>`.
    """
    entry = cache_folder() / name
    if _is_intact(entry):
        return entry
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        if entry.suffix == ".so" and _forbids_programs(entry):  # say so before a long build
            raise cannot_load(entry)
        with open(f"{entry}.lock", "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not _is_intact(entry):
                _build_entry(entry, build)
                lock.truncate(0)
                lock.write(_record(entry))
    except OSError as error:
        raise BuildError(
            f"Cannot store compiled code in {cache_folder()} ({error}). {_ADVICE}"
        ) from error
    return entry


def cannot_load(library: Path, error: Exception | None = None) -> BuildError:
    if _forbids_programs(library):
        return BuildError(f"Cannot load {library}: its file system is mounted noexec. {_ADVICE}")
    return BuildError(f"Cannot load {library}: {error}. Delete it to build it again. {_ADVICE}")


def _forbids_programs(entry: Path) -> bool:
    return bool(os.statvfs(entry.parent).f_flag & os.ST_NOEXEC)


def _record(entry: Path) -> bytes:
    contents = entry.read_bytes()
    return f"{_RECORD_VERSION} {len(contents)} {zlib.crc32(contents):08x}\n".encode()


def _is_intact(entry: Path) -> bool:
    try:
        return Path(f"{entry}.lock").read_bytes() == _record(entry)
    except OSError:
        return False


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
