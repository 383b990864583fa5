"""`index_add_` of rows in half precision. ATen rounds at each addition, and a float32 copy of the
whole table would cost far more than the rows."""

import math

import torch

from torch_npu._kernels.calls import Call, float32_bits, threads_for
from torch_npu._kernels.geometry import Operand, dense_strides
from torch_npu._kernels.plan import DECLINED, Plan, Results
from torch_npu._kernels.routines import Routine, RowAddition
from torch_npu._kernels.tracing import Number
from torch_npu._ops.planning import plans

_WORK_FOR_A_THREAD = 1 << 15


@plans("index_add_")
def _plan(
    plan: Plan, table: Operand, dim: int, indices: Operand, rows: Operand, alpha: Number
) -> Results:
    rank, shape = len(table.sizes), table.sizes[1:]
    if (
        plan.on_gpu
        or not table.dtype == rows.dtype in (torch.float16, torch.bfloat16)
        or indices.dtype not in (torch.int32, torch.int64)
        or not rank
        or dim not in (0, -rank)
        or indices.strides != (1,)
        or rows.sizes != (*indices.sizes, *shape)
        or not table.strides[1:] == rows.strides[1:] == dense_strides(shape)
        or isinstance(alpha, bool)
    ):
        return None
    count, width = indices.sizes[0], math.prod(shape)
    buckets = 2 << count.bit_length()
    words = RowAddition(
        table, rows, indices, plan.zeros([2 * count + buckets], torch.int64), DECLINED, 0, count,
        buckets, table.sizes[0], width, table.strides[0] * 2, rows.strides[0] * 2,
        float32_bits(alpha),
    )  # fmt: skip
    routine = Routine("row_addition", (table.dtype, indices.dtype))
    threads = threads_for(count * width, _WORK_FOR_A_THREAD, count)
    plan.call(Call(routine, words, 1, 1))
    plan.call(Call(routine, words._replace(is_linked=1), count, threads))
    return table
