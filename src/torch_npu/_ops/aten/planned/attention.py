"""PyTorch's flash attention for the CPU, on the kernels of the vendor's attention operators."""

import functools
import operator

import torch

from torch_npu._kernels.attention import Problem, is_dense
from torch_npu._kernels.calls import Strided
from torch_npu._kernels.copy import same
from torch_npu._kernels.elementary import log
from torch_npu._kernels.geometry import Operand, dense_strides
from torch_npu._kernels.plan import Plan, Results
from torch_npu._kernels.tracing import Value, where
from torch_npu._ops.bridge import engine_operators
from torch_npu._ops.planning import plans

_FORWARD = "_scaled_dot_product_flash_attention_for_cpu"
_NAMES = (_FORWARD, f"{_FORWARD}_backward") if _FORWARD in engine_operators() else ()
_SMALLEST = 1 << 12  # elements


def _log_total(maximum: Value, total: Value) -> Value:
    """As in ATen, it is 0 for a query that sees nothing."""
    return where(total > 0.0, maximum + log(total), total)


def _sum(*parts: Value) -> Value:
    return functools.reduce(operator.add, parts)


def _problem(
    operands: tuple[Operand, Operand, Operand], dropout: float, is_causal: bool,
    mask: Operand | None, scale: float | None,
) -> Problem | None:  # fmt: skip
    query, key, value = operands
    if dropout or any(len(x.sizes) != 4 for x in operands) or query.sizes[3] != value.sizes[3]:
        return None
    if mask and (len(mask.sizes) not in (2, 4) or mask.dtype not in (query.dtype, torch.float32)):
        return None
    return Problem(
        Strided.of(query), Strided.of(key), Strided.of(value),
        Strided.of(mask.unsqueeze(0, 4 - len(mask.sizes))) if mask else None,
        query.sizes[3] ** -0.5 if scale is None else scale,
        query.sizes[2], 0 if is_causal else key.sizes[2],
    )  # fmt: skip


def _by_token(plan: Plan, shape: tuple[int, ...], dtype: torch.dtype) -> Operand:
    """With the tokens outside the heads, as ATen has it."""
    return plan.empty_strided(shape, dense_strides(shape, [0, 2, 1, 3][: len(shape)]), dtype)


@plans(*_NAMES[:1], smallest=_SMALLEST)
def _plan(
    plan: Plan, query: Operand, key: Operand, value: Operand, dropout: float, is_causal: bool,
    mask: Operand | None, scale: float | None,
) -> Results:  # fmt: skip
    problem = _problem((query, key, value), dropout, is_causal, mask, scale)
    if not problem or not ((decodes := problem.suits_decoding()) or problem.suits()):
        return None
    out = plan.empty(query.sizes, query.dtype, query)
    log_total = _by_token(plan, query.sizes[:3], torch.float32)
    if not is_dense(Strided.of(out)):
        return None
    if decodes:
        plan.call(problem.decode(Strided.of(out), Strided.of(log_total)))
        return out, log_total
    maximum, total = (_by_token(plan, query.sizes[:3], torch.float32) for _ in range(2))
    plan.call(problem.forward(*map(Strided.of, (out, maximum, total))))
    plan.map(_log_total, [maximum, total], [log_total])
    return out, log_total


@plans(*_NAMES[1:], smallest=_SMALLEST)
def _plan_backward(
    plan: Plan, seed: Operand, query: Operand, key: Operand, value: Operand, out: Operand,
    log_total: Operand, dropout: float, is_causal: bool, mask: Operand | None, scale: float | None,
) -> Results:  # fmt: skip
    if not (
        (problem := _problem((query, key, value), dropout, is_causal, mask, scale))
        and problem.suits()
        and all((x.sizes, x.dtype) == (query.sizes, query.dtype) for x in (seed, out))
        and (log_total.sizes, log_total.dtype) == (query.sizes[:3], torch.float32)
        and is_dense(Strided.of(out))
    ):
        return None
    if not is_dense(Strided.of(seed)):
        given, seed = seed, plan.empty(seed.sizes, seed.dtype)
        plan.map(same, [given], [seed])
    results = [_by_token(plan, x.sizes, x.dtype) for x in (query, key, value)]
    sums = [plan.empty(problem.sums_shape(x), torch.float32) for x in (problem.key, problem.value)]
    saved = Strided.of(out), Strided.of(log_total), Strided.of(plan.constant([1.0]))
    plan.call(problem.backward(Strided.of(seed), saved, Strided.of(results[0]), *sums))
    for whole, result in zip(sums, results[1:], strict=True):
        parts = (whole.select(2, i) for i in range(problem.parts))
        plan.map(_sum, [part.view(result.sizes, part.strides) for part in parts], [result])
    return tuple(results)
