"""Builds C++ extensions with setuptools."""

from pathlib import Path
from typing import Any

from torch.utils.cpp_extension import CppExtension

PYTORCH_NPU_INSTALL_PATH = str(Path(__file__).resolve().parent.parent)


def NpuExtension(name: str, sources: list[str], *args: Any, **kwargs: Any) -> Any:
    """It reaches the npu through ATen. The vendor's headers and CANN's are absent."""
    return CppExtension(name, sources, *args, **kwargs)
