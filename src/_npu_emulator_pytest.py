"""The pytest plugin. Every pytest run loads it, so it imports torch only when asked to work."""

import os
import sys
from typing import Any

import pytest

_DTYPES = ("float32", "float16", "bfloat16")
_FORMATS = ("ND", "NC1HWC0", "FRACTAL_Z", "FRACTAL_NZ")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("npu-emulator")
    group.addoption("--npu-chip", metavar="NAME", help="the Ascend chip to emulate")
    group.addoption(
        "--npu-check", action="store_true", help="fail tests that would go wrong on the chip"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may import torch, which settles the chip."""
    chip = early_config.known_args_namespace.npu_chip
    if chip is None or chip == os.environ.get("NPU_EMULATOR_CHIP"):
        return
    if "torch_npu" in sys.modules:
        raise pytest.UsageError(
            "--npu-chip comes too late: another plugin has imported torch already. "
            "Set NPU_EMULATOR_CHIP instead."
        )
    os.environ["NPU_EMULATOR_CHIP"] = chip


def pytest_configure(config: pytest.Config) -> None:
    if config.option.npu_chip is None and not config.option.npu_check:
        return
    try:
        import torch_npu  # noqa: F401
    except (ImportError, RuntimeError, ValueError) as error:
        raise pytest.UsageError(f"torch-npu-emulator could not start: {error}") from error
    if config.option.npu_check:
        from torch_npu.emulator.check._pytest import CheckEachTest

        config.pluginmanager.register(CheckEachTest())


@pytest.fixture(params=_DTYPES)
def npu_dtype(request: pytest.FixtureRequest) -> Any:
    """Runs the test once for each floating dtype that the chip has."""
    import torch

    import torch_npu

    if request.param == "bfloat16" and not torch_npu.npu.is_bf16_supported():
        pytest.skip("this chip has no bfloat16")
    return getattr(torch, request.param)


@pytest.fixture(params=_FORMATS)
def npu_format(request: pytest.FixtureRequest) -> Any:
    """Runs the test once for each storage format that holds tensors of 2 to 4 dimensions."""
    import torch_npu

    return torch_npu.Format[request.param]
