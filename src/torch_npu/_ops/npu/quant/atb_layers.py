"""ATB's rope, quantisation and accumulating matrix product."""

import torch
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, checks, wide
from torch_npu._ops.define.forms import Out
from torch_npu._ops.npu.atb import top_level_operator
from torch_npu._ops.npu.layers import rope
from torch_npu._ops.npu.layers.rms_norm import normalise
from torch_npu._ops.npu.quant.integers import quantise


@top_level_operator(
    "_npu_rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!) key, int head_size, "
    "Tensor cos_sin_cache, bool is_neox_style) -> ()",
    ALL_CHIPS,
)
def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, table: Tensor, halves: bool
) -> None:
    """Rotary position embedding of queries and keys, in place.

        cos, sin = cos_sin_cache[positions].chunk(2, -1)
        a, b = a * cos - b * sin, b * cos + a * sin    for each pair (a, b) in a head

    Args:
        positions: an integer for each token.
        query, key: (tokens, heads * head_size), in float16 or bfloat16.
        head_size: the width of one head.
        cos_sin_cache: (positions, head_size), in the dtype of `query` or float32.
        is_neox_style: True pairs the two halves of a head, and False pairs neighbours.

    Returns:
        Nothing.

    Differences: the vendor keeps the first `cos_sin_cache` that a process passes. Here each call
    reads its own.

    Evidence: op-plugin's RopeAtb.cpp, and vllm-ascend's _310p/ops/rotary_embedding.py.
    """
    rows = rope.look_up(table, positions.flatten())
    checks.limit_same_dtype(checks.HALVES, query=query, key=key)
    checks.limit_dtype([query.dtype, torch.float32], cos_sin_cache=table)
    checks.limit_choice("the last size of cos_sin_cache", table.shape[1], [head_size])
    new_query = rope.rotate_by_table("query", query, rows, head_size, halves)
    key.copy_(rope.rotate_by_table("key", key, rows, head_size, halves))
    query.copy_(new_query)


def _check_ranks(x: Tensor, scale: Tensor, zero_point: Tensor) -> None:
    for name, tensor in ("x", x), ("scale", scale), ("zero_point", zero_point):
        checks.limit(
            tensor.dim() <= 8,
            f"an ATB tensor supports at most 8 dimensions, but got {tensor.dim()} for {name}",
        )


@top_level_operator(
    "_npu_quantize_per_tensor(Tensor x, Tensor scale, Tensor zero_point, Tensor(a!) y) -> ()",
    ALL_CHIPS,
    form=Out("y"),
    check_on_npu=_check_ranks,
)
def quantize_per_tensor(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """Quantises into the int8 tensor `y`, with ties to even and saturation.

        y = round(x / scale) + zero_point

    Args:
        x: float16 or bfloat16, with at most 8 dimensions.
        scale: one value, or the last sizes of `x`, in its dtype.
        zero_point: int8. It is shaped like `scale`, holds one value, or is empty for none.

    Returns:
        Nothing.

    Evidence: op-plugin's QuantPerTensorAtb.cpp and test_atb_quant_per_tensor.py.
    """
    endings = [x.shape[first:] for first in range(x.dim() + 1)]
    checks.require_shape("scale", scale, (1,), *endings)
    checks.require_shape("zero_point", zero_point, scale.shape, (1,), (0,))
    checks.limit_same_dtype(checks.HALVES, x=x, scale=scale)
    steps = (wide(x) / scale).round()
    if zero_point.numel():
        checks.limit_dtype([torch.int8], zero_point=zero_point)
        steps = steps + zero_point
    return quantise(steps)


def normalise_with_bias(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    size = x.shape[-1]
    checks.require_shapes((size,), (1, size), gamma=gamma, beta=beta)
    checks.limit_same_dtype(checks.HALVES, gamma=gamma, beta=beta)
    return normalise(x, gamma.flatten(), epsilon)[0] + beta.flatten()


@top_level_operator("_npu_matmul_add_fp32(Tensor x, Tensor weight, Tensor(a!) C) -> ()", ALL_CHIPS)
def matmul_add_fp32(x: Tensor, weight: Tensor, total: Tensor) -> None:
    """Adds a product to a float32 total in place, as for a weight's gradient.

        C += x.mT @ weight

    Args:
        x, weight: (k, m) and (k, n), both float16 or both bfloat16. A batch size may come first.
        C: (m, n) in float32, after the same batch size.

    Returns:
        Nothing.

    Evidence: op-plugin's LinearAtb.cpp.
    """
    checks.require_rank("x", x, 2, 3)
    checks.require_shape("weight", weight, (*x.shape[:-1], None))
    checks.require_shape("C", total, (*x.shape[:-2], x.shape[-1], weight.shape[-1]))
    checks.limit_same_dtype(checks.HALVES, x=x, weight=weight)
    checks.limit_dtype([torch.float32], C=total)
    total.add_(wide(x).mT @ wide(weight))
