"""Combining the attention of the same queries to separate sets of keys."""

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.attention import sequence as core


@operator(
    "npu_attention_update(Tensor[] lse, Tensor[] local_out, int update_type) -> (Tensor, Tensor)"
)
def attention_update(
    lse: list[Tensor], local_out: list[Tensor], update_type: int
) -> tuple[Tensor, Tensor | None]:
    checks.require_choice("update_type", update_type, (0, 1))
    checks.require(
        len(lse) == len(local_out) > 0,
        f"lse has {len(lse)} tensors and local_out {len(local_out)}, but they must pair up.",
    )
    first = local_out[0]
    checks.require_rank("local_out[0]", first, 2)
    for i, (logs, part) in enumerate(zip(lse, local_out, strict=True)):
        checks.require_shape(f"local_out[{i}]", part, first.shape)
        checks.require_shape(f"lse[{i}]", logs, first.shape[:1])
        checks.limit_same_dtype(checks.FLOATS, **{"local_out[0]": first, f"local_out[{i}]": part})
        checks.limit_dtype([torch.float32], **{f"lse[{i}]": logs})
    checks.limit_range("the length of lse", len(lse), 1, 16)
    checks.limit_range("the last size of local_out", first.shape[1], 8, 512)
    checks.limit_multiple("the last size of local_out", first.shape[1], 8)
    # The attention operators mark a query that saw no key with +inf.
    result, logs = core.merge(local_out, [t.masked_fill(t == torch.inf, -torch.inf) for t in lse])
    return result.to(first.dtype), logs if update_type == 1 else None
