import pytest
import torch

import torch_npu
from ops.npu.serving import bfloat, expect, int32, refuses


def inputs(tokens):
    query, key = (torch.nn.functional.normalize(bfloat(tokens, 2, 8), dim=-1) for _ in range(2))
    return {
        "query": query,
        "key": key,
        "value": bfloat(tokens, 4, 6),
        "beta": torch.rand(tokens, 4).bfloat16(),
        "g": -torch.rand(tokens, 4) / 4,
    }


def step(state, given, t):
    """The rule in its matrix form, for one token. Returns the result and the new state."""
    q, k = (given[name][t].double()[[0, 0, 1, 1], :, None] for name in ("query", "key"))
    v, beta = given["value"][t].double()[..., None], given["beta"][t].double()[:, None, None]
    decay = given["g"][t].double()[:, None] + (given["gk"][t] if "gk" in given else torch.zeros(8))
    state = state.double() @ decay.exp().diag_embed() @ (torch.eye(8) - beta * k @ k.mT)
    state = state + beta * v @ k.mT
    return 0.5 * (state @ q)[..., 0], state


@pytest.mark.parametrize("accepted", [None, [2, 3]])
def test_recurrent(accepted):
    given, slots = inputs(5) | {"gk": -torch.rand(5, 4, 8)}, [4, 0, 2, 5, 1]
    before, results = bfloat(6, 4, 6, 8), []
    after = before.double()
    for tokens, count in zip([range(2), range(2, 5)], accepted or [1, 1], strict=True):
        state = before[slots[tokens[count - 1]]]
        for t in tokens:
            result, state = step(state, given, t)
            results.append(result)
            after[slots[t]] = state
    given |= {"state": before, "scale": 0.5, "actual_seq_lengths": int32([2, 3])}
    given |= {
        "ssm_state_indices": int32(slots),
        "num_accepted_tokens": accepted and int32(accepted),
    }
    operator, result, once = (
        torch_npu.npu_recurrent_gated_delta_rule,
        torch.stack(results),
        bool(accepted),
    )
    expect(operator, result, **given, writes={"state": after}, opcheck=once)
    expect(
        torch_npu.npu_recurrent_gated_delta_rule_functional, (result, after), **given, opcheck=once
    )
    refuses(operator, "scale is required", **given | {"scale": None})
    refuses(operator, "value has dtype float16", **given | {"value": given["value"].half()})


def test_chunked():
    given, before, results = inputs(140), bfloat(2, 4, 6, 8), []
    after = before.double()
    for t in range(140):
        result, after[int(t >= 133)] = step(after[int(t >= 133)], given, t)
        results.append(result)
    expect(
        torch_npu.npu_chunk_gated_delta_rule, (torch.stack(results), after), **given, scale=0.5,
        initial_state=before, actual_seq_lengths=int32([133, 7]), opcheck=True,
    )  # fmt: skip
