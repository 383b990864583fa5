"""`python -m torch_npu.emulator` is `npu-emulator`, for launchers that want a module."""

import sys

from torch_npu.emulator._cli import main

sys.exit(main())
