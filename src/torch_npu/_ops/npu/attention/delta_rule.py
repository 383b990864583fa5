"""The gated delta rule, a linear attention whose state is a matrix for each head.

For each token: S = S * exp(g), then S += beta * (v - S k) k^T, and the result is scale * S q.
"""

from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks, variants
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.attention import sequence as core

_CHUNK = 64
_RECURRENT = (
    "(Tensor query, Tensor key, Tensor value, {} state, *, Tensor? beta=None, float? scale=None, "
    "Tensor? actual_seq_lengths=None, Tensor? ssm_state_indices=None, "
    "Tensor? num_accepted_tokens=None, Tensor? g=None, Tensor? gk=None)"
)


def _prepare(
    given: dict[str, Any], state_name: str, heads_limit: int, size_limit: int
) -> list[Tensor]:
    """Check what both operators take. Return q, k, v, beta and g, with a head for each value's."""
    for name in ("beta", "scale", "actual_seq_lengths", state_name):
        checks.require(given[name] is not None, f"{name} is required.")
    query, key, value, beta, g = (given[name] for name in ("query", "key", "value", "beta", "g"))
    checks.require_rank("query", query, 3)
    tokens, key_heads, key_size = query.shape
    checks.require_shape("key", key, query.shape)
    checks.require_shape("value", value, (tokens, None, None))
    _, heads, value_size = value.shape
    checks.require(query.numel() and value.numel(), "query and value must not be empty.")
    core.check_heads(("the number of value's heads", heads), ("that of key's", key_heads))
    checks.require_shape("beta", beta, (tokens, heads))
    checks.require_shape("g", g, (tokens, heads))
    checks.require_shape(state_name, given[state_name], (None, heads, value_size, key_size))
    checks.require_rank("actual_seq_lengths", given["actual_seq_lengths"], 1)
    halves = ("query", "key", "value", "beta", state_name)
    checks.limit_dtype([torch.bfloat16], **{name: given[name] for name in halves})
    checks.limit_dtype([torch.float32], g=g)
    checks.limit_dtype([torch.int32], actual_seq_lengths=given["actual_seq_lengths"])
    checks.limit_range("the number of value's heads", heads, 1, heads_limit)
    checks.limit_range("the last size of key", key_size, 1, size_limit)
    checks.limit_range("the last size of value", value_size, 1, size_limit)
    query, key = (wide(x).repeat_interleave(heads // key_heads, 1) for x in (query, key))
    beta = wide(beta)
    return [
        query * given["scale"],
        key,
        wide(value),
        beta,
        torch.zeros_like(beta) if g is None else g,
    ]


def _spans(given: dict[str, Any]) -> list[slice]:
    lengths = given["actual_seq_lengths"].tolist()
    return core.spans("actual_seq_lengths", lengths, len(given["query"]))


@operator(f"npu_recurrent_gated_delta_rule{_RECURRENT.format('Tensor(a!)')} -> Tensor")
def recurrent(**given: Any) -> Tensor:
    query, key, value, beta, g = _prepare(given, "state", heads_limit=256, size_limit=512)
    states, slots, gk = given["state"], given["ssm_state_indices"], given["gk"]
    accepted = given["num_accepted_tokens"]
    checks.require(slots is not None, "ssm_state_indices is required.")
    checks.require_shape("ssm_state_indices", slots, query.shape[:1])
    checks.require_shape("num_accepted_tokens", accepted, given["actual_seq_lengths"].shape)
    checks.require_shape("gk", gk, query.shape)
    checks.limit_dtype([torch.int32], ssm_state_indices=slots, num_accepted_tokens=accepted)
    checks.limit_dtype([torch.float32], gk=gk)
    result = torch.zeros_like(given["value"])
    if not checks.has_values(result):
        return result

    decay = (g[..., None] if gk is None else g[..., None] + gk).exp()
    for i, span in enumerate(_spans(given)):
        length = core.size(span)
        if length == 0:
            continue
        checks.limit_range("a length in actual_seq_lengths", length, 1, 8)
        checks.require_indices("ssm_state_indices", slots[span], 0, len(states))
        if accepted is not None:
            checks.require_indices("num_accepted_tokens", accepted[i], 1, length + 1)
        own_slots = slots[span].tolist()
        state = wide(states[own_slots[0 if accepted is None else int(accepted[i]) - 1]])
        for t, slot in enumerate(own_slots, span.start):
            state = state * decay[t, :, None]
            change = beta[t, :, None, None] * (value[t, :, :, None] - state @ key[t, :, :, None])
            state = state + change * key[t, :, None]
            result[t] = (state @ query[t, :, :, None]).squeeze(-1)
            states[slot] = state
    return result


operator(
    f"npu_recurrent_gated_delta_rule_functional{_RECURRENT.format('Tensor')} -> (Tensor, Tensor)"
)(variants.on_copies(recurrent, "state"))


@operator(
    "npu_chunk_gated_delta_rule(Tensor query, Tensor key, Tensor value, *, Tensor? beta=None, "
    "Tensor? initial_state=None, Tensor? actual_seq_lengths=None, float? scale=None, "
    "Tensor? g=None) -> (Tensor, Tensor)"
)
def chunked(**given: Any) -> tuple[Tensor, Tensor]:
    inputs = _prepare(given, "initial_state", heads_limit=64, size_limit=128)
    states, result = given["initial_state"].clone(), torch.zeros_like(given["value"])
    checks.require_shape("actual_seq_lengths", given["actual_seq_lengths"], states.shape[:1])
    if not checks.has_values(result):
        return result, states
    for i, span in enumerate(_spans(given)):
        state = wide(states[i])
        for first in range(span.start, span.stop, _CHUNK):
            chunk = slice(first, min(first + _CHUNK, span.stop))
            part, state = _advance(state, *(x[chunk].transpose(0, 1) for x in inputs))
            result[chunk] = part.transpose(0, 1)
        states[i] = state
    return result, states


def _advance(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, beta: Tensor, g: Tensor
) -> tuple[Tensor, Tensor]:
    """One chunk, heads first. The tokens' corrections solve a triangular system."""
    total = g.to(state.dtype).cumsum(1)[..., None]
    since_start, between = total.exp(), (total - total.mT).tril().exp().tril()
    beta = beta[..., None]
    changes = torch.linalg.solve_triangular(
        beta * between * (key @ key.mT),
        beta * (value - since_start * (key @ state.mT)),
        upper=False,
        unitriangular=True,
    )
    result = since_start * (query @ state.mT) + (between * (query @ key.mT)) @ changes
    return result, since_start[:, -1:] * state + (changes * between[:, -1, :, None]).mT @ key
