"""The versions that a bug report needs: `python -m torch_npu.utils.collect_env`."""

import os
import sys
import sysconfig
from typing import Any, NamedTuple

from torch.utils import collect_env as _torch_env

from torch_npu._chips.settings import settings
from torch_npu.npu.utils import get_cann_version

__all__ = [
    "SystemEnv",
    "check_directory_path_readable",
    "check_path_owner_consistent",
    "get_cann_version",
    "get_env_info",
    "get_pretty_env_info",
    "get_torch_npu_install_path",
    "get_torch_npu_version",
    "main",
    "pretty_str",
]


class SystemEnv(NamedTuple):
    torch_version: Any
    torch_npu_version: Any
    is_debug_build: Any
    gcc_version: Any
    clang_version: Any
    cmake_version: Any
    os: Any
    libc_version: Any
    python_version: Any
    python_platform: Any
    pip_version: Any
    pip_packages: Any
    conda_packages: Any
    caching_allocator_config: Any
    is_xnnpack_available: Any
    cpu_info: Any
    cann_version: Any


_LABELS = {
    "torch_version": "PyTorch version",
    "torch_npu_version": "Torch-npu version",
    "cann_version": "CANN",
    "os": "OS",
    "gcc_version": "GCC version",
    "cmake_version": "CMake version",
    "is_xnnpack_available": "Is XNNPACK available",
    "cpu_info": "CPU",
}


def get_torch_npu_install_path() -> str:
    """The environment's site-packages folder."""
    return sysconfig.get_path("purelib")


def get_torch_npu_version() -> str:
    return sys.modules["torch_npu"].__version__


def check_path_owner_consistent(path: str) -> None:
    """Despite its name, the vendor's only checks that the path exists."""
    if not os.path.exists(path):
        raise RuntimeError(f"The path does not exist: {path}")


def check_directory_path_readable(path: str) -> None:
    check_path_owner_consistent(path)
    if os.path.islink(path) or not os.access(path, os.R_OK):
        fault = "is a symbolic link" if os.path.islink(path) else "cannot be read"
        raise RuntimeError(f"The path {fault}: {path}")


def get_env_info() -> SystemEnv:
    found = _torch_env.get_env_info()._asdict()
    found |= {"torch_npu_version": get_torch_npu_version(), "cann_version": get_cann_version()}
    return SystemEnv(*map(found.get, SystemEnv._fields))


def pretty_str(envinfo: SystemEnv) -> str:
    lines = []
    for field, value in envinfo._asdict().items():
        text = "Could not collect" if value is None else str(value)
        label = _LABELS.get(field, field.replace("_", " ").capitalize())
        lines.append(f"{label}:" + ("\n" if "\n" in text else " ") + text)
    return "\n".join(lines)


def get_pretty_env_info() -> str:
    return f"{pretty_str(get_env_info())}\nEmulated chip: {settings().chip.name}"


def main() -> None:
    print(get_pretty_env_info())


if __name__ == "__main__":
    main()
