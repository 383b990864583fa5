"""Sorts tokens by their experts' indices, and puts the experts' results back together."""

import math

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.gradients import Call, Gradient
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu import row_groups

MAX_TOP_K = 512
_MAX_INDICES = (1 << 24) - 2  # the chip sorts them as float32


def _top_k(indices: Tensor) -> int:
    return 1 if indices.dim() == 1 else indices.shape[1]


def _refuse_padding(padded_mode: bool) -> None:
    checks.require(not padded_mode, "padded_mode must be False: no chip has that mode.")


def _permute_gradient(call: Call, grad: Tensor) -> dict[str, Tensor]:
    tokens, top_k = call.tokens, _top_k(call.indices)
    backward = torch.ops.npu.npu_moe_token_permute_grad_v2
    return {"tokens": backward(grad, call.results[1], tokens.shape[0], tokens.dtype, top_k)}


@operator(
    "npu_moe_token_permute(Tensor tokens, Tensor indices, int? num_out_tokens=None, "
    "bool padded_mode=False) -> (Tensor, Tensor)",
    gradient=Gradient(_permute_gradient, saved_results=[1], shape_only=["tokens", "indices"]),
)
def permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None, padded_mode: bool
) -> tuple[Tensor, Tensor]:
    _refuse_padding(padded_mode)
    checks.require_rank("tokens", tokens, 2)
    checks.require_shape("indices", indices, tokens.shape[:1], (tokens.shape[0], None))
    checks.limit_dtype((*checks.FLOATS, torch.int8), tokens=tokens)
    checks.limit_dtype(checks.INDICES, indices=indices)
    checks.limit_range("the number of experts for each token", _top_k(indices), 0, MAX_TOP_K)
    checks.limit_range("the number of indices", indices.numel(), 0, _MAX_INDICES)
    checks.require(
        (num_out_tokens or 0) >= -indices.numel(),
        f"num_out_tokens is {num_out_tokens}, but there are only {indices.numel()} to drop.",
    )
    order = indices.flatten().argsort(stable=True)
    kept = order[: num_out_tokens or None]
    return tokens.index_select(0, kept // _top_k(indices)), row_groups.inverse(order)


@operator(
    "npu_moe_token_permute_grad_v2(Tensor grad_permuted_tokens, Tensor sorted_indices, "
    "int tokens_size_0, ScalarType tokens_dtype, int num_topK, bool padded_mode=False) -> Tensor"
)
def permute_grad_v2(
    grad: Tensor,
    sorted_indices: Tensor,
    tokens: int,
    dtype: torch.dtype,
    top_k: int,
    padded_mode: bool,
) -> Tensor:
    _refuse_padding(padded_mode)
    checks.require_rank("grad_permuted_tokens", grad, 2)
    checks.require_shape("sorted_indices", sorted_indices, (tokens * top_k,))
    checks.limit_dtype(checks.FLOATS, grad_permuted_tokens=grad)
    checks.limit_dtype([torch.int32], sorted_indices=sorted_indices)
    return row_groups.combine(grad, sorted_indices.reshape(tokens, top_k)).to(dtype)


@operator(
    "npu_moe_token_permute_grad(Tensor tokens, Tensor grad_permuted_tokens, Tensor indices, "
    "Tensor sorted_indices, bool padded_mode=False) -> Tensor"
)
def permute_grad(
    tokens: Tensor, grad: Tensor, indices: Tensor, sorted_indices: Tensor, padded_mode: bool
) -> Tensor:
    checks.require_rank("tokens", tokens, 2)
    checks.require_rank("indices", indices, 1, 2)
    count, top_k = tokens.shape[0], _top_k(indices)
    return permute_grad_v2(grad, sorted_indices, count, tokens.dtype, top_k, padded_mode)


def _rows_by_token(sorted_indices: Tensor, probs: Tensor | None, padded_mode: bool) -> Tensor:
    """For each token, its rows among the permuted ones. Those past the end were dropped."""
    _refuse_padding(padded_mode)
    checks.require_rank("probs", probs, 2)
    checks.require_shape(
        "sorted_indices", sorted_indices, (None if probs is None else probs.numel(),)
    )
    checks.limit_dtype(checks.INDICES, sorted_indices=sorted_indices)
    checks.limit_dtype(checks.FLOATS, probs=probs)
    index = sorted_indices.unsqueeze(1) if probs is None else sorted_indices.reshape(probs.shape)
    checks.limit_range("the number of experts for each token", index.shape[1], 0, MAX_TOP_K)
    read = index if probs is None else index.masked_fill(probs == 0, 0)
    checks.require_indices("sorted_indices", read, 0, math.inf)
    return index


def _unpermute_gradient(call: Call, grad: Tensor) -> dict[str, Tensor]:
    tokens, probs = call.permuted_tokens, call.probs
    found = torch.ops.npu.npu_moe_token_unpermute_grad_v2(
        grad, call.sorted_indices, tokens.shape[0], tokens.dtype, probs,
        permuted_tokens=None if probs is None else tokens,
    )  # fmt: skip
    return {"permuted_tokens": found[0], "probs": None if probs is None else found[1]}


@operator(
    "npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None, "
    "bool padded_mode=False, int[]? restore_shape=None) -> Tensor",
    gradient=Gradient(
        _unpermute_gradient,
        shape_only=lambda call: ["permuted_tokens"] if call.probs is None else [],
    ),
)
def unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None,
    padded_mode: bool,
    restore_shape: list[int] | None,  # has a meaning only in padded mode
) -> Tensor:
    checks.require_rank("permuted_tokens", permuted_tokens, 2)
    checks.limit_dtype(checks.FLOATS, permuted_tokens=permuted_tokens)
    index = _rows_by_token(sorted_indices, probs, padded_mode)
    return row_groups.combine(permuted_tokens, index, probs).to(permuted_tokens.dtype)


