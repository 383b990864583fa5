"""Sorts tokens by their experts' indices, and puts the experts' results back together."""

import math

import torch
from torch import Tensor

from torch_npu._ops.define import A2_A3, ALL_CHIPS, checks, operator, wide
from torch_npu._ops.define.gradients import Call, Gradient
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
    A2_A3,
    gradient=Gradient(_permute_gradient, saved_results=[1], shape_only=["tokens", "indices"]),
)
def permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None, padded_mode: bool
) -> tuple[Tensor, Tensor]:
    """Copies each token once for each of its experts, sorted by expert. It has a gradient.

        order = stable_argsort(indices.flatten())
        permuted = tokens[order[:num_out_tokens] // k]
        sorted_indices[order[i]] = i

    Args:
        tokens: (tokens, hidden) in float16, bfloat16, float32 or int8.
        indices: (tokens,) or (tokens, k) in int32 or int64. k is at most 512, and there are fewer
            than 2 ** 24 - 1 in all.
        num_out_tokens: where to cut the rows, as in a slice. None and 0 keep all.
        padded_mode: must be False.

    Returns:
        permuted, and sorted_indices in int32, for `npu_moe_token_unpermute`.

    Evidence: op-plugin's _op_plugin_docs.py and op_plugin_functions.yaml.
    """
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
    "int tokens_size_0, ScalarType tokens_dtype, int num_topK, bool padded_mode=False) -> Tensor",
    A2_A3,
)
def permute_grad_v2(
    grad: Tensor,
    sorted_indices: Tensor,
    tokens: int,
    dtype: torch.dtype,
    top_k: int,
    padded_mode: bool,
) -> Tensor:
    """The gradient of `npu_moe_token_permute`.

        grad_tokens[t] = sum over j of grad_permuted_tokens[sorted_indices[t * k + j]]

    Args:
        grad_permuted_tokens: float16, bfloat16 or float32. Rows that were cut count as zeros.
        sorted_indices: the forward's second result.
        tokens_size_0, tokens_dtype: the number of tokens, and their dtype.
        num_topK: k.
        padded_mode: must be False.

    Returns:
        grad_tokens.

    Evidence: op-plugin's op_plugin_functions.yaml.
    """
    _refuse_padding(padded_mode)
    checks.require_rank("grad_permuted_tokens", grad, 2)
    checks.require_shape("sorted_indices", sorted_indices, (tokens * top_k,))
    checks.limit_dtype(checks.FLOATS, grad_permuted_tokens=grad)
    checks.limit_dtype([torch.int32], sorted_indices=sorted_indices)
    return row_groups.combine(grad, sorted_indices.reshape(tokens, top_k)).to(dtype)


@operator(
    "npu_moe_token_permute_grad(Tensor tokens, Tensor grad_permuted_tokens, Tensor indices, "
    "Tensor sorted_indices, bool padded_mode=False) -> Tensor",
    A2_A3,
)
def permute_grad(
    tokens: Tensor, grad: Tensor, indices: Tensor, sorted_indices: Tensor, padded_mode: bool
) -> Tensor:
    """`npu_moe_token_permute_grad_v2`, given the forward's tensors in place of their sizes.

        grad_tokens[t] = sum over j of grad_permuted_tokens[sorted_indices[t * k + j]]

    Args:
        tokens, indices: the forward's. Their values are not read.
        grad_permuted_tokens, sorted_indices, padded_mode: as for `npu_moe_token_permute_grad_v2`.

    Returns:
        grad_tokens.

    Evidence: op-plugin's op_plugin_functions.yaml.
    """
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
    ALL_CHIPS,
    no_effect="restore_shape",
    gradient=Gradient(
        _unpermute_gradient,
        shape_only=lambda call: ["permuted_tokens"] if call.probs is None else [],
    ),
)
def unpermute(
    permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None, padded_mode: bool
) -> Tensor:
    """Sums each token's rows from its experts. It has gradients for the rows and for `probs`.

        y[t] = sum over j of probs[t, j] * permuted_tokens[sorted_indices[t * k + j]]

    Args:
        permuted_tokens: (rows, hidden) in float16, bfloat16 or float32.
        sorted_indices: int32 or int64. An index beyond the last row stands for a dropped row.
        probs: (tokens, k) weights, with k at most 512. Without them, k is 1. A row whose weight is
            0 is not read, so it may hold NaN, and its index may be negative.
        padded_mode: must be False. Only that mode would use `restore_shape`.

    Returns:
        y, in the dtype of `permuted_tokens`.

    Evidence: op-plugin's _op_plugin_docs.py and MoeTokenUnpermuteKernelNpuOpApi.cpp. vllm-ascend
    calls it on the 310P too, through _310p/fused_moe/token_dispatcher.py.
    """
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
            if rows is None:
                checks.refuse("permuted_tokens is needed along with probs.")
            grad_weights[:, choice] = (grad * row_groups.take(rows, index[:, choice])).sum(1)
    return grad_rows[:row_count], grad_weights


@operator(
    "npu_moe_token_unpermute_grad_v2(Tensor grad_unpermuted_tokens, Tensor sorted_indices, "
    "int permuted_tokens_size_0, ScalarType permuted_tokens_dtype, Tensor? probs=None, "
    "bool padded_mode=False, int[]? restore_shape=None, Tensor? permuted_tokens=None) "
    "-> (Tensor, Tensor)",
    ALL_CHIPS,
    no_effect="restore_shape",
)
def unpermute_grad_v2(
    grad: Tensor,
    sorted_indices: Tensor,
    row_count: int,
    dtype: torch.dtype,
    probs: Tensor | None,
    padded_mode: bool,
    permuted_tokens: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The gradients of `npu_moe_token_unpermute`.

        row = sorted_indices[t * k + j]
        grad_rows[row] = probs[t, j] * grad_unpermuted_tokens[t]
        grad_probs[t, j] = dot(permuted_tokens[row], grad_unpermuted_tokens[t])

    Args:
        grad_unpermuted_tokens: (tokens, hidden) in float16, bfloat16 or float32.
        sorted_indices, probs, padded_mode: the forward's.
        permuted_tokens_size_0, permuted_tokens_dtype: the number of rows, and their dtype.
        permuted_tokens: the forward's. Only `probs` needs it.

    Returns:
        grad_rows, and grad_probs, which is a scalar zero without `probs`.

    Evidence: op-plugin's op_plugin_functions.yaml.
    """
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
    "int[]? restore_shape=None) -> (Tensor, Tensor)",
    ALL_CHIPS,
    no_effect="restore_shape",
)
def unpermute_grad(
    rows: Tensor, grad: Tensor, sorted_indices: Tensor, probs: Tensor | None, padded_mode: bool
) -> tuple[Tensor, Tensor]:
    """`npu_moe_token_unpermute_grad_v2`, for callers that have kept the rows.

        grad_rows[sorted_indices[t * k + j]] = probs[t, j] * grad_unpermuted_tokens[t]

    Args:
        permuted_tokens, sorted_indices, probs, padded_mode: the forward's.
        grad_unpermuted_tokens: (tokens, hidden) in float16, bfloat16 or float32.

    Returns:
        grad_rows, and grad_probs, which is a scalar zero without `probs`.

    Evidence: op-plugin's op_plugin_functions.yaml.
    """
    checks.require_rank("permuted_tokens", rows, 2)
    return unpermute_grad_v2(
        grad, sorted_indices, rows.shape[0], rows.dtype, probs, padded_mode, rows
    )
