"""How one of the vendor's operators is declared. CONTRIBUTING.md has the recipe.

What nearly every operator needs is here. Gradients, forms and twins have their own modules.
"""

from torch_npu._chips.catalogue import A2_A3, A3, ALL_CHIPS
from torch_npu._ops.define.binding import Record
from torch_npu._ops.define.precision import wide, wide_dtype
from torch_npu._ops.define.registry import operator, wrapper

__all__ = ["A2_A3", "A3", "ALL_CHIPS", "Record", "operator", "wide", "wide_dtype", "wrapper"]
