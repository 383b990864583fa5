"""The vendor's entry points to `torch.compile`."""

import sys as _sys

from torch_npu.dynamo import torchair

__all__ = ["torchair"]

_sys.modules.setdefault("torchair", torchair)
