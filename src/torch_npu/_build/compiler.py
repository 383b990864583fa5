"""Finds and runs the C++ compiler."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from torch_npu._build.cache import BuildError

_ADVICE = (
    "Install g++ 11 or newer (`apt install g++` or `dnf install gcc-c++`), "
    "or set CXX to a C++20 compiler."
)


class NoCompiler(BuildError):
    pass


def chosen_compiler() -> list[str]:
    """The command in CXX, which may carry flags. Empty if the choice is ours."""
    try:
        return shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise BuildError(f"CXX is not a valid command: {error}.") from None


def find_compiler() -> list[str]:
    chosen = chosen_compiler()
    for command in [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX names {chosen[0]!r}, which was not found" if chosen else "none was found"
    raise NoCompiler(f"torch-npu-emulator needs a C++ compiler, but {missing}. {_ADVICE}")


def run_compiler(*arguments: str | Path) -> None:
    command = [*find_compiler(), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = done.stderr.splitlines()
        errors = [line for line in lines if "error" in line] or lines
        raise BuildError(
            f"The C++ compiler {command[0]} failed with status {done.returncode}. {_ADVICE}\n"
            + "\n".join(errors[:20])
        )
