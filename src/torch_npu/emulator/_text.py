"""Words for a terminal, which all the commands share. This module does not need torch."""

import os


def printable(text: str) -> str:
    """Paths and messages come from the user's program, and must not steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def size(nbytes: float) -> str:
    unit = min(max(int(nbytes).bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**unit:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[unit]}"


def short_path(file: str) -> str:
    try:
        return file.removeprefix(os.getcwd() + os.sep)
    except FileNotFoundError:  # the working directory is gone
        return file
