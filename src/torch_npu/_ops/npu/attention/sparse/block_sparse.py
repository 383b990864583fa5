"""Attention in which a mask picks whole blocks of scores."""

import functools
import itertools

import torch
from torch import Tensor

from torch_npu._ops.define import A2_A3, Record, checks, operator
from torch_npu._ops.define.gradients import through
from torch_npu._ops.npu.attention import core, layouts, ragged


class Blocks(Record):
    query: Tensor
    key: Tensor
    value: Tensor
    block_sparse_mask: Tensor
    block_shape: list[int] | None
    q_input_layout: str
    kv_input_layout: str
    num_key_value_heads: int
    scale_value: float
    actual_seq_lengths: list[int] | None
    actual_seq_lengths_kv: list[int] | None
    inner_precise: int = 0
    softmax_lse_flag: int | None = None


class Backward(Blocks):
    d_out: Tensor
    attention_out: Tensor
    softmax_lse: Tensor


def _prepare(call: Blocks) -> tuple[ragged.Operands, ragged.Parts]:
    layout, mask = call.q_input_layout, call.block_sparse_mask
    shape = call.block_shape or [128, 128]
    checks.require_choice("q_input_layout", layout, ("TND", "BNSD"))
    checks.require_choice("kv_input_layout", call.kv_input_layout, [layout])
    q, k, v = layouts.all_by_head(layout, query=call.query, key=call.key, value=call.value)
    layouts.check_heads(q, k, v)
    checks.require_shape("value", call.value, call.key.shape)
    checks.require_choice("num_key_value_heads", call.num_key_value_heads, [k.shape[1]])
    checks.require(
        len(shape) >= 2 and min(shape) > 0,
        f"block_shape is {shape}, but it must hold two positive sizes.",
    )
    checks.limit_same_dtype(checks.HALVES, query=q, key=k, value=v)
    checks.limit_dtype([torch.int8, torch.uint8, torch.bool], block_sparse_mask=mask)
    checks.limit_multiple("block_shape[1]", shape[1], 128)
    checks.limit_choice("the width of a head", q.shape[3], (64, 128))

    rows, columns = call.actual_seq_lengths, call.actual_seq_lengths_kv
    checks.require_together(actual_seq_lengths=rows or None, actual_seq_lengths_kv=columns or None)
    if layout == "TND":
        rows, columns = (list(itertools.accumulate(given or ())) for given in (rows, columns))
    lengths = ("actual_seq_lengths", rows), ("actual_seq_lengths_kv", columns)
    spans = layouts.find_spans(q, k, layout == "TND", *lengths)
    checks.require_shape("block_sparse_mask", mask, (len(spans), q.shape[1], None, None))
    for span, axis in itertools.product(spans, (0, 1)):
        checks.require(
            span.size[axis] <= mask.shape[2 + axis] * shape[axis],
            f"block_sparse_mask has shape {tuple(mask.shape)}, which does not cover "
            f"{span.size} scores in blocks of {shape}.",
        )

    def hidden(sequence: int, block: core.Block) -> Tensor:
        i, j = block.positions(q.device)
        return mask[sequence, block.heads][:, i // shape[0], j // shape[1]] == 0

    terms = (functools.partial(hidden, i) for i in range(len(spans)))
    patterns = (core.Pattern(call.scale_value, hidden=term) for term in terms)
    return (q, k, v), zip(spans, patterns, strict=True)


@operator(
    "npu_block_sparse_attention(Tensor query, Tensor key, Tensor value, Tensor block_sparse_mask, "
    "int[] block_shape, *, str q_input_layout='TND', str kv_input_layout='TND', "
    "int num_key_value_heads=1, float scale_value=0.0, int inner_precise=1, "
    "int[]? actual_seq_lengths=None, int[]? actual_seq_lengths_kv=None, int? softmax_lse_flag=0)"
    " -> (Tensor, Tensor)",
    A2_A3,
    gradient=through(
        "npu_block_sparse_attention_backward", "query key value", attention_out=0, softmax_lse=1,
        check=lambda call: checks.limit(call.softmax_lse_flag, "a gradient needs softmax_lse_flag"),
    ),
)  # fmt: skip
def block_sparse_attention(call: Blocks) -> tuple[Tensor, Tensor]:
    """Attention in which a mask picks whole blocks of scores.

        out = softmax(query @ key^T * scale_value, over the picked blocks) @ value

    Args:
        query, key, value: float16 or bfloat16, with heads 64 or 128 wide.
        block_sparse_mask: (B, N, query blocks, key blocks). Nonzero picks a block.
        block_shape: a block's queries and keys. The second is a multiple of 128.
        q_input_layout, kv_input_layout: both "TND", or both "BNSD".
        num_key_value_heads: the heads of key and value.
        scale_value: it is 0 by default.
        inner_precise: 0, or 1 for float16. It changes no result here.
        actual_seq_lengths, actual_seq_lengths_kv: lengths, not running totals. TND needs them.
        softmax_lse_flag: must be 1 if there is to be a backward pass.

    Returns:
        out, and each row's log-sum-exp in float32.

    Differences: the log-sum-exp is always filled. Without the flag, the chip leaves it unwritten.

    Evidence: op-plugin's torch_npu-npu_block_sparse_attention.md.
    """
    precisions = [0] if call.query.dtype == torch.bfloat16 else [0, 1]
    checks.require_choice("softmax_lse_flag", call.softmax_lse_flag, (None, 0, 1))
    checks.limit_choice("inner_precise", call.inner_precise, precisions)
    (operands, parts), layout = _prepare(call), call.q_input_layout
    out, maximum, total = ragged.forward(*operands, parts)
    return layouts.from_heads(out, layout), layouts.from_heads(maximum + total.log(), layout)


@operator(
    "npu_block_sparse_attention_backward(Tensor d_out, Tensor query, Tensor key, Tensor value, "
    "Tensor attention_out, Tensor softmax_lse, Tensor block_sparse_mask, int[]? block_shape, "
    "int[]? actual_seq_lengths, int[]? actual_seq_lengths_kv, str q_input_layout, "
    "str kv_input_layout, int num_key_value_heads, float scale_value) -> (Tensor, Tensor, Tensor)",
    A2_A3,
)
def block_sparse_attention_backward(call: Backward) -> list[Tensor]:
    """The backward pass of `npu_block_sparse_attention`, for heads 128 wide.

        dscores = exp(scores - softmax_lse) * (d_out @ value^T - sum(d_out * attention_out))

    Args:
        d_out, attention_out, softmax_lse: the gradient of the result, and both results.
        query, key, value, block_sparse_mask, block_shape, actual_seq_lengths,
            actual_seq_lengths_kv, q_input_layout, kv_input_layout, num_key_value_heads,
            scale_value: as in the forward pass.

    Returns:
        The gradients of query, key and value.

    Evidence: op-plugin's op_plugin_functions.yaml, and the forward operator's page.
    """
    (operands, parts), shape, layout = _prepare(call), call.query.shape, call.q_input_layout
    checks.require_shapes(shape, d_out=call.d_out, attention_out=call.attention_out)
    checks.require_shape("softmax_lse", call.softmax_lse, (*shape[:-1], 1))
    checks.limit_choice("the width of a head", shape[-1], [128])
    dout, *saved = layouts.all_by_head(
        layout, d_out=call.d_out, attention_out=call.attention_out, softmax_lse=call.softmax_lse
    )
    grads = ragged.backward(dout, *operands, core.Result.from_log_total(*saved), parts)
    return [layouts.from_heads(grad, layout) for grad in grads]
