import gc
from unittest import mock

import pytest
import torch

from torch_npu import _bootstrap
from torch_npu.npu import npu_config


@pytest.fixture(autouse=True)
def default_options():
    """Options belong to the process, so each test's choices are undone."""
    with mock.patch.dict(npu_config._options):
        yield
    _bootstrap.install_chip_rules()


@pytest.fixture
def clean_device():
    """npu:1, current and with fresh statistics. Other tests leave tensors on npu:0 only."""
    gc.collect()
    with torch.npu.device(1):
        torch.npu.empty_cache()
        torch.npu.reset_peak_memory_stats()
        torch.npu.reset_accumulated_memory_stats()
        assert torch.npu.memory_allocated() == 0
        yield
        torch.npu.set_per_process_memory_fraction(1.0)
