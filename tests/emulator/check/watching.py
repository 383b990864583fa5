"""Runs a function under a check. The line that should be blamed ends in `# here`."""

import inspect

import torch

from torch_npu.emulator.check._findings import merged
from torch_npu.emulator.check._session import Session


def findings_of(program, *args):
    session = Session()
    session.start()
    try:
        program(*args)
    except Exception as error:
        if not session.explain(error):
            raise
    finally:
        session.stop()
    return merged(session.findings())


def marked_line(program):
    lines, first = inspect.getsourcelines(program)
    [offset] = [i for i, line in enumerate(lines) if line.rstrip().endswith("# here")]
    return first + offset


def only_finding(program, kind, op, *args):
    findings = findings_of(program, *args)
    where = (inspect.getsourcefile(program), marked_line(program))
    assert [(f.kind, f.op, f.file, f.line) for f in findings] == [(kind, op, *where)], findings
    return findings[0]


def assert_clean(program, *args):
    findings = findings_of(program, *args)
    assert not findings, findings


def garbage_found(program, *args):
    """The findings of uninitialised memory, once the program's result has gone to the host."""

    def run():
        if isinstance(result := program(*args), torch.Tensor):
            result.cpu()

    return [finding for finding in findings_of(run) if finding.kind == "uninitialised"]
