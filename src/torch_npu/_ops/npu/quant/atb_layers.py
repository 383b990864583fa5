"""ATB's rope, quantisation and accumulating matrix product."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks, variants
from torch_npu._ops.define.precision import wide
from torch_npu._ops.npu.atb import top_level_operator
from torch_npu._ops.npu.layers import rope
from torch_npu._ops.npu.layers.rms_norm import normalise
from torch_npu._ops.npu.quant.integers import quantise


@top_level_operator(
    "_npu_rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!) key, int head_size, "
    "Tensor cos_sin_cache, bool is_neox_style) -> ()"
)
def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, table: Tensor, halves: bool
) -> None:
    rows = rope.look_up(table, positions.flatten())
    checks.limit_same_dtype(checks.HALVES, query=query, key=key)
    checks.limit_dtype([query.dtype, torch.float32], cos_sin_cache=table)
    checks.limit_choice("the last size of cos_sin_cache", table.shape[1], [head_size])
    new_query = rope.rotate_by_table("query", query, rows, head_size, halves)
    key.copy_(rope.rotate_by_table("key", key, rows, head_size, halves))
    query.copy_(new_query)


def _check_ranks(**tensors: Any) -> None:
    for name, tensor in tensors.items():
        checks.limit(
            tensor.dim() <= 8,
            f"an ATB tensor supports at most 8 dimensions, but got {tensor.dim()} for {name}",
        )


@top_level_operator(
    "_npu_quantize_per_tensor(Tensor x, Tensor scale, Tensor zero_point, Tensor(a!) y) -> ()",
    check_on_npu=_check_ranks,
)
def quantize_per_tensor(x: Tensor, scale: Tensor, zero_point: Tensor, y: Tensor) -> None:
    endings = [x.shape[first:] for first in range(x.dim() + 1)]
    checks.require_shape("scale", scale, (1,), *endings)
    checks.require_shape("zero_point", zero_point, scale.shape, (1,), (0,))
    checks.limit_same_dtype(checks.HALVES, x=x, scale=scale)
    steps = (wide(x) / scale).round()
    if zero_point.numel():
        checks.limit_dtype([torch.int8], zero_point=zero_point)
        steps = steps + zero_point
    variants.fill("y", y, quantise(steps))


def normalise_with_bias(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    size = x.shape[-1]
    checks.require_shape("gamma", gamma, (size,), (1, size))
    checks.require_shape("beta", beta, (size,), (1, size))
    checks.limit_same_dtype(checks.HALVES, gamma=gamma, beta=beta)
    return normalise(x, gamma.flatten(), epsilon)[0] + beta.flatten()


@top_level_operator(
    "_npu_quant_rms_norm(Tensor self, Tensor gamma, Tensor beta, Tensor scale, Tensor offset, "
    "Tensor(a!) output, float eps=1e-05) -> ()"
)
def quant_rms_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    scale: Tensor,
    offset: Tensor,
    output: Tensor,
    eps: float,
) -> None:
    checks.require_rank("self", x, *range(1, 9))
    checks.require_shape("scale", scale, (1,))
    checks.require_shape("offset", offset, (1,))
    checks.limit_same_dtype(checks.HALVES, self=x, gamma=gamma, scale=scale)
    checks.limit_dtype([torch.int8], offset=offset)
    variants.fill(
        "output", output, quantise(normalise_with_bias(x, gamma, beta, eps) / scale + offset)
    )


@top_level_operator("_npu_matmul_add_fp32(Tensor x, Tensor weight, Tensor(a!) C) -> ()")
def matmul_add_fp32(x: Tensor, weight: Tensor, total: Tensor) -> None:
    """C += x^T weight, as for a weight's gradient."""
    checks.require_rank("x", x, 2, 3)
    checks.require_shape("weight", weight, (*x.shape[:-1], None))
    checks.require_shape("C", total, (*x.shape[:-2], x.shape[-1], weight.shape[-1]))
    checks.limit_same_dtype(checks.HALVES, x=x, weight=weight)
    checks.limit_dtype([torch.float32], C=total)
    total.add_(wide(x).mT @ wide(weight))
