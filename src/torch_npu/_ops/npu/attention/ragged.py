"""Attention over sequences that each have a pattern of their own. Tensors are viewed by head."""

from collections.abc import Iterable

from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.precision import wide, wide_dtype
from torch_npu._ops.npu.attention import core
from torch_npu._ops.npu.attention.layouts import Span

Operands = tuple[Tensor, Tensor, Tensor]
Parts = Iterable[tuple[Span, core.Pattern]]  # not read while shapes are inferred


def forward(q: Tensor, k: Tensor, v: Tensor, parts: Parts) -> core.Result:
    """Wide results, which are zero outside the spans."""
    widths = v.shape[3], 1, 1
    whole = core.Result(*(q.new_zeros(*q.shape[:3], n, dtype=wide_dtype(q)) for n in widths))
    for span, pattern in parts if checks.has_values(q) else ():
        result = core.forward(*operands(span, q, k, v), pattern)
        for target, part in zip(whole, result, strict=True):
            span.queries(target).copy_(part)
    return whole


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, whole: core.Result, parts: Parts
) -> list[Tensor]:
    """The gradients of q, k and v, in their dtypes."""
    grads = [tensor.new_zeros(tensor.shape) for tensor in (q, k, v)]
    for span, pattern in parts if checks.has_values(q) else ():
        result = core.Result(*(wide(span.queries(tensor)) for tensor in whole))
        found = core.backward(wide(span.queries(dout)), *operands(span, q, k, v), result, pattern)
        for place, grad, part in zip(
            (span.queries, span.keys, span.keys), grads, found, strict=True
        ):
            place(grad).copy_(part)
    return grads


def operands(span: Span, q: Tensor, k: Tensor, v: Tensor) -> Operands:
    return wide(span.queries(q)), wide(span.keys(k)), wide(span.keys(v))
