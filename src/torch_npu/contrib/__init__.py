"""Modules and functions that the vendor offers on top of its operators."""

from torch_npu.contrib import function, module
from torch_npu.contrib.function import *  # noqa: F403
from torch_npu.contrib.module import *  # noqa: F403

__all__ = [*function.__all__, *module.__all__]
