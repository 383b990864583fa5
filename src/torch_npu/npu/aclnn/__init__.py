"""`torch.npu.aclnn`, the vendor's counterpart of `torch.backends.cudnn`."""

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType

from torch_npu.npu.aclnn.backends import version
from torch_npu.npu.npu_config import conv

__all__ = ["flags", "version"]


@contextlib.contextmanager
def flags(allow_hf32: bool = True) -> Iterator[None]:
    outer, conv.allow_hf32 = conv.allow_hf32, allow_hf32
    try:
        yield
    finally:
        conv.allow_hf32 = outer


class _Module(ModuleType):
    @property
    def allow_hf32(self) -> bool:
        return conv.allow_hf32

    @allow_hf32.setter
    def allow_hf32(self, allowed: bool) -> None:
        conv.allow_hf32 = allowed


sys.modules[__name__].__class__ = _Module
