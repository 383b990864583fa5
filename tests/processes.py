"""Runs code in a fresh interpreter, for what is settled at import or at exit."""

import os
import subprocess
import sys
import textwrap


def start_python(code, **variables):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, timeout=600):
    """Return the output and the error output of a process that must succeed."""
    try:
        output, errors = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, f"exit status {process.returncode}\n{output}\n{errors}"
    return output, errors


def run_python(code, **variables):
    """Run `code` with extra environment variables, and return what it printed."""
    return finish(start_python(code, **variables))[0]
