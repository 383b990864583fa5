"""Native sparse attention: compress the keys, rank their blocks, and attend to the best ones.

All tensors are in layout TND.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_npu._ops.define import checks
from torch_npu._ops.define.gradients import Call, Gradient, named
from torch_npu._ops.define.precision import wide, wide_dtype
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.attention import core, layouts, ragged
from torch_npu._ops.npu.attention.fusion.passes import FusionAttention
from torch_npu._ops.npu.attention.layouts import COPIES, Span

QKV = "Tensor query, Tensor key, Tensor value"
COMPRESSION = "int compress_block_size, int compress_stride"
SELECTION = "int select_block_size, int select_block_count"
_SELECT_OPTIONS = (
    f"Tensor topk_indices, float scale_value, int head_num, {SELECTION}, *, "
    "Tensor? atten_mask=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None"
)


def check_block_size(name: str, size: int, most: int = 128) -> None:
    checks.require(size > 0, f"{name} is {size}, but it must be positive.")
    checks.limit_multiple(name, size, 16)
    checks.limit_range(name, size, 16, most)


def check_compression(x: Tensor, weight: Tensor, size: int, stride: int) -> None:
    check_block_size("compress_block_size", size)
    check_block_size("compress_stride", stride, size)
    checks.require_shape("weight", weight, (size, x.shape[-2]))
    checks.limit_same_dtype(checks.HALVES, input=x, weight=weight)
    checks.limit_multiple("the width of input", x.shape[-1], 16)
    checks.limit_range("the width of input", x.shape[-1], 16, 256)


def _window_starts(x: Tensor, weight: Tensor, size: int, stride: int, ends: list[int]) -> Tensor:
    checks.require_rank("input", x, 3)
    check_compression(x, weight, size, stride)
    sequences = layouts.sequences("actual_seq_len", ends, x.shape[0])
    starts = [start for s in sequences for start in range(s.start, s.stop - size + 1, stride)]
    return torch.tensor(starts, dtype=torch.int64).to(x.device)


def _compress_gradient(call: Call, grad: Tensor) -> dict[str, Tensor]:
    grads = torch.ops.npu.npu_nsa_compress_grad(
        grad, call.input, call.weight, call.compress_block_size, call.compress_stride,
        actual_seq_len=call.actual_seq_len,
    )  # fmt: skip
    return named("input weight", grads)


@operator(
    f"npu_nsa_compress(Tensor input, Tensor weight, {COMPRESSION}, *, int[]? actual_seq_len=None)"
    " -> Tensor",
    gradient=Gradient(_compress_gradient),
)
def compress(x: Tensor, weight: Tensor, size: int, stride: int, ends: list[int]) -> Tensor:
    starts = _window_starts(x, weight, size, stride, ends)
    out = x.new_zeros(starts.shape[0], *x.shape[1:], dtype=wide_dtype(x))
    for i in range(size if checks.has_values(x) else 0):
        out.addcmul_(x[starts + i], weight[i, :, None])
    return out.to(x.dtype)


@operator(
    f"npu_nsa_compress_grad(Tensor grad, Tensor input, Tensor weight, {COMPRESSION}, *, "
    "int[]? actual_seq_len=None) -> (Tensor, Tensor)"
)
def compress_grad(
    grad: Tensor, x: Tensor, weight: Tensor, size: int, stride: int, ends: list[int]
) -> tuple[Tensor, Tensor]:
    starts, grad = _window_starts(x, weight, size, stride, ends), wide(grad)
    checks.require_shape("grad", grad, (starts.shape[0], *x.shape[1:]))
    dx, dweight = grad.new_zeros(x.shape), grad.new_zeros(weight.shape)
    for i in range(size if checks.has_values(x) else 0):
        dx.index_add_(0, starts + i, grad * weight[i, :, None])
        dweight[i] = (grad * x[starts + i]).sum((0, 2))
    return dx.to(x.dtype), dweight.to(weight.dtype)


class Ranking(NamedTuple):
    """How probabilities of compressed keys become the importance of blocks of the full keys."""

    compress_block_size: int
    compress_stride: int
    select_block_size: int
    select_block_count: int

    def check(self) -> None:
        check_block_size("select_block_size", self.select_block_size)
        check_block_size("compress_block_size", self.compress_block_size, self.select_block_size)
        check_block_size("compress_stride", self.compress_stride, self.compress_block_size)
        checks.require(
            self.compress_stride <= min(self.compress_block_size, self.select_block_size)
            and self.select_block_size % self.compress_stride == 0,
            "compress_stride must divide select_block_size, and not exceed compress_block_size.",
        )

    def importance(self, probabilities: Tensor, kv_heads: int, blocks: int) -> Tensor:
        """From (1, head, row, compressed key) to (1, key head, row, block)."""
        checks.require(
            0 < self.select_block_count <= blocks,
            f"select_block_count is {self.select_block_count}, but there are {blocks} blocks.",
        )
        step = self.select_block_size // self.compress_stride
        overlap = self.compress_block_size // self.compress_stride
        summed = probabilities.unflatten(1, (kv_heads, -1)).sum(2)
        # Block j gathers the keys `step * (j + 1) - m - n`, for m below step and n below overlap.
        padded = functional.pad(summed, (overlap - 1, step * blocks + 1 - summed.shape[3]))
        return padded.unfold(3, overlap, 1).sum(4)[..., 1:].unflatten(3, (blocks, step)).sum(4)

    def best(self, importance: Tensor) -> Tensor:
        return importance.argsort(descending=True, stable=True)[..., : self.select_block_count]


def _dense_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """The same attention, in the terms of `npu_fusion_attention`."""
    names = "query", "key", "value", "head_num", "atten_mask", "actual_seq_qlen"
    options = {"input_layout": "TND", "sparse_mode": 1}
    options["actual_seq_kvlen"] = arguments["actual_cmp_seq_kvlen"]
    return options | {name: arguments[name] for name in names}


def _compress_attention_gradient(call: Call, dy: Tensor) -> dict[str, Tensor]:
    out, _, maximum, total = call.results
    grads = torch.ops.npu.npu_fusion_attention_grad(
        **_dense_options(vars(call)), dy=dy, attention_in=out, softmax_max=maximum,
        softmax_sum=total, scale_value=call.scale_value,
    )  # fmt: skip
    return named("query key value", grads[:3])


@operator(
    f"npu_nsa_compress_attention({QKV}, float scale_value, int head_num, {COMPRESSION}, "
    f"{SELECTION}, *, Tensor? topk_mask=None, Tensor? atten_mask=None, "
    "int[]? actual_seq_qlen=None, int[]? actual_cmp_seq_kvlen=None, "
    "int[]? actual_sel_seq_kvlen=None) -> (Tensor, Tensor, Tensor, Tensor)",
    gradient=Gradient(_compress_attention_gradient, saved_results=[0, 2, 3]),
)
def compress_attention(*, topk_mask: Tensor | None, **arguments: Any) -> tuple[Tensor, ...]:
    """Blocks where `topk_mask` is set are always picked."""
    ranking, scale = Ranking(*map(arguments.__getitem__, Ranking._fields)), arguments["scale_value"]
    ranking.check()
    attention = FusionAttention(scale=scale, **_dense_options(arguments))
    q, k, spans = attention.q, attention.k, attention.spans
    ends = arguments["actual_sel_seq_kvlen"]
    counts = [s.stop - s.start for s in layouts.sequences("actual_sel_seq_kvlen", ends, k.shape[2])]
    checks.require(len(counts) == len(spans), f"actual_sel_seq_kvlen needs {len(spans)} totals.")
    checks.require_shape("topk_mask", topk_mask, (max(s.size[0] for s in spans), max(counts)))
    checks.limit_dtype(checks.HALVES, query=q)
    checks.limit_range("select_block_count", ranking.select_block_count, 1, 32)

    out, maximum, total = attention.forward()
    indices = q.new_zeros(q.shape[2], k.shape[1], ranking.select_block_count, dtype=torch.int32)
    patterns = attention.masking.patterns(spans) if checks.has_values(q) else ()
    for span, blocks, masking in zip(spans, counts, patterns, strict=False):
        pattern = core.Pattern(scale, **masking)
        for rows, weights in core.probabilities(wide(span.queries(q)), wide(span.keys(k)), pattern):
            importance = ranking.importance(weights, k.shape[1], blocks)
            if topk_mask is not None:
                importance.masked_fill_(topk_mask[rows, :blocks].bool(), math.inf)
            indices[span.rows][rows] = ranking.best(importance)[0].transpose(0, 1)
    return out, indices, maximum, total


def selection(indices: Tensor, size: int, keys: int, group: int, **fields: Any) -> core.Pattern:
    """Attention to the blocks in `indices`, which is (row, key head, count). -1 picks nothing."""
    blocks = -(-keys // size)
    checks.require_indices("topk_indices", indices, -1, blocks)
    skipped = indices.new_ones(*indices.shape[:2], blocks + 1, dtype=torch.bool)
    skipped = skipped.scatter_(2, indices.long() + 1, False)[..., 1:].transpose(0, 1)

    def hidden(block: core.Block) -> Tensor:
        heads = torch.arange(block.heads.start, block.heads.stop, device=indices.device)
        return skipped[heads // group, block.rows][..., block.positions(indices.device)[1] // size]

    return core.Pattern(hidden=hidden, **fields)


def _prepare_selection(
    query: Tensor, key: Tensor, value: Tensor, topk_indices: Tensor, scale_value: float,
    head_num: int, select_block_size: int, select_block_count: int, atten_mask: Tensor | None,
    **ends: list[int] | None,
) -> tuple[ragged.Operands, ragged.Parts]:  # fmt: skip
    """Any `atten_mask` makes the attention causal from the top left, as on the chip."""
    q, k, v = layouts.all_by_head("TND", query=query, key=key, value=value)
    layouts.check_heads(q, k, v)
    checks.require_choice("head_num", head_num, [q.shape[1]])
    checks.require_shape("topk_indices", topk_indices, (q.shape[2], k.shape[1], select_block_count))
    checks.require_rank("atten_mask", atten_mask, 2)
    check_block_size("select_block_size", select_block_size)
    checks.limit_same_dtype(checks.HALVES, query=query, key=key, value=value)
    checks.limit_dtype([torch.int32], topk_indices=topk_indices)
    checks.limit_range("select_block_count", select_block_count, 1, 32)
    checks.limit_choice("the widths of query and value", (q.shape[3], v.shape[3]), [(192, 128)])
    spans, group = layouts.packed_spans(q, k, **ends), q.shape[1] // k.shape[1]
    checks.limit_range("the number of heads in a group", group, 1, 32)
    after = core.UNLIMITED if atten_mask is None else 0
    pattern = functools.partial(selection, group=group, scale=scale_value, after=after)

    def parts() -> Iterator[tuple[Span, core.Pattern]]:
        for span in spans:
            checks.limit_multiple("the number of keys", span.size[1], select_block_size)
            yield span, pattern(topk_indices[span.rows], select_block_size, span.size[1])

    return (q, k, v), parts()


def _select_gradient(call: Call, grad: Tensor) -> dict[str, Tensor]:
    arguments = {name: value for name, value in vars(call).items() if name != "results"}
    arguments |= named("attention_out softmax_max softmax_sum", call.results)
    return named("query key value", torch.ops.npu.npu_nsa_select_attention_grad(grad, **arguments))


@operator(
    f"npu_nsa_select_attention({QKV}, {_SELECT_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    gradient=Gradient(_select_gradient, saved_results=[0, 1, 2]),
)
def select_attention(**arguments: Any) -> tuple[Tensor, ...]:
    operands, parts = _prepare_selection(**arguments)
    out, *statistics = (layouts.from_heads(t, "TND") for t in ragged.forward(*operands, parts))
    return out.to(operands[0].dtype), *(t.expand(-1, -1, COPIES) for t in statistics)


@operator(
    f"npu_nsa_select_attention_grad(Tensor grad, {QKV}, Tensor attention_out, Tensor softmax_max, "
    f"Tensor softmax_sum, {_SELECT_OPTIONS}) -> (Tensor, Tensor, Tensor)"
)
def select_attention_grad(**arguments: Any) -> list[Tensor]:
    saved = {n: arguments.pop(n) for n in ("grad", "attention_out", "softmax_max", "softmax_sum")}
    (q, k, v), parts = _prepare_selection(**arguments)
    for name, tensor in saved.items():
        width = COPIES if name.startswith("softmax") else v.shape[3]
        checks.require_shape(name, tensor, (q.shape[2], q.shape[1], width))
    dout, out, maximum, total = layouts.all_by_head("TND", **saved)
    result = core.Result(out, maximum[..., :1], total[..., :1])
    return [layouts.from_heads(g, "TND") for g in ragged.backward(dout, q, k, v, result, parts)]
