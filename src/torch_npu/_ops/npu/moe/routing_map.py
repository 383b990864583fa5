"""Permutes and unpermutes tokens by a (tokens, experts) map of who goes where.

With `drop_and_pad`, each expert has a fixed capacity, and `sorted_indices` holds the token of each
permuted row. Without it, `sorted_indices` holds the permuted rows of each token.
"""

import torch
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, checks, operator, wide
from torch_npu._ops.define.gradients import Call, Gradient
from torch_npu._ops.npu import row_groups
from torch_npu._ops.npu.moe.permute import MAX_TOP_K, combine_backward


def _check_map(routing_map: Tensor | None, tokens: int, probs: Tensor | None) -> None:
    checks.require_shape("routing_map", routing_map, (tokens, None))
    checks.require_shape(
        "probs", probs, (tokens, None) if routing_map is None else routing_map.shape
    )
    checks.limit_dtype((torch.bool, torch.int8), routing_map=routing_map)
    checks.limit_dtype(checks.FLOATS, probs=probs)


def _chosen_first(routing_map: Tensor, count: int) -> Tensor:
    """The first `count` columns of each row, if those that are set are moved to the front."""
    return (routing_map == 0).to(torch.int8).argsort(dim=1, stable=True)[:, :count]


def _experts_by_token(routing_map: Tensor | None, rows: int) -> Tensor:
    if routing_map is None:
        checks.refuse("routing_map is needed along with probs.")
    top_k = rows // max(routing_map.shape[0], 1)
    checks.limit_range("the number of experts for each token", top_k, 0, MAX_TOP_K - 1)
    checks.require(
        top_k <= routing_map.shape[1]
        and (not checks.has_values(routing_map) or (routing_map.bool().sum(1) == top_k).all()),
        f"every row of routing_map must choose {top_k} experts, because there are {rows} permuted "
        f"tokens (num_out_tokens) for {routing_map.shape[0]} tokens.",
    )
    return _chosen_first(routing_map, top_k)


def _split(sorted_indices: Tensor, parts: int) -> Tensor:
    """Indices as one row for each token or expert."""
    count = sorted_indices.shape[0]
    share = count // max(parts, 1)
    checks.require(
        share * parts == count, f"sorted_indices has {count} entries, not a multiple of {parts}."
    )
    return sorted_indices.long().reshape(parts, share)


def _permute_gradient(call: Call, grad: Tensor, grad_probs: Tensor | None) -> dict[str, Tensor]:
    tokens, experts = call.routing_map.shape
    found = torch.ops.npu.npu_moe_token_permute_with_routing_map_grad(
        grad, grad_probs, call.results[2], call.routing_map, experts, tokens, call.drop_and_pad
    )
    return {"tokens": found[0], "probs": found[1]}


