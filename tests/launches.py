import contextlib

from torch_npu._ops.families.planned import launchers


@contextlib.contextmanager
def on_our_kernels(*names):
    before = {name: launchers[name].runs for name in names}
    yield
    assert [name for name in names if launchers[name].runs == before[name]] == []
