"""Decorators that skip a test. They look at the device when the test runs, not on import."""

import functools
import unittest
from collections.abc import Callable, Container
from typing import Any

import torch

import torch_npu
from torch_npu._chips.cann import version_key


class SupportedDevices:
    """Run only on the given chip families, such as ``["Ascend910B", "Ascend950"]``."""

    def __init__(self, supported_devices: Container[str]) -> None:
        self.supported_devices = supported_devices

    def __call__(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return _guard(fn, self._check)

    def _check(self) -> None:
        family = _chip_family(torch_npu.npu.get_device_name(0))
        if family not in self.supported_devices:
            raise unittest.SkipTest(f"needs one of {self.supported_devices}, not {family}")


class SkipIfNotGteCANNVersion:
    """Run only where ``module`` of CANN is at ``base_version`` or later."""

    def __init__(self, base_version: str, module: str = "CANN") -> None:
        self.base_version = base_version
        self.module = module

    def __call__(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return _guard(fn, self._check)

    def _check(self) -> None:
        version = torch_npu.npu.utils.get_cann_version(module=self.module)
        if version_key(version) < version_key(self.base_version):
            raise unittest.SkipTest(f"needs {self.module} {self.base_version}, not {version}")


class SkipIfNoLapack:
    """Run only where PyTorch was built with LAPACK."""

    def __call__(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return unittest.skipUnless(torch._C.has_lapack, "needs a PyTorch built with LAPACK")(fn)


class SkipIfNotRegistered:
    """Skip a test that needs a Caffe2 operator. No supported PyTorch has Caffe2."""

    def __call__(self, message: str) -> Callable[..., Any]:
        return unittest.skip(f"{message} (PyTorch has no Caffe2 operators)")


def _guard(test: Any, check: Callable[[], None]) -> Any:
    """Call ``check`` before a test function, or before a test class is set up."""
    if isinstance(test, type) and issubclass(test, unittest.TestCase):
        set_up: Any = test.setUpClass
        test.setUpClass = classmethod(_guard(set_up.__func__, check))  # type: ignore[method-assign,assignment]
        return test

    @functools.wraps(test)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        check()
        return test(*args, **kwargs)

    return guarded


def _chip_family(name: str) -> str:
    """Drop the model from a chip's name: Ascend910B3 is an Ascend910B."""
    if name.startswith("Ascend950"):
        return "Ascend950"
    return name[: 12 if name.startswith("Ascend910_") else 10]
