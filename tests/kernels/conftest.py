import pytest

from torch_npu._kernels.calls import Call


@pytest.fixture
def called(monkeypatch):
    """The routines that ran outside a plan."""
    names, run = [], Call.run
    monkeypatch.setattr(Call, "run", lambda c: names.append(c.routine.name) or run(c))
    return names
