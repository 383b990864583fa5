"""A refusal is a finding, and counts as what stopped the program, whoever catches the error."""

import textwrap

import pytest

from emulator.check.commands import document, rows

PRELUDE = """\
import logging, multiprocessing, os, sys, threading
def refused():
    import torch
    torch.ones(2).npu() + torch.ones(2)
def probe():
    try:
        refused()
    except RuntimeError:
        pass
def worker():
    try:
        refused()
    except Exception:
        logging.exception("The worker failed.")
        sys.modules["torch"].zeros(1).npu()
        os._exit(1)
class Engine(multiprocessing.get_context("fork").Process):
    def run(self):
        self.work()
def supervise(child):
    child.start(), child.join()
    raise RuntimeError("A child died.")
if __name__ == "__main__":
"""

STOPPED = {
    "a thread": "supervise(threading.Thread(target=refused))",
    "a Process subclass": "import torch; Engine.work = staticmethod(refused); supervise(Engine())",
    "a worker that logs and exits": """
        supervise(multiprocessing.get_context("spawn").Process(target=worker))
    """,
    "its own excepthook": """
        import torch
        sys.excepthook = lambda *_: os._exit(3)
        refused()
    """,
}
FAILED = {
    "a later error": "import torch; sys.excepthook = print; probe(); raise KeyError",
    "an exit after more work": "probe(); sys.modules['torch'].ones(1).npu(); os._exit(3)",
    "a later error in a Process subclass": """
        import torch
        Engine.work = lambda self: (probe(), {}[0])
        supervise(Engine())
    """,
}


@pytest.mark.parametrize("name", STOPPED | FAILED)
def test_what_ended_the_program(run, tmp_path, name):
    body = textwrap.indent(textwrap.dedent((STOPPED | FAILED)[name]), "    ")
    done = run("check", "--json", "out.json", "program.py", script=PRELUDE + body)
    assert rows(tmp_path / "out.json") == [("device", "aten::add", "program.py", 4, 1)], done.stderr
    verdict = done.returncode, document(tmp_path / "out.json")["status"]
    assert verdict == ((1, "stopped") if name in STOPPED else (2, "failed")), done.stderr


def test_a_disagreement_that_a_worker_catches(run, tmp_path):
    script = """
        import os, torch, torch.distributed as dist
        dist.init_process_group("hccl")
        try:
            dist.all_reduce(torch.ones(1 + dist.get_rank()).npu(), async_op=True).wait()
        except RuntimeError:
            os._exit(1)
    """
    ranks = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "program.py"]
    done = run(
        "check", "--json", "out.json", *ranks, script=script, TORCH_DISTRIBUTED_DEBUG="DETAIL"
    )
    [row] = rows(tmp_path / "out.json")
    assert (done.returncode, row[:4]) == (1, ("constraint", "c10d::allreduce_", "program.py", 4))
