"""The entry points of `npu-emulator` and `npu-smi`.

They live outside the package, because importing `torch_npu` reads the settings and compiles the
device. The command must be able to change the first, and to explain why the second fails.
"""

import importlib.util
import sys


def _run(module: str) -> int:
    spec = importlib.util.find_spec("torch_npu")
    assert spec is not None
    sys.modules["torch_npu"] = importlib.util.module_from_spec(spec)  # without running __init__
    return importlib.import_module(module).main()


def main() -> int:
    return _run("torch_npu.emulator._cli")


def npu_smi() -> int:
    return _run("torch_npu._stand_ins.npu_smi")


if __name__ == "__main__":
    sys.exit(main())
