"""Builds the C++ core against the installed torch."""

import contextlib
import ctypes
import os
import platform
import shutil
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import torch

from torch_npu import _versions
from torch_npu._build.cache import BuildError, cache_folder, cached, digest
from torch_npu._build.compiler import chosen_compiler, find_compiler, run_compiler

_SOURCES = Path(__file__).parent.parent / "_core"
PREBUILT = _SOURCES / "prebuilt"
_TORCH = Path(torch.__file__).parent
# conda keeps torch's libraries in its prefix, with links to them here. The headers lie beside them.
_TORCH_HEADERS = [_TORCH / "include", (_TORCH / "lib/libc10.so").resolve().parent.parent / "include"]
_PYBIND11 = [file for folder in _TORCH_HEADERS for file in folder.glob("pybind11/detail/common.h")]
_FLAGS = [
    "-std=c++20",
    "-fPIC",
    "-fvisibility=hidden",
    "-fvisibility-inlines-hidden",  # with the next, calls into PyTorch's headers stay direct
    "-fno-plt",
    # In so large a unit, GCC would stop inlining the bridge's small helpers. Clang ignores these.
    "--param=inline-unit-growth=400",
    "--param=max-inline-insns-auto=80",
    "--param=max-inline-insns-single=200",
    "-DNDEBUG",
    f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
    *_versions.binding_flags(),
    f"-DNPU_PYBIND11={digest(*_PYBIND11)}",  # for the cache's key: conda updates it apart from torch
]


def core_library() -> Path:
    """The wheel's core for this torch, if it has one that loads here, or else our own build."""
    key = _key()
    if len(chosen_compiler()) < 2:  # flags in CXX, such as a sanitiser's, ask for a build
        with contextlib.suppress(OSError):  # there is none, or it needs a newer C library
            return Path(ctypes.CDLL(str(PREBUILT / f"{key}.so"))._name)
    return cached(f"core/{digest(key, chosen_compiler(), platform.libc_ver())}.so", _build)


def export(folder: str) -> None:
    """Copy the core into a folder of those that a wheel will carry."""
    os.makedirs(folder, exist_ok=True)
    shutil.copyfile(core_library(), Path(folder, f"{_key()}.so"))


def _key() -> str:
    return digest(
        *sorted([*_SOURCES.glob("*/*.cpp"), *_SOURCES.glob("*/*.h")]),
        Path(__file__),
        _FLAGS,
        str(torch.__version__),
        torch.version.git_version,
        sysconfig.get_config_var("SOABI"),
    )


def _build(library: Path) -> None:
    compiler = find_compiler()[0]
    python_headers = Path(sysconfig.get_path("include"))
    if not (python_headers / "Python.h").exists():
        raise BuildError(
            f"torch-npu-emulator needs Python's C headers, but {python_headers} has no Python.h. "
            "Install them (`apt install python3-dev` or `dnf install python3-devel`)."
        )
    _say(
        f"compiling the npu device for torch {torch.__version__} with {compiler}. "
        f"This takes about a minute, once; the result is kept in {cache_folder()}."
    )
    started = time.monotonic()

    # PyTorch's headers take most of the time, so each of two cores reads them only once.
    includes = ["-iquote", _SOURCES, *(f"-isystem{f}" for f in [*_TORCH_HEADERS, python_headers])]

    def compile_unit(folders: list[str], optimisation: str) -> Path:
        unit, output = (library.with_name(folders[0] + suffix) for suffix in (".cpp", ".o"))
        sources = sorted(path for folder in folders for path in _SOURCES.glob(f"{folder}/*.cpp"))
        unit.write_text("".join(f'#include "{path.relative_to(_SOURCES)}"\n' for path in sources))
        run_compiler(*_FLAGS, optimisation, *map(str, includes), "-c", unit, "-o", output)
        return output

    with ThreadPoolExecutor() as pool:
        units = [(["runtime", "bridge"], "-O2"), (["python"], "-O1")]
        jobs = [pool.submit(compile_unit, *unit) for unit in units]
        while waiting := wait(jobs, timeout=15).not_done:
            done, seconds = len(jobs) - len(waiting), time.monotonic() - started
            _say(f"{done} of {len(jobs)} parts compiled after {seconds:.0f} s.")
    objects = [job.result() for job in jobs]
    torch_libraries = ["-lc10", "-ltorch_cpu", "-ltorch_python"]
    run_compiler("-shared", *objects, "-L", _TORCH / "lib", *torch_libraries, "-ldl", "-o", library)
    _say(f"compiled in {time.monotonic() - started:.0f} s.")


def _say(message: str) -> None:
    print(f"torch-npu-emulator: {message}", file=sys.stderr, flush=True)
