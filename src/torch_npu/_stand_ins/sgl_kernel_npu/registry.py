"""`sgl_kernel_npu.operators.utils.registry`, which SGLang asks whether the chip has a function."""

from collections.abc import Callable
from typing import Any

__all__ = ["UnsupportedGenerationError", "get_impl"]
SUPPORTED: set[Callable[..., Any]] = set()


class UnsupportedGenerationError(RuntimeError):
    pass


def get_impl(function: Callable[..., Any], choice: str) -> Callable[..., Any]:
    if choice != "auto" or function not in SUPPORTED:
        raise UnsupportedGenerationError(f"There is no stand-in for the {choice} implementation.")
    return function
