"""Older paths into the graph engine, which programs import without using them.

SGLang imports `patch_for_hcom_allreduce` to have `all_reduce` traced, which Dynamo does unasked.
"""

import sys
from types import ModuleType

from torchair import ge as ge_apis

__all__ = ["ge_apis"]

sys.modules[f"{__name__}.ge_apis"] = ge_apis
_parent = sys.modules[__name__]
for _name in "ge_converter", "experimental", "patch_for_hcom_allreduce":
    _child = sys.modules[f"{_parent.__name__}.{_name}"] = ModuleType(f"{_parent.__name__}.{_name}")
    setattr(_parent, _name, _child)
    _parent = _child
