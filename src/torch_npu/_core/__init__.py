"""The C++ core, compiled on first use. It appears as `torch_npu._core.native`."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from torch_npu._build.cache import cannot_load
from torch_npu._build.core import core_library
from torch_npu._chips.settings import settings


def _load() -> ModuleType:
    package = Path(__file__).parent.parent
    if (package / "lib" / "libtorch_npu.so").exists():
        raise ImportError(
            f"Huawei's torch-npu and torch-npu-emulator are both installed in {package}, and they "
            "overwrite each other. Uninstall both, then install one in each environment."
        )
    settings()  # report a bad setting before a long build, not after it
    name, library = f"{__name__}.native", core_library()
    loader = importlib.machinery.ExtensionFileLoader(name, str(library))
    try:
        module = importlib.util.module_from_spec(
            importlib.machinery.ModuleSpec(name, loader, origin=str(library))
        )
        loader.exec_module(module)
    except ImportError as error:
        raise cannot_load(library, error) from error
    sys.modules[name] = module
    return module


globals()["native"] = _load()
