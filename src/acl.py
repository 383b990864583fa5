"""`import acl` gives the emulator's stand-in. A real toolkit's comes first, on PYTHONPATH."""

import sys

from torch_npu._stand_ins import acl

sys.modules.update({"acl": acl, "acl.rt": acl.rt})
