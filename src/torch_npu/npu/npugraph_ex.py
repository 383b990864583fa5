"""`torch.npu.npugraph_ex`: the public part of the package `npugraph_ex`. It loads on first use."""

import sys

from npugraph_ex import compile_fx, inference, register_replacement, scope

__all__ = ["compile_fx", "register_replacement"]

for _name in __name__, "torch.npu.npugraph_ex":
    sys.modules[_name] = sys.modules[__name__]
    sys.modules.update({f"{_name}.inference": inference, f"{_name}.scope": scope})