def combine_backward(
    grad: Tensor, index: Tensor, weights: Tensor | None, rows: Tensor | None, row_count: int
) -> tuple[Tensor, Tensor | None]:
    """The unrounded gradients of `row_groups.combine`, for its rows and its weights."""
    grad = wide(grad)
    # One spare row takes the gradients of the dropped ones.
    targets = index.masked_fill((index < 0) | (index >= row_count), row_count)
    grad_rows = grad.new_zeros(row_count + 1, grad.shape[1])
    grad_weights = None if weights is None else grad.new_zeros(index.shape)
    for choice in range(index.shape[1]):
        share = grad if weights is None else grad * weights[:, choice, None].to(grad.dtype)
        grad_rows.index_add_(0, targets[:, choice], share)
        if grad_weights is not None:
            checks.require(rows is not None, "permuted_tokens is needed along with probs.")
            assert rows is not None
            grad_weights[:, choice] = (grad * row_groups.take(rows, index[:, choice])).sum(1)
    return grad_rows[:row_count], grad_weights


@operator(
    "npu_moe_token_unpermute_grad_v2(Tensor grad_unpermuted_tokens, Tensor sorted_indices, "
    "int permuted_tokens_size_0, ScalarType permuted_tokens_dtype, Tensor? probs=None, "
    "bool padded_mode=False, int[]? restore_shape=None, Tensor? permuted_tokens=None) "
    "-> (Tensor, Tensor)"
)
def unpermute_grad_v2(
    grad: Tensor,
    sorted_indices: Tensor,
    row_count: int,
    dtype: torch.dtype,
    probs: Tensor | None,
    padded_mode: bool,
    restore_shape: list[int] | None,
    permuted_tokens: Tensor | None,
) -> tuple[Tensor, Tensor]:
    index = _rows_by_token(sorted_indices, probs, padded_mode)
    checks.require_shape("grad_unpermuted_tokens", grad, (index.shape[0], None))
    checks.require_shape("permuted_tokens", permuted_tokens, (row_count, grad.shape[1]))
    checks.limit_dtype(checks.FLOATS, grad_unpermuted_tokens=grad)
    grad_rows, grad_probs = combine_backward(grad, index, probs, permuted_tokens, row_count)
    if probs is None or grad_probs is None:
        return grad_rows.to(dtype), grad.new_zeros(())
    return grad_rows.to(dtype), grad_probs.to(probs.dtype)


@operator(
    "npu_moe_token_unpermute_grad(Tensor permuted_tokens, Tensor grad_unpermuted_tokens, "
    "Tensor sorted_indices, Tensor? probs=None, bool padded_mode=False, "
    "int[]? restore_shape=None) -> (Tensor, Tensor)"
)
def unpermute_grad(
    rows: Tensor,
    grad: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None,
    padded_mode: bool,
    restore_shape: list[int] | None,
) -> tuple[Tensor, Tensor]:
    checks.require_rank("permuted_tokens", rows, 2)
    return unpermute_grad_v2(
        grad, sorted_indices, rows.shape[0], rows.dtype, probs, padded_mode, restore_shape, rows
    )
