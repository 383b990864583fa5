"""Native sparse attention: compress the keys, rank their blocks, and attend to the best ones.

All tensors are in layout TND.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_npu._ops.define import A2_A3, Record, checks, operator, wide, wide_dtype
from torch_npu._ops.define.gradients import Call, Gradient, named, through
from torch_npu._ops.npu.attention import core, layouts, ragged, sparse_modes
from torch_npu._ops.npu.attention.fusion.passes import FusionAttention
from torch_npu._ops.npu.attention.sparse_modes import Mode

QKV = "Tensor query, Tensor key, Tensor value"
COMPRESSION = "int compress_block_size, int compress_stride"
SELECTION = "int select_block_size, int select_block_count"
_SELECT_OPTIONS = (
    f"Tensor topk_indices, float scale_value, int head_num, {SELECTION}, *, "
    "Tensor? atten_mask=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None"
)
_SAVED: Any = {"attention_out": 0, "softmax_max": 1, "softmax_sum": 2}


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


@operator(
    f"npu_nsa_compress(Tensor input, Tensor weight, {COMPRESSION}, *, int[]? actual_seq_len=None)"
    " -> Tensor",
    A2_A3,
    gradient=through("npu_nsa_compress_grad", "input weight"),
)
def compress(x: Tensor, weight: Tensor, size: int, stride: int, ends: list[int]) -> Tensor:
    """Compresses sliding windows of each sequence's keys or values to one token each.

        out[w] = sum over i of input[w * compress_stride + i] * weight[i]

    Args:
        input: float16 or bfloat16 (T, N, D). D is a multiple of 16, up to 256.
        weight: (compress_block_size, N).
        compress_block_size, compress_stride: a window's length, up to 128, and its step, up to
            that. Both are multiples of 16.
        actual_seq_len: running totals of the lengths.

    Returns:
        out, with a token for each whole window.

    Evidence: op-plugin's _op_plugin_docs.py.
    """
    starts = _window_starts(x, weight, size, stride, ends)
    out = x.new_zeros(starts.shape[0], *x.shape[1:], dtype=wide_dtype(x))
    for i in range(size if checks.has_values(x) else 0):
        out.addcmul_(x[starts + i], weight[i, :, None])
    return out.to(x.dtype)


@operator(
    f"npu_nsa_compress_grad(Tensor grad, Tensor input, Tensor weight, {COMPRESSION}, *, "
    "int[]? actual_seq_len=None) -> (Tensor, Tensor)",
    A2_A3,
)
def compress_grad(
    grad: Tensor, x: Tensor, weight: Tensor, size: int, stride: int, ends: list[int]
) -> tuple[Tensor, Tensor]:
    """The backward pass of `npu_nsa_compress`.

        dinput[w * compress_stride + i] += grad[w] * weight[i]

    Args:
        grad: the gradient of its result.
        input, weight, compress_block_size, compress_stride, actual_seq_len: its arguments.

    Returns:
        The gradients of input and weight.

    Evidence: op-plugin's op_plugin_functions.yaml.
    """
    starts, grad = _window_starts(x, weight, size, stride, ends), wide(grad)
    checks.require_shape("grad", grad, (starts.shape[0], *x.shape[1:]))
    dx, dweight = grad.new_zeros(x.shape), grad.new_zeros(weight.shape)
    for i in range(size if checks.has_values(x) else 0):
        dx.index_add_(0, starts + i, grad * weight[i, :, None])
        dweight[i] = (grad * x[starts + i]).sum((0, 2))
    return dx.to(x.dtype), dweight.to(weight.dtype)


class Attention(Record):
    query: Tensor
    key: Tensor
    value: Tensor
    scale_value: float
    head_num: int
    select_block_size: int
    select_block_count: int
    actual_seq_qlen: list[int] | None
    actual_seq_kvlen: list[int] | None
    atten_mask: Tensor | None = None


class Ranking(Attention):
    """How probabilities of compressed keys become the importance of blocks of the full keys."""

    compress_block_size: int
    compress_stride: int
    topk_mask: Tensor | None = None
    actual_sel_seq_kvlen: list[int] | None = None

    def __post_init__(self) -> None:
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


def _dense_options(call: Ranking | Call, key_ends: list[int] | None) -> dict[str, Any]:
    """The same attention, in the terms of `npu_fusion_attention`."""
    return {
        "query": call.query, "key": call.key, "value": call.value, "head_num": call.head_num,
        "input_layout": "TND", "atten_mask": call.atten_mask, "sparse_mode": 1,
        "actual_seq_qlen": call.actual_seq_qlen, "actual_seq_kvlen": key_ends,
    }  # fmt: skip


def _compress_attention_gradient(call: Call, dy: Tensor) -> dict[str, Tensor]:
    out, _, maximum, total = call.results
    grads = torch.ops.npu.npu_fusion_attention_grad(
        **_dense_options(call, call.actual_cmp_seq_kvlen), dy=dy, attention_in=out,
        softmax_max=maximum, softmax_sum=total, scale_value=call.scale_value,
    )  # fmt: skip
    return named("query key value", grads[:3])


@operator(
    f"npu_nsa_compress_attention({QKV}, float scale_value, int head_num, {COMPRESSION}, "
    f"{SELECTION}, *, Tensor? topk_mask=None, Tensor? atten_mask=None, "
    "int[]? actual_seq_qlen=None, int[]? actual_cmp_seq_kvlen=None, "
    "int[]? actual_sel_seq_kvlen=None) -> (Tensor, Tensor, Tensor, Tensor)",
    A2_A3,
    gradient=Gradient(_compress_attention_gradient, saved_results=[0, 2, 3]),
    aliases={"actual_cmp_seq_kvlen": "actual_seq_kvlen"},
)
def compress_attention(call: Ranking) -> tuple[Tensor, ...]:
    """Attention to compressed keys, which also ranks the blocks of the full keys.

        p = softmax(query @ key^T * scale_value), out = p @ value
        a block's importance = p, summed over a group's heads and the windows that overlap it

    Args:
        query, key, value: float16 or bfloat16 (T, N, D). Key and value are compressed.
        scale_value, head_num: the factor of the scores, and the query's heads.
        compress_block_size, compress_stride: as in `npu_nsa_compress`.
        select_block_size, select_block_count: a block's tokens, and how many to pick, up to 32.
        topk_mask: (queries, blocks). A block where it is set is always picked.
        atten_mask: (queries, keys). True hides a score.
        actual_seq_qlen, actual_cmp_seq_kvlen, actual_sel_seq_kvlen: running totals of the queries,
            the compressed keys and the blocks.

    Returns:
        out; the picked blocks, best first, in int32; and softmax_max and softmax_sum, as
        `npu_fusion_attention` gives them.

    Evidence: op-plugin's _op_plugin_docs.py.
    """
    attention = FusionAttention(
        scale=call.scale_value, **_dense_options(call, call.actual_seq_kvlen)
    )
    (q, k, _), spans, forced = attention.operands, attention.spans, call.topk_mask
    runs = layouts.sequences("actual_sel_seq_kvlen", call.actual_sel_seq_kvlen, k.shape[2])
    counts = [run.stop - run.start for run in runs]
    checks.require(len(counts) == len(spans), f"actual_sel_seq_kvlen needs {len(spans)} totals.")
    checks.require_shape("topk_mask", forced, (max(s.size[0] for s in spans), max(counts)))
    checks.limit_dtype(checks.HALVES, query=q)
    checks.limit_range("select_block_count", call.select_block_count, 1, 32)

    out, maximum, total = attention.forward(attention.given_stream)
    indices = q.new_zeros(q.shape[2], k.shape[1], call.select_block_count, dtype=torch.int32)
    patterns = attention.masking.patterns(spans) if checks.has_values(q) else ()
    for span, blocks, masking in zip(spans, counts, patterns, strict=False):
        pattern = masking._replace(scale=call.scale_value)
        for rows, weights in core.probabilities(span.queries(q), span.keys(k), pattern):
            importance = call.importance(weights, k.shape[1], blocks)
            if forced is not None:
                importance.masked_fill_(forced[rows, :blocks].bool(), math.inf)
            indices[span.rows][rows] = call.best(importance)[0].transpose(0, 1)
    return out, indices, maximum, total


def unselected(indices: Tensor, size: int, keys: int, group: int) -> core.Term:
    """Hides all but the blocks in `indices`, which is (row, key head, count). -1 picks nothing."""
    blocks = -(-keys // size)
    checks.require_indices("topk_indices", indices, -1, blocks)
    skipped = indices.new_ones(*indices.shape[:2], blocks + 1, dtype=torch.bool)
    skipped = skipped.scatter_(2, indices.long() + 1, False)[..., 1:].transpose(0, 1)

    def hidden(block: core.Block) -> Tensor:
        heads = torch.arange(block.heads.start, block.heads.stop, device=indices.device)
        return skipped[heads // group, block.rows][..., block.positions(indices.device)[1] // size]

    return hidden


class Selected(Attention):
    topk_indices: Tensor


class SelectedBackward(Selected):
    grad: Tensor
    attention_out: Tensor
    softmax_max: Tensor
    softmax_sum: Tensor


def _prepare_selection(call: Selected) -> tuple[ragged.Operands, ragged.Parts]:
    q, k, v = layouts.all_by_head("TND", query=call.query, key=call.key, value=call.value)
    indices, size, count = call.topk_indices, call.select_block_size, call.select_block_count
    layouts.check_heads(q, k, v)
    checks.require_choice("head_num", call.head_num, [q.shape[1]])
    checks.require_shape("topk_indices", indices, (q.shape[2], k.shape[1], count))
    checks.require_rank("atten_mask", call.atten_mask, 2)
    check_block_size("select_block_size", size)
    checks.limit_same_dtype(checks.HALVES, query=q, key=k, value=v)
    checks.limit_dtype([torch.int32], topk_indices=indices)
    checks.limit_range("select_block_count", count, 1, 32)
    checks.limit_choice("the widths of query and value", (q.shape[3], v.shape[3]), [(192, 128)])
    ends = ("actual_seq_qlen", call.actual_seq_qlen), ("actual_seq_kvlen", call.actual_seq_kvlen)
    spans, group = layouts.find_spans(q, k, True, *ends), q.shape[1] // k.shape[1]
    checks.limit_range("the number of heads in a group", group, 1, 32)
    mode = Mode.FULL_MASK if call.atten_mask is None else Mode.TOP_LEFT_CAUSAL

    def parts() -> ragged.Parts:
        for span in spans:
            checks.limit_multiple("the number of keys", span.size[1], size)
            hidden = unselected(indices[span.rows], size, span.size[1], group)
            pattern = sparse_modes.pattern(mode, span)
            yield span, pattern._replace(scale=call.scale_value, hidden=hidden)

    return (q, k, v), parts()


@operator(
    f"npu_nsa_select_attention({QKV}, {_SELECT_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    A2_A3,
    gradient=through("npu_nsa_select_attention_grad", "query key value", **_SAVED),
)
def select_attention(call: Selected) -> tuple[Tensor, ...]:
    """Attention of each query to the blocks of keys that were picked for it.

        out = softmax(query @ key^T * scale_value, over the picked blocks) @ value

    Args:
        query, key, value: float16 or bfloat16 (T, N, D), where D is 192, 192 and 128.
        topk_indices: int32 (T, key heads, select_block_count). -1 picks nothing.
        scale_value, head_num: the factor of the scores, and the query's heads.
        select_block_size, select_block_count: a block's tokens, and the picks, up to 32.
        atten_mask: any matrix makes the attention causal from the top left.
        actual_seq_qlen, actual_seq_kvlen: running totals of the lengths.

    Returns:
        out, and softmax_max and softmax_sum as (T, N, 8), ordered by token.

    Differences: a block that is picked twice counts once, where the chip gathers it twice. The
    mask's effect is inferred from the host code, which fixes sparse_mode at 2.

    Evidence: op-plugin's _op_plugin_docs.py and op_plugin_functions.yaml.
    """
    operands, parts = _prepare_selection(call)
    out, *statistics = (layouts.from_heads(t, "TND") for t in ragged.forward(*operands, parts))
    return out, *(t.expand(-1, -1, layouts.COPIES) for t in statistics)


@operator(
    f"npu_nsa_select_attention_grad(Tensor grad, {QKV}, Tensor attention_out, Tensor softmax_max, "
    f"Tensor softmax_sum, {_SELECT_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    A2_A3,
)
def select_attention_grad(call: SelectedBackward) -> list[Tensor]:
    """The backward pass of `npu_nsa_select_attention`.

        dscores = softmax(scores) * (grad @ value^T - sum(grad * attention_out))

    Args:
        grad, attention_out, softmax_max, softmax_sum: the gradient of its result, and its results.
        query, key, value, topk_indices, scale_value, head_num, select_block_size,
            select_block_count, atten_mask, actual_seq_qlen, actual_seq_kvlen: its arguments.

    Returns:
        The gradients of query, key and value.

    Evidence: op-plugin's op_plugin_functions.yaml.
    """
    saved = {"grad": call.grad, "attention_out": call.attention_out}
    saved |= {"softmax_max": call.softmax_max, "softmax_sum": call.softmax_sum}
    (q, k, v), parts = _prepare_selection(call)
    for name, tensor in saved.items():
        width = layouts.COPIES if name.startswith("softmax") else v.shape[3]
        checks.require_shape(name, tensor, (q.shape[2], q.shape[1], width))
    dout, out, maximum, total = layouts.all_by_head("TND", **saved)
    result = core.Result(out, maximum[..., :1], total[..., :1])
    return [layouts.from_heads(g, "TND") for g in ragged.backward(dout, q, k, v, result, parts)]
