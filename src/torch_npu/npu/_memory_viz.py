"""The plots of a memory snapshot. Ours have PyTorch's form, so they are PyTorch's functions."""

from typing import Any

from torch.cuda import _memory_viz


def __getattr__(name: str) -> Any:
    return getattr(_memory_viz, name)
