"""The entry point that `import torch` calls.

It lives outside the package, because an exception here would break `import torch` itself. An
explicit `import torch_npu` raises the same error instead of warning.
"""

import importlib
import sys
import warnings


def load() -> None:
    try:
        importlib.import_module("torch_npu")
    except Exception as error:
        message = f"torch-npu-emulator could not start, so there is no npu device: {error}"
        try:
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        except RuntimeWarning:  # warnings are errors in this process
            print(message, file=sys.stderr)
