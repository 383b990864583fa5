"""The entry point of `npu-emulator`.

It lives outside the package, because importing `torch_npu` reads the settings and compiles the
device. The command must be able to change the first, and to explain why the second fails.
"""

import importlib.util
import sys


def main() -> int:
    spec = importlib.util.find_spec("torch_npu")
    assert spec is not None
    sys.modules["torch_npu"] = importlib.util.module_from_spec(spec)  # without running __init__
    from torch_npu.emulator import _cli

    return _cli.main()


if __name__ == "__main__":
    sys.exit(main())
