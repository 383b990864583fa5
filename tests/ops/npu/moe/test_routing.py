import itertools

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import torch_npu
from ops.harness import FLOATS, check, to_npu
from ops.npu.quantised import Rounded, by_row, check_quantised, refused

route, finalize = torch_npu.npu_moe_init_routing_v2, torch_npu.npu_moe_finalize_routing


def routed(
    x, expert_idx, expert_num, scale=None, offset=None, active_num=-1, expert_capacity=0,
    drop_pad_mode=0, expert_tokens_num_type=0, quant_mode=-1, active_expert_range=(), **_,
):  # fmt: skip
    flat, top_k = expert_idx.flatten().tolist(), expert_idx.shape[1]
    active = range(*active_expert_range or (0, expert_num))
    queues = [[choice for choice, e in enumerate(flat) if e == expert] for expert in active]
    counts = [len(queue) for queue in queues]
    if drop_pad_mode:
        queues = [(queue + [None] * expert_capacity)[:expert_capacity] for queue in queues]
    slots = [*itertools.chain(*queues)]
    places = torch.tensor([slots.index(c) if c in slots else -1 for c in range(len(flat))])
    if not drop_pad_mode:
        slots = (slots + [None] * len(flat))[: len(flat)][: active_num if active_num > 0 else None]
    rows, row_scales = x.new_zeros(len(slots), x.shape[1]), torch.zeros(len(slots)).double()
    for slot, choice in enumerate(slots):
        if choice is not None:
            rows[slot] = x[choice // top_k]
            if quant_mode == 0:
                rows[slot] = rows[slot] * scale + offset
            elif quant_mode == 1 and scale is not None:
                rows[slot] *= scale[(flat[choice] - active[0]) % len(scale)]
            elif scale is not None:
                row_scales[slot] = scale[choice // top_k]
    if drop_pad_mode:
        rows = rows.view(expert_num, expert_capacity, -1)
    if quant_mode >= 0:
        rows, row_scales = by_row(rows) if quant_mode else (Rounded(rows), row_scales)
    busy = [[expert, count] for expert, count in zip(active, counts, strict=True) if count]
    tables = [*itertools.accumulate(counts)], counts, (busy + [[0, 0]] * expert_num)[:expert_num]
    return rows, places, torch.tensor(tables[expert_tokens_num_type]), row_scales.flatten()


def quantisation(mode, experts):
    return {
        "none": {},
        "carried": {"scale": torch.rand(7)},
        "static": {"quant_mode": 0, "scale": torch.tensor([70.0]), "offset": torch.tensor([2.5])},
        "dynamic": {"quant_mode": 1},
        "smoothed": {"quant_mode": 1, "scale": torch.rand(1, 6)},
        "by expert": {"quant_mode": 1, "scale": torch.rand(experts, 6)},
    }[mode]


MODES = ["none", "carried", "static", "dynamic", "smoothed", "by expert"]
LAYOUTS = [
    {"expert_tokens_num_type": 0},
    {"expert_tokens_num_type": 1, "active_num": 9},
    {"expert_tokens_num_type": 2, "active_expert_range": [2, 7]},
    {"expert_tokens_num_type": 1, "drop_pad_mode": 1, "expert_capacity": 2},
]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_init_routing_v2(mode, layout):
    x = torch.randn(7, 6, dtype=FLOATS[MODES.index(mode) % 3])
    options = layout | quantisation(mode, 5 if "active_expert_range" in layout else 9)
    options |= {"expert_num": 9, "expert_tokens_num_flag": True}
    once = mode == "by expert" and layout in LAYOUTS[2:]
    results = check_quantised(
        route, routed, x, torch.randint(10, (7, 3)).int(), **options, opcheck=once
    )
    assert [result.dtype for result in results[1:]] == [torch.int32, torch.int64, torch.float32]


def test_scatter_indices_and_unwanted_counts():
    x, experts = torch.ones(3, 2).char().npu(), torch.tensor([[3, 1], [0, 1], [2, 1]]).int().npu()
    _, choices, counts, _ = route(
        x, experts, expert_num=4, active_expert_range=[1, 4], row_idx_type=1
    )
    assert (choices.tolist(), counts.tolist()) == ([1, 3, 5, 4, 0, 2], [0, 0, 0])


@pytest.mark.parametrize("mode", ["static", "by expert"])
@pytest.mark.parametrize(("count_mode", "padded"), [(0, 0), (1, 0), (2, 0), (2, 1)])
def test_init_routing_quant(mode, count_mode, padded):
    def reference(*args, **options):
        rows, places, counts, row_scales = routed(*args, **options, expert_tokens_num_type=1)
        listed = None if padded else [None, counts.cumsum(0), counts][count_mode]
        return (
            rows,
            places,
            listed,
            counts if padded else None,
            None if mode == "static" else row_scales,
        )

    options = quantisation(mode, 4) | {"expert_num": 4, "expert_tokens_num_mode": count_mode}
    options |= {
        "drop_pad_mode": padded,
        "expert_capacity": 3,
        "opcheck": padded and mode == "static",
    }
    check_quantised(
        torch_npu.npu_moe_init_routing_quant, reference, torch.randn(7, 6).half(),
        torch.randint(4, (7, 2)).int(), expert_tokens_before_capacity_flag=True, **options,
    )  # fmt: skip


@pytest.mark.parametrize("active_num", [3, 99])
def test_init_routing_and_expert_tokens(active_num):
    def reference(x, row_idx, expert_idx, active_num):
        order = sorted(zip(expert_idx.flatten().tolist(), range(10), strict=True))
        rows = [row_idx.flatten()[choice].item() for _, choice in order]
        places = torch.tensor([rows.index(row) for row in range(10)])
        return (
            x[[row % 5 for row in rows[: 2 * active_num]]],
            places,
            expert_idx.flatten().sort()[0],
        )

    def totals(experts, count):
        return torch.tensor([(experts <= expert).sum() for expert in range(count)])

    arguments = (
        torch.randn(5, 3),
        torch.arange(10).int().view(2, 5).T,
        torch.randint(6, (5, 2)).int(),
    )
    once = active_num == 3
    experts = check(
        torch_npu.npu_moe_init_routing, reference, *arguments, active_num, opcheck=once
    )[2]
    ends = check(torch_npu.npu_moe_compute_expert_tokens, totals, experts.cpu(), 7, opcheck=once)
    assert ends.dtype == torch.int32


def finalized(rows, skip1, skip2, bias, scales, slots, experts, mode, k=1):
    top_k = k if scales is None else scales.shape[1]
    tokens, rows = len(slots) // top_k, rows.flatten(0, -2)
    out = rows.new_zeros(tokens, rows.shape[1]) + sum(s for s in (skip1, skip2) if s is not None)
    for token, choice in itertools.product(range(tokens), range(top_k)):
        slot = slots[token * top_k + choice if mode >= 2 else choice * tokens + token]
        row = (rows[slot] if slot >= 0 else 0) + (
            0 if bias is None else bias[experts[token, choice]]
        )
        out[token] += row * (1 if scales is None else scales[token, choice])
    return out


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mode", range(4))
def test_finalize_routing(dtype, mode):
    rows = torch.randn((3, 4, 5) if mode % 2 else (12, 5), dtype=dtype)
    slots, experts = torch.randperm(12).int() - mode % 2, torch.randint(3, (4, 3)).int()
    extras = [torch.randn(shape, dtype=dtype) for shape in [(4, 5), (4, 5), (3, 5), (4, 3)]]
    once = dtype == torch.float32 and mode == 1
    check(finalize, finalized, rows, *extras, slots, experts, mode, opcheck=once)
    check(finalize, finalized, rows, None, None, None, None, slots, None, mode, k=2)


@hypothesis.settings(max_examples=20)
@hypothesis.given(st.integers(0, 8), st.integers(1, 3), st.integers(3, 6))
def test_a_routed_layer_equals_a_loop_over_experts(count, top_k, experts):
    x, weight = torch.randn(count, 4), torch.randn(experts, 4, 4)
    probs, chosen, _ = torch_npu.npu_moe_gating_top_k_softmax(
        torch.randn(count, experts).npu(), k=top_k
    )

    def layer(x, weight, probs, chosen):
        rows, slots, ends, _ = route(x, chosen, expert_num=experts, expert_tokens_num_flag=True)
        (rows,) = torch_npu.npu_grouped_matmul(
            [rows], [weight], group_list=ends, split_item=2, group_type=0
        )
        return finalize(rows, None, None, None, probs, slots, None, 2)

    def dense(x, weight, probs, chosen):
        return torch.einsum("ti,tkio,tk->to", x, weight[chosen], probs)

    check(layer, dense, x, weight, probs.cpu(), chosen.cpu())


def test_re_routing():
    def reference(tokens, counts, per_token_scales):
        blocks = torch.arange(len(tokens)).split(counts.flatten().tolist())
        order = torch.cat([blocks[rank * 3 + expert] for expert in range(3) for rank in range(2)])
        return tokens[order], per_token_scales[order], order, counts.sum(0)

    counts, tokens = torch.tensor([[2, 0, 3], [1, 2, 1]]).int(), torch.randn(9, 4).half()
    operator = torch_npu.npu_moe_re_routing
    results = check(
        operator, reference, tokens, counts, per_token_scales=torch.rand(9), opcheck=True
    )
    assert results[3].dtype == torch.int32
    assert operator(*to_npu((tokens, counts)))[1].shape == (9,)
    refused("holds a negative size", operator, tokens, torch.tensor([[11, -1]]))
    refused("idx_type is 1, but it must be 0", operator, tokens, counts, idx_type=1)


def test_re_routing_only_warns_of_counts_that_exceed_the_rows():
    tokens, counts = torch.randn(6, 4).half(), torch.tensor([[1, 2], [4, 3]])
    with pytest.warns(UserWarning, match="covers 10 rows, but there are only 6. The chip would"):
        y, _, order, totals = torch_npu.npu_moe_re_routing(*to_npu((tokens, counts)))
    assert (order.tolist(), totals.tolist()) == ([0, 3, 4, 5, 1, 2], [5, 5])
    assert torch.equal(y.cpu(), tokens[order.cpu()])


def test_bad_arguments():
    x, experts = torch.ones(4, 2), torch.zeros(4, 1).int()
    refused("expert_num is -1", route, x, experts)
    refused("expert_idx has dtype int64", route, x, experts.long(), expert_num=2)
    refused(
        "active_expert_range is [1, 3]", route, x, experts, expert_num=2, active_expert_range=[1, 3]
    )
    refused(
        "expert_capacity is 5", route, x, experts, expert_num=2, drop_pad_mode=1, expert_capacity=5
    )
    refused("needs scale and offset", route, x, experts, expert_num=2, quant_mode=0)
    refused(
        "quant_mode=3", route, x, experts, expert_num=2, quant_mode=3, error=NotImplementedError
    )
    slots = torch.arange(4).int()
    refused("is not sorted", torch_npu.npu_moe_compute_expert_tokens, slots.flip(0), 4)
    refused("holds 4", finalize, x, None, None, None, None, slots + 1, None)
    refused("bias needs export_for_source_row", finalize, x, None, None, x, None, slots, None)
