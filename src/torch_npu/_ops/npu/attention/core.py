"""Attention and its gradients, a block of scores at a time, so memory is linear in the length.

Tensors are (batch, head, position, width). Keys and values may have fewer heads. Operands may have
any dtype, and results are wide. The usual calls run on a kernel of our own, and the rest on
PyTorch's operators.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu._kernels import calls
from torch_npu._kernels.attention import Problem
from torch_npu._kernels.calls import Strided
from torch_npu._ops.define import wide

UNLIMITED = 1 << 40
_LOWEST = torch.finfo(torch.float32).min
_SCORES_FOR_A_THREAD = 1 << 19
_LOG2_E = math.log2(math.e)


class Block(NamedTuple):
    batches: slice
    heads: slice
    rows: slice
    columns: slice

    def of(self, tensor: Tensor) -> Tensor:
        """This block's part of a tensor that broadcasts against all the scores."""
        parts = zip(self, tensor.shape, strict=True)
        return tensor[tuple(slice(None) if size == 1 else part for part, size in parts)]

    def positions(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The numbers of the rows, as a column vector, and those of the columns."""
        rows, columns = (torch.arange(part.start, part.stop, device=device) for part in self[2:])
        return rows[:, None], columns


_Keys = tuple[slice, slice, slice]  # where a block's keys and values lie
Term = Callable[[Block], Tensor]  # gives what broadcasts against a block's scores


@dataclass(frozen=True)
class Table:
    """A term that is stored whole."""

    tensor: Tensor

    def __call__(self, block: Block) -> Tensor:
        return block.of(self.tensor)


class Pattern(NamedTuple):
    """All that shapes the probabilities, apart from the queries and keys.

    Row i sees the columns from `i - before` to `i + after`, and those below `prefix`, unless they
    are `hidden`.
    """

    scale: float = 1.0
    before: int = UNLIMITED
    after: int = UNLIMITED
    prefix: int = 0
    hidden: Term | None = None
    bias: Term | None = None  # added after scaling
    add_bias_gradient: Callable[[Block, Tensor], None] | None = None
    dropout: Term | None = None  # a factor for each probability
    sink: Tensor | None = None  # a score for each head, which attends to nothing


class Result(NamedTuple):
    """`maximum` is a row's largest score, and `total` the sum of `exp(score - maximum)`.

    Both have a last size of 1. A row that sees nothing has zeros, the lowest float32 and 1.
    """

    out: Tensor
    maximum: Tensor
    total: Tensor

    @classmethod
    def from_log_total(cls, out: Tensor, log_total: Tensor) -> "Result":
        """As good as the true statistics for `merge` and `backward`."""
        return cls(out, log_total, torch.ones_like(log_total))

    def log_total(self, unseen: float = -math.inf) -> Tensor:
        """The log-sum-exp of each row's scores, or `unseen` if there are none."""
        return (self.maximum + self.total.log()).masked_fill_(self.maximum <= _LOWEST, unseen)


def forward(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern) -> Result:
    if (problem := _for_kernel(q, k, v, pattern)) and (result := _run_forward(problem, q)):
        return result
    q, k, v = _widened(q, k, v)
    blocks, (batches, heads, rows, _) = list(_blocks(q, k, pattern)), q.shape
    if blocks and blocks[0][0][:3] == (slice(0, batches), slice(0, heads), slice(0, rows)):
        return _attend(q, k, v, *blocks[0], pattern)  # spares a decoding step the copies
    maximum = q.new_full((batches, heads, rows, 1), _LOWEST)
    if pattern.sink is not None:
        maximum[:] = pattern.sink[:, None, None]
    whole = Result(q.new_zeros(batches, heads, rows, v.shape[3]), maximum, torch.ones_like(maximum))
    for block, keys in blocks:
        for target, part in zip(whole, _attend(q, k, v, block, keys, pattern), strict=True):
            target[block[:3]] = part
    return whole


def _attend(q: Tensor, k: Tensor, v: Tensor, block: Block, keys: _Keys, pattern: Pattern) -> Result:
    scores = _scores(q[block[:3]], k[keys], block, pattern)
    maximum = scores.amax(-1, keepdim=True).clamp_(min=_LOWEST)
    sink = None if pattern.sink is None else pattern.sink[block.heads, None, None].to(q.dtype)
    maximum = maximum if sink is None else maximum.maximum(sink)
    total = _exp_(scores.sub_(maximum)).sum(-1, keepdim=True)
    if sink is not None:
        total += (sink - maximum).exp()
    if pattern.dropout:
        scores *= pattern.dropout(block)
    return Result(_times(scores, v[keys]).div_(total.clamp_(min=1)), maximum, total)


def merge(results: Sequence[Result]) -> Result:
    """Combine the attention of the same queries to separate sets of keys.

    Only the last dimension is special, and the statistics may be repeated along it.
    """
    maximum = functools.reduce(torch.maximum, (wide(result.maximum) for result in results))
    parts = [r.total * (r.maximum - maximum.clamp(min=_LOWEST)).exp() for r in results]
    total = sum(parts[1:], parts[0])
    # A part that saw no key may hold anything, NaN included.
    outs = [
        ((part / total)[..., :1] * wide(result.out)).masked_fill_(part[..., :1] == 0, 0)
        for part, result in zip(parts, results, strict=True)
    ]
    return Result(sum(outs[1:], outs[0]), maximum, total)


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, pattern: Pattern
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v. `result` may be that of more keys than these, as in a ring."""
    problem = _for_kernel(q, k, v, pattern) if dout.dtype == q.dtype else None
    if problem and (gradients := _run_backward(problem, dout, result)):
        return gradients
    q, k, v, dout, *saved = _widened(q, k, v, dout, *result)
    result = Result(*saved)
    dq, dk, dv = (tensor.new_zeros(tensor.shape) for tensor in (q, k, v))
    expected = (dout * result.out).sum(-1, keepdim=True)
    for block, keys in _blocks(q, k, pattern):
        rows, kv_heads = block[:3], k[keys].shape[1]
        scores = _scores(q[rows], k[keys], block, pattern)
        probabilities = kept = _exp_(scores.sub_(result.maximum[rows])).div_(result.total[rows])
        dscores = _times(dout[rows], v[keys].mT)
        if pattern.dropout:
            factors = pattern.dropout(block)
            kept = probabilities * factors
            dscores *= factors
        dscores.sub_(expected[rows]).mul_(probabilities)
        if pattern.add_bias_gradient:
            pattern.add_bias_gradient(block, dscores)
        dq[rows] = _times(dscores, k[keys])
        dk[keys] += _stacked(dscores, kv_heads).mT @ _stacked(q[rows], kv_heads)
        dv[keys] += _stacked(kept, kv_heads).mT @ _stacked(dout[rows], kv_heads)
    return dq.mul_(pattern.scale), dk.mul_(pattern.scale), dv


def probabilities(q: Tensor, k: Tensor, pattern: Pattern) -> Iterator[tuple[slice, Tensor]]:
    """The softmax for all keys, a group of rows at a time. It leaves out any sink and dropout."""
    q, k = _widened(q, k)
    batches, heads, columns = (slice(0, size) for size in (*q.shape[:2], k.shape[2]))
    for rows in row_slices(q.shape[2], q.shape[0] * q.shape[1] * k.shape[2]):
        scores = _scores(q[:, :, rows], k, Block(batches, heads, rows, columns), pattern)
        yield rows, scores.softmax(-1).masked_fill_(scores == -math.inf, 0)


def slices(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def row_slices(rows: int, scores_per_row: int) -> list[slice]:
    """Groups of rows whose scores take about 16 MB."""
    return slices(rows, max((1 << 22) // max(scores_per_row, 1), 1))


def sink_gradient(dout: Tensor, result: Result, sink: Tensor) -> Tensor:
    share = (sink[:, None, None] - result.maximum).exp() / result.total
    return -(share * wide(dout) * result.out).sum((0, 2, 3))


def _widened(q: Tensor, *others: Tensor) -> list[Tensor]:
    q = wide(q)
    return [q, *(tensor.to(q.dtype) for tensor in others)]


def _for_kernel(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern) -> Problem | None:
    """None for a call that only the blocks of PyTorch's operators can serve."""
    term = pattern.hidden
    if (
        not all(map(calls.can_address, (q, k, v)))
        or not (term is None or (isinstance(term, Table) and calls.can_address(term.tensor)))
        or (pattern.dropout or pattern.bias or pattern.prefix)
        or pattern.sink is not None
    ):
        return None
    mask = Strided.of(term.tensor) if term else None
    operands = Strided.of(q), Strided.of(k), Strided.of(v)
    problem = Problem(*operands, mask, pattern.scale, pattern.before, pattern.after)
    return problem if problem.suits() else None


def _run_forward(problem: Problem, q: Tensor) -> Result | None:
    widths = problem.value.sizes[3], 1, 1
    result = Result(*(q.new_empty(*q.shape[:3], n, dtype=torch.float32) for n in widths))
    if not problem.forward(*map(Strided.of, result)).run():
        return None
    result.total.clamp_(min=1)
    return result


def _run_backward(
    problem: Problem, dout: Tensor, result: Result
) -> tuple[Tensor, Tensor, Tensor] | None:
    dout, out = (x if x.stride(3) == 1 else x.contiguous() for x in (dout, result.out))
    saved = out, result.maximum.float(), result.total.float()
    if out.dtype not in (dout.dtype, torch.float32) or not all(
        map(calls.can_address, (dout, *saved))
    ):
        return None
    sources = problem.key, problem.value
    dq, *sums = (
        dout.new_empty(shape, dtype=torch.float32)
        for shape in (problem.query.sizes, *map(problem.sums_shape, sources))
    )
    if not problem.backward(
        Strided.of(dout), [*map(Strided.of, saved)], Strided.of(dq), *sums
    ).run():
        return None
    dk, dv = (
        whole[..., : x.sizes[2], : x.sizes[3]] for whole, x in zip(sums, sources, strict=True)
    )
    return (dq, dk.sum(2), dv.sum(2)) if problem.parts > 1 else (dq, dk[:, :, 0], dv[:, :, 0])


def _blocks(q: Tensor, k: Tensor, pattern: Pattern) -> Iterator[tuple[Block, _Keys]]:
    """Each block holds all that its rows can see. It comes with the index of its keys."""
    (batches, kv_heads, columns), rows = k.shape[:3], q.shape[2]
    if not q.numel() * k.numel():
        return
    group = q.shape[1] // kv_heads
    scores = torch.get_num_threads() * _SCORES_FOR_A_THREAD if q.is_cpu else 1 << 25
    budget = scores // (group * columns)
    row_step = min(rows, max(budget, 16), 128 if q.is_cpu else 1024)
    head_step = min(kv_heads, max(budget // row_step, 1))
    batch_step = max(budget // (row_step * kv_heads), 1)
    for batch, head, row in itertools.product(
        slices(batches, batch_step), slices(kv_heads, head_step), slices(rows, row_step)
    ):
        first = 0 if pattern.prefix else max(row.start - pattern.before, 0)
        seen = slice(first, min(max(row.stop + pattern.after, pattern.prefix), columns))
        if seen.start < seen.stop:
            heads = slice(head.start * group, head.stop * group)
            yield Block(batch, heads, row, seen), (batch, head, seen)


def _scores(q: Tensor, k: Tensor, block: Block, pattern: Pattern) -> Tensor:
    scores = _times(q * pattern.scale, k.mT)
    if pattern.bias:
        scores += pattern.bias(block)
    if pattern.hidden:
        scores.masked_fill_(pattern.hidden(block), -math.inf)
    # Only the columns at either end can lie outside the band.
    first, end = block.columns.start, block.columns.stop
    for edge in (
        slice(first, min(block.rows.stop - 1 - pattern.before, end)),
        slice(max(block.rows.start + 1 + pattern.after, first), end),
    ):
        if edge.start < edge.stop:
            i, j = block._replace(columns=edge).positions(q.device)
            outside = ((j < i - pattern.before) | (j > i + pattern.after)) & (j >= pattern.prefix)
            scores[..., edge.start - first : edge.stop - first].masked_fill_(outside, -math.inf)
    return scores


def _exp_(x: Tensor) -> Tensor:
    """In base 2, which is faster."""
    return x.mul_(_LOG2_E).exp2_()


def _stacked(x: Tensor, kv_heads: int) -> Tensor:
    """The rows of all the heads in a group, one after another."""
    return x.reshape(x.shape[0], kv_heads, -1, x.shape[3])


def _times(x: Tensor, shared: Tensor) -> Tensor:
    return (_stacked(x, shared.shape[1]) @ shared).view(*x.shape[:3], shared.shape[3])
