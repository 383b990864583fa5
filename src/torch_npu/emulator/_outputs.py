"""Keeps a report from destroying a file. This module does not need torch."""

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path


def objection(file: Path, arguments: Iterable[str], is_report: Callable[[bytes], bool]) -> str:
    """Why a report on a program with these arguments may not go to this file, or nothing.

    Nobody can tell which files a program will read, so only an earlier report is replaced.
    """
    name = repr(str(file))
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        return f"cannot write the file {name}"
    if not file.parent.is_dir():
        return f"cannot write the file {name}, since {str(file.parent)!r} is no folder"
    if not file.is_file() or any(_is_same(file, descriptor) for descriptor in (1, 2)):
        return ""
    if any(_is_same(file, path) for word in arguments for path in (word, word.partition("=")[2])):
        return f"will not overwrite {name}, which is the script itself or one of its arguments"
    if file.resolve().suffix == ".py" or not _is_empty_or(is_report, file):
        return f"will not overwrite {name}, which is no earlier report. Remove it, or name another"
    return ""


def _is_empty_or(is_report: Callable[[bytes], bool], file: Path) -> bool:
    with contextlib.suppress(OSError), file.open("rb") as stream:
        start = stream.read(64 << 20)  # a checkpoint may not fit in memory
        return not start or is_report(start)
    return False


def _is_same(file: Path, other: str | int) -> bool:
    try:
        return os.path.samestat(file.stat(), os.stat(other))
    except (OSError, ValueError):
        return False
