"""The mean of long rows, as in a norm that is written out. ATen takes five operators for it."""

import torch

from torch_npu._kernels.geometry import Operand, dense_strides
from torch_npu._kernels.plan import Plan, Results
from torch_npu._kernels.tracing import Value, row_sum
from torch_npu._ops.planning import plans, share_a_float_type

_SHORTEST_ROW = 256
_LONGEST_ROW = 1 << 15  # threads share out whole rows


def _mean(x: Value, count: Value) -> Value:
    return row_sum(x) / count


@plans("mean.dim", smallest=_SHORTEST_ROW)
def _plan(
    plan: Plan, x: Operand, dims: list[int] | None, keeps: bool, dtype: int | None
) -> Results:
    if not (
        share_a_float_type(x)
        and dtype is None
        and dims in ([-1], [len(x.sizes) - 1])
        and _SHORTEST_ROW <= x.sizes[-1] <= _LONGEST_ROW
        and x.strides == dense_strides(x.sizes)
    ):
        return None
    out = plan.empty((*x.sizes[:-1], *[1] * keeps), x.dtype)
    column = out if keeps else out.unsqueeze(len(out.sizes))
    count = plan.scalar(x.sizes[-1], torch.float32)
    return out if plan.map_rows(_mean, [x, count], [column]) else None
