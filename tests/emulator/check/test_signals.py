"""A signal to the command ends all of the program's processes, and the report is still written."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import textwrap

import pytest

from emulator.check.commands import COMMAND, document, rows

CHECK = [*COMMAND, "check", "--json", "out.json", "program.py"]

# Its grandchild is deaf to the signals, and has neither its parent nor its session any more.
FAMILY = """
    import os, signal, time
    if not os.fork():
        os.setsid()
        if os.fork():
            os._exit(0)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        os.write(1, b"%d\\n" % os.getpid())
        time.sleep(300)
        os._exit(0)
    os.wait()
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(300)
"""


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(script, command=CHECK, hangup=signal.SIG_DFL, **options):
            (tmp_path / "program.py").write_text(textwrap.dedent(script))
            previous = signal.signal(signal.SIGHUP, hangup)
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            process = subprocess.Popen(
                command, cwd=tmp_path, text=True, start_new_session=True, **pipes | options
            )
            signal.signal(signal.SIGHUP, previous)
            stack.enter_context(process)
            stack.callback(process.terminate)
            return process

        yield start


def exists(pid):
    return os.path.exists(f"/proc/{pid}")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_no_process_is_left(start, tmp_path, number):
    command = start(FAMILY)
    family = [int(command.stdout.readline()) for _ in range(2)]
    command.send_signal(number)
    errors = command.communicate(timeout=120)[1]
    assert command.returncode == 2 and not any(map(exists, family))
    assert f"check: the program was interrupted by {number.name} before" in errors
    assert document(tmp_path / "out.json")["status"] == "interrupted"


def test_findings_outlive_the_terminal_and_a_deaf_program(start, tmp_path):
    command = start("""\
        import signal, time, torch
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        torch.ones(2).npu().lgamma()
        print(flush=True), time.sleep(300)
    """)
    command.stdout.readline()
    command.stderr.close()
    command.send_signal(signal.SIGHUP)
    assert command.wait(120) == 2
    assert rows(tmp_path / "out.json") == [("fallback", "aten::lgamma", "program.py", 3, 1)]


def test_a_server_that_shuts_down_in_order_keeps_its_status(start, tmp_path):
    command = start("""
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        print(flush=True), time.sleep(300)
    """)
    command.stdout.readline()
    command.terminate()
    assert command.wait(120) == 0 and document(tmp_path / "out.json")["status"] == "interrupted"


def test_ctrl_c_reaches_the_program_once(start):
    script = """
        import signal, time
        heard = []
        signal.signal(signal.SIGINT, lambda *_: heard.append(1))
        print(flush=True)
        while not heard:
            time.sleep(0.01)
        time.sleep(0.5), print(len(heard))
    """
    keyboard, terminal = pty.openpty()
    take_terminal = (
        "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0);"
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    command = start(script, [sys.executable, "-c", take_terminal, *CHECK], stdin=terminal)
    command.stdout.readline()
    os.write(keyboard, b"\x03")
    output, errors = command.communicate(timeout=120)
    os.close(keyboard), os.close(terminal)
    assert output == "1\n" and "interrupted by SIGINT" in errors


def test_nohup_is_respected(start, tmp_path):
    command = start("print(flush=True), input()", hangup=signal.SIG_IGN, stdin=subprocess.PIPE)
    command.stdout.readline()
    command.send_signal(signal.SIGHUP)
    command.communicate("\n", timeout=120)
    assert document(tmp_path / "out.json")["status"] == "finished"


def test_a_shells_own_child_is_spared(start, tmp_path):
    """It is the command's child too, and here it is what carries the report."""
    shell = ["bash", "-c", 'exec "$@" 2> >(cat)', "bash", *CHECK]
    command = start("import time; print(flush=True), time.sleep(300)", shell)
    command.stdout.readline()
    command.terminate()
    assert "interrupted by SIGTERM" in command.communicate(timeout=120)[0]
