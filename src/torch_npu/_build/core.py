"""Builds the C++ core against the installed torch."""

import platform
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from torch_npu._build.cache import BuildError, cache_folder, cached, digest
from torch_npu._build.compiler import chosen_compiler, find_compiler, run_compiler

_SOURCES = Path(__file__).parent.parent / "_core"
_TORCH = Path(torch.__file__).parent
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
]


def core_library() -> Path:
    key = digest(
        *sorted([*_SOURCES.glob("*/*.cpp"), *_SOURCES.glob("*/*.h")]),
        Path(__file__),
        _FLAGS,
        chosen_compiler(),
        str(torch.__version__),
        torch.version.git_version,
        sysconfig.get_config_var("SOABI"),
        platform.libc_ver(),
    )
    return cached(f"core/{key}.so", _build)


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
    includes = ["-iquote", _SOURCES, "-isystem", _TORCH / "include", "-isystem", python_headers]

    def compile_unit(folders: list[str], optimisation: str) -> Path:
        unit, output = (library.with_name(folders[0] + suffix) for suffix in (".cpp", ".o"))
        sources = sorted(path for folder in folders for path in _SOURCES.glob(f"{folder}/*.cpp"))
        unit.write_text("".join(f'#include "{path.relative_to(_SOURCES)}"\n' for path in sources))
        run_compiler(*_FLAGS, optimisation, *map(str, includes), "-c", unit, "-o", output)
        return output

    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compile_unit, [["runtime", "bridge"], ["python"]], ["-O2", "-O1"]))
    torch_libraries = ["-lc10", "-ltorch_cpu", "-ltorch_python"]
    run_compiler("-shared", *objects, "-L", _TORCH / "lib", *torch_libraries, "-ldl", "-o", library)
    _say(f"compiled in {time.monotonic() - started:.0f} s.")


def _say(message: str) -> None:
    print(f"torch-npu-emulator: {message}", file=sys.stderr, flush=True)
