import contextlib

import pytest
import torch

from torch_npu._chips.settings import settings
from torch_npu._ops.planning import launchers

cpu_engine_only = pytest.mark.skipif(
    settings().engine != "cpu", reason="these kernels exist for the CPU alone"
)


@contextlib.contextmanager
def on_our_kernels(*names, but_not=()):
    before = {name: launchers[name].runs for name in (*names, *but_not)}
    yield
    assert [name for name in before if launchers[name].runs > before[name]] == list(names)


def assert_same_bits_on_any_threads(results):
    threads = torch.get_num_threads()
    try:
        runs = [torch.set_num_threads(count) or results() for count in (1, 3)]
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(a, b) for a, b in zip(*runs, strict=True))
