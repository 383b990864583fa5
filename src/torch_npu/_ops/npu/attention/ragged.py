"""Attention over sequences that each have a pattern of their own. Tensors are viewed by head."""

from collections.abc import Iterable

import torch
from torch import Tensor

from torch_npu._ops.define import checks, wide_dtype
from torch_npu._ops.npu.attention import core
from torch_npu._ops.npu.attention.layouts import Span

Operands = tuple[Tensor, Tensor, Tensor]
Keyed = Iterable[tuple[Span, Tensor, Tensor, core.Pattern]]  # with each one's keys and values
Parts = Iterable[tuple[Span, core.Pattern]]  # not read while shapes are inferred


def forward(q: Tensor, k: Tensor, v: Tensor, parts: Parts) -> core.Result:
    """`out` has the query's dtype. All three results are zero outside the spans."""
    sequences = ((span, span.keys(k), span.keys(v), pattern) for span, pattern in parts)
    return each(q, sequences, v.shape[3], q.dtype)


def each(q: Tensor, sequences: Keyed, width: int, dtype: torch.dtype) -> core.Result:
    """`forward` for sequences that bring their own keys and values, as from a paged cache."""
    statistics = (q.new_zeros(*q.shape[:3], 1, dtype=wide_dtype(q)) for _ in range(2))
    whole = core.Result(q.new_zeros(*q.shape[:3], width, dtype=dtype), *statistics)
    for span, k, v, pattern in sequences if checks.has_values(q) else ():
        for target, part in zip(whole, core.forward(span.queries(q), k, v, pattern), strict=True):
            target[span.batches, :, span.rows] = part
    return whole


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, whole: core.Result, parts: Parts,
    dsink: Tensor | None = None,
) -> list[Tensor]:  # fmt: skip
    """The gradients of q, k and v, in their dtypes. That of a sink is added to `dsink`."""
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    for span, pattern in parts if checks.has_values(q) else ():
        seed, result = span.queries(dout), core.Result(*map(span.queries, whole))
        found = core.backward(seed, span.queries(q), span.keys(k), span.keys(v), result, pattern)
        for grad, part in zip((span.queries(dq), span.keys(dk), span.keys(dv)), found, strict=True):
            grad.copy_(part)
        if dsink is not None and pattern.sink is not None:
            dsink += core.sink_gradient(seed, result, pattern.sink)
    return [dq, dk, dv]
