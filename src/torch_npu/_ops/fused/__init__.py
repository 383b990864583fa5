"""The vendor's fused operators. Each module here registers its own when it is imported."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

from torch_npu._ops.fused import registry


def register() -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")


def exports() -> dict[str, Callable[..., Any]]:
    """What belongs at the top level of `torch_npu`, by name."""
    return registry.exports()
