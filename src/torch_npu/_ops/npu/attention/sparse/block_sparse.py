"""Attention in which a mask picks whole blocks of scores."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.gradients import Call, Gradient, named
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.attention import core, layouts, ragged


def _prepare(
    query: Tensor, key: Tensor, value: Tensor, block_sparse_mask: Tensor, *,
    block_shape: list[int] | None, q_input_layout: str, kv_input_layout: str,
    num_key_value_heads: int, scale_value: float, actual_seq_lengths: list[int] | None,
    actual_seq_lengths_kv: list[int] | None,
) -> tuple[ragged.Operands, ragged.Parts]:  # fmt: skip
    checks.require_choice("q_input_layout", q_input_layout, ("TND", "BNSD"))
    checks.require_choice("kv_input_layout", kv_input_layout, [q_input_layout])
    q, k, v = layouts.all_by_head(q_input_layout, query=query, key=key, value=value)
    layouts.check_heads(q, k, v)
    checks.require_shape("value", value, key.shape)
    checks.require_choice("num_key_value_heads", num_key_value_heads, [k.shape[1]])
    block_shape = block_shape or [128, 128]
    checks.require(
        len(block_shape) >= 2 and min(block_shape) > 0,
        f"block_shape is {block_shape}, but it must hold two positive sizes.",
    )
    checks.limit_same_dtype(checks.HALVES, query=query, key=key, value=value)
    checks.limit_dtype([torch.int8, torch.uint8, torch.bool], block_sparse_mask=block_sparse_mask)
    checks.limit_multiple("block_shape[1]", block_shape[1], 128)
    checks.limit_choice("the width of a head", q.shape[3], (64, 128))

    lengths = {"actual_seq_lengths": actual_seq_lengths}
    lengths["actual_seq_lengths_kv"] = actual_seq_lengths_kv
    checks.require(
        bool(actual_seq_lengths) == bool(actual_seq_lengths_kv),
        "actual_seq_lengths and actual_seq_lengths_kv must be given together.",
    )
    if q_input_layout == "TND":
        ends = {name: list(itertools.accumulate(given or ())) for name, given in lengths.items()}
        spans = layouts.packed_spans(q, k, **ends)
    else:
        spans = layouts.padded_spans(q, k, **lengths)
    checks.require_shape(
        "block_sparse_mask", block_sparse_mask, (len(spans), q.shape[1], None, None)
    )
    for span, axis in itertools.product(spans, (0, 1)):
        checks.require(
            span.size[axis] <= block_sparse_mask.shape[2 + axis] * block_shape[axis],
            f"block_sparse_mask has shape {tuple(block_sparse_mask.shape)}, which does not cover "
            f"{span.size} scores in blocks of {block_shape}.",
        )

    def hidden(sequence: int, block: core.Block) -> Tensor:
        i, j = block.positions(q.device)
        return (
            block_sparse_mask[sequence, block.heads][:, i // block_shape[0], j // block_shape[1]]
            == 0
        )

    patterns = (
        core.Pattern(scale_value, hidden=functools.partial(hidden, i)) for i in range(len(spans))
    )
    return (q, k, v), zip(spans, patterns, strict=True)


def _gradient(call: Call, dout: Tensor) -> dict[str, Tensor]:
    checks.limit(call.softmax_lse_flag, "the backward pass needs softmax_lse_flag=1")
    grads = torch.ops.npu.npu_block_sparse_attention_backward(
        dout, call.query, call.key, call.value, *call.results, call.block_sparse_mask,
        call.block_shape, call.actual_seq_lengths, call.actual_seq_lengths_kv, call.q_input_layout,
        call.kv_input_layout, call.num_key_value_heads, call.scale_value,
    )  # fmt: skip
    return named("query key value", grads)


@operator(
    "npu_block_sparse_attention(Tensor query, Tensor key, Tensor value, Tensor block_sparse_mask, "
    "int[] block_shape, *, str q_input_layout='TND', str kv_input_layout='TND', "
    "int num_key_value_heads=1, float scale_value=0.0, int inner_precise=1, "
    "int[]? actual_seq_lengths=None, int[]? actual_seq_lengths_kv=None, int? softmax_lse_flag=0)"
    " -> (Tensor, Tensor)",
    gradient=Gradient(_gradient, saved_results=[0, 1]),
)
def block_sparse_attention(
    *, inner_precise: int, softmax_lse_flag: int | None, **arguments: Any
) -> tuple[Tensor, Tensor]:
    """The log-sum-exp is always returned. Without the flag, the chip leaves it unwritten."""
    dtype, layout = arguments["query"].dtype, arguments["q_input_layout"]
    checks.require_choice("softmax_lse_flag", softmax_lse_flag, (None, 0, 1))
    checks.limit_choice("inner_precise", inner_precise, [0] if dtype == torch.bfloat16 else [0, 1])
    operands, parts = _prepare(**arguments)
    out, maximum, total = ragged.forward(*operands, parts)
    log_total = maximum + total.log()
    return layouts.from_heads(out.to(dtype), layout), layouts.from_heads(log_total, layout)


@operator(
    "npu_block_sparse_attention_backward(Tensor d_out, Tensor query, Tensor key, Tensor value, "
    "Tensor attention_out, Tensor softmax_lse, Tensor block_sparse_mask, int[]? block_shape, "
    "int[]? actual_seq_lengths, int[]? actual_seq_lengths_kv, str q_input_layout, "
    "str kv_input_layout, int num_key_value_heads, float scale_value) -> (Tensor, Tensor, Tensor)"
)
def block_sparse_attention_backward(
    *, d_out: Tensor, attention_out: Tensor, softmax_lse: Tensor, **arguments: Any
) -> list[Tensor]:
    query, layout = arguments["query"], arguments["q_input_layout"]
    operands, parts = _prepare(**arguments)
    checks.require_shape("d_out", d_out, query.shape)
    checks.require_shape("attention_out", attention_out, query.shape)
    checks.require_shape("softmax_lse", softmax_lse, (*query.shape[:-1], 1))
    checks.limit_choice("the width of a head", query.shape[-1], [128])
    dout, out, log_total = layouts.all_by_head(
        layout, d_out=d_out, attention_out=attention_out, softmax_lse=softmax_lse
    )
    result = core.Result(out, log_total, torch.ones_like(log_total))
    return [layouts.from_heads(g, layout) for g in ragged.backward(dout, *operands, result, parts)]
