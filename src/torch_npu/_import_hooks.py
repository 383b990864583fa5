"""Hooks into imports: code that runs when a module loads, further names, and a reported version."""

import importlib.metadata
import importlib.util
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any


def when_imported(name: str, callback: Callable[[], object]) -> None:
    """Call `callback` once the module `name` has been executed, which may be now."""
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _Watcher(name, callback))


class _Watcher:
    def __init__(self, name: str, callback: Callable[[], object]) -> None:
        self._name, self._callback, self._searching = name, callback, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_call(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve many modules
                    self._name = ""
                    self._callback()

            spec.loader.exec_module = execute_then_call  # type: ignore[method-assign]
        return spec


def also_import_as(package: str, paths: Mapping[ModuleType, str]) -> None:
    """Give each module more names in `package`, separated by spaces.

    The vendor has a module for nearly every class and function, and programs import from those.
    A function of the package keeps its name, even if a module takes the same one.
    """
    for module, names in paths.items():
        for name in names.split():
            sys.modules[f"{package}.{name}"] = module
            vars(sys.modules[package]).setdefault(name, module)


def stand_for(alias: str, package: str) -> None:
    """Make the module `alias`, which is being imported, be `package`, with the same submodules."""
    path = importlib.import_module(package).__path__
    for module in pkgutil.walk_packages(path, f"{package}."):
        importlib.import_module(module.name)
    for name in [name for name in sys.modules if name.partition(".")[0] == package]:
        sys.modules[name.replace(package, alias, 1)] = sys.modules[name]


def report_version(folder: Path, version: str) -> None:
    """Make `importlib.metadata` give `version` for the distribution that `folder` describes."""

    class Distribution(importlib.metadata.PathDistribution):
        def read_text(self, filename: Any) -> str | None:
            text = super().read_text(filename)
            return text and re.sub(r"(?m)^Version: .*", f"Version: {version}", text)

    class Finder:
        def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
            return None

        def find_distributions(self, context: Any = None) -> Iterator[Distribution]:
            name = re.sub(r"[-_.]+", "_", getattr(context, "name", None) or "").lower()
            if name == folder.stem and context.path is sys.path:
                yield Distribution(folder)

    if folder.exists():
        sys.meta_path.insert(0, Finder())
