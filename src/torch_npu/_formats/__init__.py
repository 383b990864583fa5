"""Ascend storage formats."""

from torch_npu._formats.layouts import Format

__all__ = ["Format"]
