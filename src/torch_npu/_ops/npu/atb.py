"""What the operators of the vendor's ATB library share."""

import re
from collections.abc import Callable
from typing import Any

from torch_npu._chips.catalogue import Family
from torch_npu._ops.define import operator
from torch_npu._ops.define.binding import Function


def top_level_operator(
    schema: str, chips: Family, **options: Any
) -> Callable[[Function], Function]:
    """An ATB operator that the vendor exports from `torch_npu` itself.

    Its sequences' lengths may stay on the CPU.
    """
    name = schema.partition("(")[0]
    lengths = re.findall(r"Tensor (context_lens|seq_len)\b", schema)
    return operator(f"atb::{schema}", chips, exported_as=[name], host_arguments=lengths, **options)
