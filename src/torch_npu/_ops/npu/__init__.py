"""The vendor's operators, by subject. Each module here registers its own when it is imported."""

import importlib
import pkgutil


def register() -> None:
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
