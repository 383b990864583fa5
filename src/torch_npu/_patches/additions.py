"""Names that the vendor adds to PyTorch, and its function with which frameworks add more."""

import functools
import importlib
import sys
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

import torch


def apply() -> None:
    _add_on_first_use(torch.nn, "DropoutWithByteMask")
    _add_on_first_use(torch.nn.functional, "dropout_with_byte_mask")


def _add_on_first_use(module: ModuleType, added: str) -> None:
    def find(name: str) -> Any:
        if name != added:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("torch_npu.contrib"), name)

    vars(module).setdefault("__getattr__", find)


def apply_patches(monkey_patches: Iterable[Sequence[Any]]) -> None:
    """For each (path, value), set `torch.<path>`, as SGLang does to reach the vendor's profiler.

    A module with `__all__` adds those names to what is there already.
    """
    for path, value in monkey_patches:
        if path == "profiler.ProfilerActivity.CPU":
            continue  # our profiler runs on PyTorch's, which needs its own, and accepts that too
        *parents, name = path.split(".")
        owner = functools.reduce(_child, parents, torch)
        if not isinstance(value, ModuleType):
            setattr(owner, name, value)
        elif hasattr(owner, name) and hasattr(value, "__all__"):
            for exported in value.__all__:
                setattr(getattr(owner, name), exported, getattr(value, exported))
        else:
            _attach(owner, name, value)


def _child(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        _attach(owner, name, ModuleType(f"{owner.__name__}.{name}"))
    return getattr(owner, name)


def _attach(owner: Any, name: str, module: ModuleType) -> None:
    setattr(owner, name, module)
    sys.modules[f"{owner.__name__}.{name}"] = module
