"""A server's decoding step, with all its sequences at once, on a kernel that reads the pages."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._kernels import attention
from torch_npu._kernels.calls import float32_bits
from torch_npu._kernels.routines import Heads, PagedAttention
from torch_npu._ops.define import checks
from torch_npu._ops.npu.attention import core, layouts
from torch_npu._ops.npu.attention.infer.call import Call

# With more, a matrix product is faster, as it reads each key once for all of a sequence's queries.
_MOST_QUERIES = 16


class Step:
    def __init__(self, seeing: list[tuple[int, int, int]]) -> None:
        """For each query that sees any key: its row, its sequence, and how many keys it sees."""
        self._queries = torch.tensor(seeing, device="cpu")
        self._counts = len(seeing), sum(count for _, _, count in seeing)

    def run(self, call: Call) -> Tensor | None:
        """None for a bad entry in the table, which the general path names."""
        query, key, value, table = call.query.contiguous(), call.key, call.value, call.block_table
        assert table is not None
        out, fault = torch.zeros_like(query), query.new_zeros((), dtype=torch.bool)
        heads, size, itemsize = call.num_heads, query.shape[2], query.itemsize
        q, o = (Heads(x, 0, size * itemsize, heads * size * itemsize) for x in (query, out))
        k, v = (
            Heads(x, x.stride(0) * itemsize, size * itemsize, x.stride(1) * itemsize)
            for x in (key, value)
        )
        words = PagedAttention(
            q, k, v, o, heads, heads // call.kv_heads, size, float32_bits(call.scale), key.shape[1],
            table=table, queries=self._queries, fault=fault, blocks=key.shape[0],
            table_row=table.stride(0) * 4, table_column=table.stride(1) * 4,
        )  # fmt: skip
        has_run = attention.decode(words, query.dtype, *self._counts).run()
        return out if has_run and not fault else None


def may_suit(call: Call) -> bool:
    extras = call.pse_shift, call.query_rope, call.quant_scale2, call.learnable_sink
    return (
        call.input_layout == "TND"
        and call.block_table is not None
        and call.block_table.dtype == torch.int32
        and call.query.is_cpu
        and not call.softmax_lse_flag
        and all(extra is None for extra in extras)
        and call.query.dtype == call.key.dtype == call.value.dtype in checks.HALVES
        and call.key.shape == call.value.shape
        and attention.can_decode(call.size)
        and all(c.dim() == 3 and c.numel() and c.stride(2) == 1 for c in (call.key, call.value))
    )


def plan(
    call: Call, spans: Sequence[layouts.Span], patterns: Sequence[core.Pattern]
) -> Step | None:
    """None unless each query sees a start of its sequence."""
    assert call.block_table is not None
    room = call.block_table.shape[1] * call.block_size
    seeing = []
    for number, (span, pattern) in enumerate(zip(spans, patterns, strict=True)):
        count, length = span.size
        if count > _MOST_QUERIES or length > room:
            return None
        if pattern.hidden or pattern.before < count - 1 or count + pattern.after < length:
            return None
        seen = (min(row + pattern.after + 1, length) for row in range(count))
        seeing += [(span.rows.start + row, number, n) for row, n in enumerate(seen) if n > 0]
    return Step(seeing) if seeing else None