@operator(
    "npu_moe_token_permute_with_routing_map(Tensor tokens, Tensor routing_map, *, "
    "Tensor? probs=None, int? num_out_tokens=None, bool drop_and_pad=False) "
    "-> (Tensor, Tensor, Tensor)",
    ALL_CHIPS,
    gradient=Gradient(_permute_gradient, [0, 1], [2], shape_only=["tokens", "probs"]),
)
def permute(
    tokens: Tensor,
    routing_map: Tensor,
    probs: Tensor | None,
    num_out_tokens: int | None,
    drop_and_pad: bool,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Copies each token to the experts that a map chooses, sorted by expert. It has gradients.

        permuted = cat(tokens[routing_map[:, e]] for each expert e)
        permuted_probs = cat(probs[routing_map[:, e], e] for each expert e)

    Args:
        tokens: (tokens, hidden) in float16, bfloat16 or float32.
        routing_map: (tokens, experts) in bool or int8. Without `drop_and_pad`, every row chooses
            `num_out_tokens // tokens` experts, which is below 512.
        probs: floating weights in the map's shape.
        num_out_tokens: the number of rows. By default, that of tokens.
        drop_and_pad: gives each expert `num_out_tokens // experts` rows: its first tokens, and then
            the first that did not choose it.

    Returns:
        permuted, permuted_probs or None, and int32 sorted_indices. Those hold each token's rows,
        or with `drop_and_pad` each row's token.

    Evidence: op-plugin's _op_plugin_docs.py.
    """
    checks.require_rank("tokens", tokens, 2)
    checks.limit_dtype(checks.FLOATS, tokens=tokens)
    _check_map(routing_map, tokens.shape[0], probs)
    count, experts = routing_map.shape
    rows = count if num_out_tokens is None else num_out_tokens
    checks.require(experts > 0, "routing_map has no experts.")
    checks.require(rows >= 0, f"num_out_tokens is {rows}, but it must be 0 or more.")
    if drop_and_pad:
        checks.require(rows // experts <= count, "num_out_tokens exceeds the size of routing_map.")
        source = _chosen_first(routing_map.T, rows // experts)
        moved = None if probs is None else probs.T.gather(1, source).flatten()
        return tokens.index_select(0, source.flatten()), moved, source.flatten().int()
    chosen = _experts_by_token(routing_map, rows)
    order = chosen.flatten().argsort(stable=True)
    moved = None if probs is None else probs.gather(1, chosen).flatten()[order]
    return tokens.index_select(0, order // chosen.shape[1]), moved, row_groups.inverse(order)


@operator(
    "npu_moe_token_permute_with_routing_map_grad(Tensor permuted_token_out_grad, "
    "Tensor? probs_grad, Tensor sorted_indices, Tensor routing_map, SymInt experts_num, "
    "SymInt tokens_num, bool drop_and_pad) -> (Tensor, Tensor)",
    ALL_CHIPS,
)
def permute_grad(
    grad: Tensor,
    probs_grad: Tensor | None,
    sorted_indices: Tensor,
    routing_map: Tensor,
    experts: int,
    tokens: int,
    drop_and_pad: bool,
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `npu_moe_token_permute_with_routing_map`.

        grad_tokens[t] = the sum of permuted_token_out_grad over token t's rows
        grad_probs[t, e] = probs_grad at token t's row for expert e, or 0

    Args:
        permuted_token_out_grad, probs_grad: for the forward's first two results.
        sorted_indices: the forward's third result.
        routing_map, drop_and_pad: the forward's.
        experts_num, tokens_num: the map's sizes.

    Returns:
        grad_tokens, and grad_probs or None.

    Evidence: op-plugin's derivatives.yaml.
    """
    _check_rows("permuted_token_out_grad", grad, sorted_indices)
    checks.require_shape("probs_grad", probs_grad, sorted_indices.shape)
    checks.require_shape("routing_map", routing_map, (tokens, experts))
    if drop_and_pad:
        grad_tokens = _add_to_tokens(grad, sorted_indices, tokens)
    else:
        grad_tokens = row_groups.combine(grad, _split(sorted_indices, tokens))
    if probs_grad is None:
        return grad_tokens.to(grad.dtype), None
    if not drop_and_pad:
        probs_grad = row_groups.take(probs_grad, sorted_indices)
    grad_probs = _spread(probs_grad, sorted_indices, routing_map, routing_map.shape, drop_and_pad)
    return grad_tokens.to(grad.dtype), grad_probs


def _check_rows(name: str, rows: Tensor, sorted_indices: Tensor) -> None:
    checks.require_rank(name, rows, 2)
    checks.require_shape("sorted_indices", sorted_indices, rows.shape[:1])
    checks.limit_dtype(checks.FLOATS, **{name: rows})
    checks.limit_dtype([torch.int32], sorted_indices=sorted_indices)


def _add_to_tokens(rows: Tensor, token_of_row: Tensor, tokens: int) -> Tensor:
    checks.require_indices("sorted_indices", token_of_row, 0, tokens)
    rows = wide(rows)
    return rows.new_zeros(tokens, rows.shape[1]).index_add_(0, token_of_row, rows)


def _pick(probs: Tensor, indices: Tensor, routing_map: Tensor | None, padded: bool) -> Tensor:
    """The probability that belongs to each entry of `sorted_indices`."""
    if padded:
        return probs.T.gather(1, _split(indices, probs.shape[1])).flatten()
    return probs.gather(1, _experts_by_token(routing_map, indices.shape[0])).flatten()


def _spread(
    picked: Tensor, indices: Tensor, routing_map: Tensor | None, shape: torch.Size, padded: bool
) -> Tensor:
    """The transpose of `_pick`."""
    index = (
        _split(indices, shape[1]) if padded else _experts_by_token(routing_map, indices.shape[0])
    )
    zeros = picked.new_zeros(shape[::-1] if padded else shape)
    spread = zeros.scatter_add(1, index, picked.reshape(index.shape))
    return spread.T if padded else spread


def _unpermute_gradient(call: Call, grad: Tensor) -> dict[str, Tensor]:
    indices = call.results[1:3] if call.drop_and_pad else [call.sorted_indices] * 2
    found = torch.ops.npu.npu_moe_token_unpermute_with_routing_map_grad(
        grad, *indices, call.routing_map, call.permuted_tokens, call.probs, call.drop_and_pad,
        call.restore_shape,
    )  # fmt: skip
    return {"permuted_tokens": found[0], "probs": found[1]}


_UNPERMUTE = (
    "npu_moe_token_unpermute_with_routing_map(Tensor permuted_tokens, Tensor sorted_indices, "
    "int[] restore_shape, *, Tensor? probs=None, Tensor? routing_map=None, bool drop_and_pad=False)"
)


@operator(f"{_UNPERMUTE} -> Tensor", ALL_CHIPS, composite=True)
def unpermute(
    rows: Tensor,
    indices: Tensor,
    shape: list[int],
    probs: Tensor | None,
    routing_map: Tensor | None,
    drop_and_pad: bool,
) -> Tensor:
    """Sums each token's rows after `npu_moe_token_permute_with_routing_map`. It has gradients.

        y[t] = sum over token t's rows of probs[t, the row's expert] * permuted_tokens[row]

    Args:
        permuted_tokens: (rows, hidden) in float16, bfloat16 or float32.
        sorted_indices: the permutation's third result.
        restore_shape: (tokens, hidden).
        probs: (tokens, experts) weights. By default, ones.
        routing_map: the permutation's. `probs` needs it, unless `drop_and_pad` is set.
        drop_and_pad: the permutation's.

    Returns:
        y, in the dtype of `permuted_tokens`.

    Evidence: op-plugin's MoeTokenUnpermuteWithRoutingMapKernelOpApi.cpp.
    """
    return torch.ops.npu._npu_moe_token_unpermute_with_routing_map(
        rows, indices, shape, probs=probs, routing_map=routing_map, drop_and_pad=drop_and_pad
    )[0]


@operator(
    f"_{_UNPERMUTE} -> (Tensor, Tensor, Tensor, Tensor)",
    ALL_CHIPS,
    gradient=Gradient(_unpermute_gradient, saved_results=[1, 2]),
)
def unpermute_with_indices(
    rows: Tensor,
    indices: Tensor,
    restore_shape: list[int],
    probs: Tensor | None,
    routing_map: Tensor | None,
    drop_and_pad: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """`npu_moe_token_unpermute_with_routing_map`, with what its gradient needs.

        permuted_token_id, out_index = stable_sort(sorted_indices)

    Args:
        permuted_tokens, sorted_indices, restore_shape, probs, routing_map, drop_and_pad: as for
            `npu_moe_token_unpermute_with_routing_map`.

    Returns:
        y, out_index, permuted_token_id, and the weight of each entry of `sorted_indices` or None.

    Differences: without `drop_and_pad`, the second and third results are zeros.

    Evidence: op-plugin's MoeTokenUnpermuteWithRoutingMapKernelOpApi.cpp.
    """
    _check_rows("permuted_tokens", rows, indices)
    checks.require(
        len(restore_shape) == 2 and restore_shape[0] >= 0 and restore_shape[1] == rows.shape[1],
        f"restore_shape is {restore_shape}, but it must be (tokens, {rows.shape[1]}).",
    )
    tokens = restore_shape[0]
    _check_map(routing_map, tokens, probs)
    checks.require_indices("sorted_indices", indices, 0, tokens if drop_and_pad else rows.shape[0])
    weights = None if probs is None else _pick(probs, indices, routing_map, drop_and_pad)
    if drop_and_pad:
        weighted = rows if weights is None else wide(rows) * weights.unsqueeze(1)
        token_ids, order = indices.sort(stable=True)
        total = _add_to_tokens(weighted, indices, tokens)
        return total.to(rows.dtype), order.int(), token_ids, weights
    index = _split(indices, tokens)
    total = row_groups.combine(rows, index, None if weights is None else weights.view(index.shape))
    return total.to(rows.dtype), torch.zeros_like(indices), torch.zeros_like(indices), weights


@operator(
    "npu_moe_token_unpermute_with_routing_map_grad(Tensor unpermuted_tokens_grad, "
    "Tensor out_index, Tensor permuted_token_id, Tensor? routing_map, Tensor? permuted_tokens, "
    "Tensor? probs, bool drop_and_pad, int[] restore_shape) -> (Tensor, Tensor)",
    ALL_CHIPS,
)
def unpermute_grad(
    grad: Tensor,
    out_index: Tensor,
    token_ids: Tensor,
    routing_map: Tensor | None,
    rows: Tensor | None,
    probs: Tensor | None,
    drop_and_pad: bool,
    restore_shape: list[int],
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `npu_moe_token_unpermute_with_routing_map`.

        grad_rows[row] = probs[t, e] * unpermuted_tokens_grad[t], for token t's row of expert e
        grad_probs[t, e] = dot(permuted_tokens[row], unpermuted_tokens_grad[t])

    Args:
        unpermuted_tokens_grad: (tokens, hidden) in float16, bfloat16 or float32.
        out_index, permuted_token_id: with `drop_and_pad`, the second and third results of
            `_npu_moe_token_unpermute_with_routing_map`. Otherwise both are its `sorted_indices`.
        routing_map, permuted_tokens, probs, drop_and_pad, restore_shape: the forward's.

    Returns:
        grad_rows, and grad_probs or None.

    Evidence: op-plugin's derivatives.yaml.
    """
    checks.require_rank("unpermuted_tokens_grad", grad, 2)
    checks.require_shape("unpermuted_tokens_grad", grad, restore_shape)
    checks.require_rank("out_index", out_index, 1)
    checks.require_shape("permuted_token_id", token_ids, out_index.shape)
    count = out_index.shape[0]
    checks.require_shape("permuted_tokens", rows, (count, grad.shape[1]))
    checks.limit_dtype(checks.FLOATS, unpermuted_tokens_grad=grad)
    _check_map(routing_map, grad.shape[0], probs)
    checks.require_indices("out_index", out_index, 0, count)
    if drop_and_pad:  # each row is a sum of one term, which then goes to its token
        checks.require_indices("permuted_token_id", token_ids, 0, grad.shape[0])
        indices = token_ids[row_groups.inverse(out_index)]
        grad, index = grad[indices], torch.arange(count, device=grad.device).unsqueeze(1)
    else:
        indices, index = out_index, _split(out_index, grad.shape[0])
    weights = None
    if probs is not None:
        weights = _pick(probs, indices, routing_map, drop_and_pad).view(index.shape)
    grad_rows, grad_weights = combine_backward(grad, index, weights, rows, count)
    if probs is None or grad_weights is None:
        return grad_rows.to(grad.dtype), None
    grad_probs = _spread(grad_weights, indices, routing_map, probs.shape, drop_and_pad)
    return grad_rows.to(grad.dtype), grad_probs.to(probs.dtype)
