"""The vendor's entry points to `torch.compile`: the packages `torchair` and `npugraph_ex`."""

import importlib as _importlib
from types import ModuleType as _ModuleType

__all__ = ["npugraph_ex", "torchair"]


def __getattr__(name: str) -> _ModuleType:
    if name in __all__:
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
