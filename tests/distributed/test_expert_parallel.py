"""Dispatching tokens to experts on other ranks and combining the results, against float64."""

import warnings

import pytest
import torch

import chips
import torch_npu
from distributed.ranks import backend_of, on_ranks, same

A3, TOKENS, WIDTH = "Ascend910_93", 5, 32


def operators(version="_v2"):
    names = (f"npu_moe_distribute_{step}{version}" for step in ("dispatch", "combine"))
    return (getattr(torch_npu, name) for name in names)


def on_npu(**tensors):
    return {name: tensor.npu() for name, tensor in tensors.items()}


def batches(size, experts, k=2):
    """Every rank's tokens, choices and weights. Ranks share a seed."""
    ids = torch.rand(size, TOKENS, experts).topk(k).indices.int()
    return torch.randn(size, TOKENS, WIDTH).half(), ids, torch.rand(size, TOKENS, k)


def place(rank, size, experts):
    return backend_of().get_hccl_comm_name(rank), size, rank, experts


@on_ranks(2, 4)
def test_tokens_go_to_their_experts_and_come_back(rank, size):
    experts, tokens, k = 2 * size, 5, 3
    where = place(rank, size, experts)
    for version, special in ("", 0), ("_v2", 0), ("_v2", 1):
        dispatch, combine = operators(version)
        x, weights = torch.randn(size, tokens, 32).half(), torch.rand(size, tokens, k)
        ids = torch.rand(size, tokens, experts + 2 * special).topk(k).indices.int()
        active = torch.rand(size, tokens, k) < (0.7 if special else 1)
        options = {"zero_expert_num": 1, "copy_expert_num": 1} if special else {}
        options |= on_npu(x_active_mask=active[rank]) if special else {}
        chosen = [(ids == expert) & active for expert in (2 * rank, 2 * rank + 1)]
        arriving = torch.cat([x[choice.any(-1)] for choice in chosen])
        count, own = len(arriving), (x[rank].npu(), ids[rank].npu())

        rows, _, places, totals, ends, _, row_weights = dispatch(
            *own, *where, expert_scales=weights[rank].npu(), **options
        )
        assert len(rows) == size * tokens * 2
        same(rows[:count], arriving)
        same(totals, torch.stack([choice.sum() for choice in chosen]))
        same(row_weights[:count], torch.cat([weights[choice] for choice in chosen]))

        # Expert e multiplies by 2**e. Then come a zero expert and a copy expert.
        gains = torch.cat([2.0 ** torch.arange(experts), torch.tensor([0.0, 1.0])])
        rows[:count] *= gains[2 * rank :][:2].repeat_interleave(totals.cpu())[:, None].half().npu()
        copied = {"ori_x": own[0]} if special else {}
        result = combine(
            rows, own[1], places, ends, weights[rank].npu(), *where, **options, **copied
        )
        factor = (weights.double() * gains[ids.long()] * active).sum(-1, keepdim=True)
        same(result, (x * factor)[rank])

        smoothing = torch.rand(experts, 32) + 0.5
        rows, scales, _, totals, *_ = dispatch(
            *own, *where, scales=smoothing.npu(), quant_mode=2, expert_token_nums_type=0, **options
        )
        exact = torch.cat([x[c.any(-1)] * smoothing[2 * rank + i] for i, c in enumerate(chosen)])
        same(scales[:count], exact.double().abs().amax(1) / 127)
        assert (rows[:count].cpu() - exact / scales[:count, None].cpu()).abs().max() <= 0.5001
        assert totals[-1] == count


@on_ranks(2, 4)
def test_shared_experts_on_ranks_of_their_own(rank, size):
    cases = [("", 1, 1), ("_v2", 1, 1), ("", 1, 2), ("_v2", 2, 2), ("_v2", 1, 3), ("_v2", 3, 3)]
    for version, shared, hosts in cases[: 2 if size == 2 else None]:
        dispatch, combine = operators(version)
        experts, copies = 3 * (size - hosts), hosts // shared
        x, ids, weights = batches(size, experts)
        active = torch.arange(TOKENS) < torch.randint(3, TOKENS + 1, (size, 1))
        options = {"shared_expert_num": shared, "shared_expert_rank_num": hosts}
        options |= on_npu(x_active_mask=active[rank])
        own, where = (x[rank].npu(), ids[rank].npu()), place(rank, size, experts)

        # The tokens that each of this rank's experts gets. Shared ones are numbered first.
        if rank < hosts:
            senders = torch.arange(size)[:, None] % copies == rank % copies
            held, room = {rank // copies: active & senders}, TOKENS * -(-size // copies)
        else:
            mine = range(3 * (rank - hosts), 3 * (rank - hosts + 1))
            held, room = {shared + e: active & (ids == e).any(-1) for e in mine}, TOKENS * size * 2
        counts = torch.stack([chosen.sum(1) for chosen in held.values()])
        arriving = torch.cat([x[chosen] for chosen in held.values()])
        owners = torch.tensor(list(held)).repeat_interleave(counts.sum(1))
        gains = 2.0 ** torch.arange(shared + experts) / 64
        smoothing, count = torch.rand(shared + experts, WIDTH) + 0.5, len(arriving)

        with chips.chip(A3):
            rows, _, places, totals, ends, *_ = dispatch(*own, *where, **options)
            assert len(rows) == room
            same(rows[:count], arriving)
            same(totals, counts.sum(1))
            same(ends, counts.flatten().cumsum(0))
            rows[:count] *= gains[owners, None].half().npu()
            result = combine(rows, own[1], places, ends, weights[rank].npu(), *where, **options)
            scales = dispatch(*own, *where, scales=smoothing.npu(), quant_mode=2, **options)[1]
        factor = (weights.double() * gains[shared + ids.long()]).sum(-1) + gains[:shared].sum()
        same(result, (x * (factor * active)[..., None])[rank])
        same(scales[:count], (arriving.double() * smoothing[owners]).abs().amax(1) / 127)


@on_ranks(2)
def test_the_arguments_that_vllm_ascend_passes(rank, size):
    """It hands back every result of the dispatch, or else an uninitialised `tp_send_counts`."""
    (dispatch, combine), (x, ids, weights) = operators(), batches(size, 4)
    own, where, scales = (x[rank].npu(), ids[rank].npu()), place(rank, size, 4), weights[rank].npu()
    tensor_parallel = {"group_tp": where[0], "tp_world_size": 1, "tp_rank_id": 0}
    for chip, options, sent in (
        ("Ascend910B", {}, {}),
        ("Ascend910B", {"comm_alg": "hierarchy"}, {"expert_scales": scales}),
        (A3, tensor_parallel, {}),
        (A3, tensor_parallel | {"comm_alg": "hierarchy"}, {"expert_scales": scales}),
    ):
        options = options | {"expert_shard_type": 0, "shared_expert_rank_num": 0, "global_bs": 16}
        with chips.chip(chip), warnings.catch_warnings():
            warnings.simplefilter("error")
            rows, _, places, _, ends, tp, row_scales = dispatch(*own, *where, **options, **sent)
            for counts in (tp, torch.full((1,), -7).int().npu()) if chip == A3 else [None]:
                handed = {"tp_send_counts": counts, "expand_scales": row_scales}
                result = combine(rows, own[1], places, ends, scales, *where, **options, **handed)
                same(result, (x * weights.double().sum(-1, keepdim=True))[rank])


@on_ranks(2)
def test_the_hierarchy_needs_the_weights_to_travel(rank, size):
    (dispatch, combine), (x, ids, weights) = operators(), batches(size, 4)
    own, where = (x[rank].npu(), ids[rank].npu()), place(rank, size, 4)
    expected = (x * weights.double().sum(-1, keepdim=True))[rank]
    rows, _, places, _, ends, _, unweighted = dispatch(*own, *where, comm_alg="hierarchy")
    arguments = rows, own[1], places, ends, weights[rank].npu(), *where
    with pytest.warns(UserWarning, match="the dispatch must get the combine's expert_scales"):
        same(combine(*arguments, comm_alg="hierarchy", expand_scales=unweighted), expected)
    for wrong in None, unweighted[1:], unweighted.half():
        with pytest.raises(RuntimeError, match="needs the dispatch's last result as expand_scales"):
            combine(*arguments, comm_alg="hierarchy", expand_scales=wrong)
        with chips.chip("generic"):
            same(combine(*arguments, comm_alg="hierarchy", expand_scales=wrong), expected)


@on_ranks(4)
def test_refusals(rank, size):
    (dispatch, combine), (x, ids, weights) = operators(), batches(size, 4)
    own, where = (x[rank].npu(), ids[rank].npu()), place(rank, size, 4)
    rows, _, places, _, ends, *_ = dispatch(*own, *where)
    arguments = rows, own[1], places, ends, weights[rank].npu(), *where
    for chip, shared, hosts, message in (
        ("Ascend910B", 1, 2, "shared_expert_rank_num above 0 exists on Atlas A3, but"),
        (A3, 2, 0, "shared_expert_num is 2, but it must be from 0 to 1"),
        (A3, 0, 2, "multiple of a positive shared_expert_num, which is 0"),
        (A3, 2, 3, "shared_expert_rank_num is 3, but"),
        (A3, 1, 4, "below ep_world_size, 4"),
        (A3, 1, 1, "multiple of ep_world_size less shared_expert_rank_num, 3"),
    ):
        for operator, args in (dispatch, (*own, *where)), (combine, arguments):
            with chips.chip(chip), pytest.raises(RuntimeError, match=message):
                operator(*args, shared_expert_num=shared, shared_expert_rank_num=hosts)
    with chips.chip(A3), pytest.raises(RuntimeError, match="shared_expert_num is 2, but"):
        next(operators(""))(*own, *where, shared_expert_num=2, shared_expert_rank_num=2)
    with chips.chip("generic"):
        same(dispatch(*own, *where, shared_expert_num=2)[0], rows.cpu())
    with pytest.raises(RuntimeError, match="global_bs is 3, but"):
        combine(*arguments, global_bs=3)
    for name, value in {"tp_world_size": 2, "elastic_info": ends}.items():
        with pytest.raises(NotImplementedError, match=name):
            combine(*arguments, **{name: value})


@on_ranks(2)
def test_constant_experts_mix_the_token_with_a_vector(rank, size):
    (dispatch, combine), where = operators(), place(rank, size, 2)
    x, ids, weights = (part[rank] for part in batches(size, experts=6, k=4))
    names = "const_expert_alpha_1", "const_expert_alpha_2", "const_expert_v"
    first, second, vector = tables = torch.randn(3, 2, WIDTH).half()
    special = {"zero_expert_num": 1, "copy_expert_num": 1, "const_expert_num": 2}
    with pytest.raises(RuntimeError, match="const_expert_num above 0 exists on Atlas A3"):
        dispatch(x.npu(), ids.npu(), *where, **special)
    with chips.chip(A3):
        rows, _, places, _, ends, *_ = dispatch(x.npu(), ids.npu(), *where, **special)
        arguments = rows, ids.npu(), places, ends, weights.npu(), *where
        given = on_npu(ori_x=x, **dict(zip(names, tables, strict=True)))
        x = x.double()
        constants = [first[i] * x + second[i].double() * vector[i] for i in range(2)]
        outputs = torch.stack([x, x, 0 * x, x, *constants], 1)  # the routed experts change nothing
        chosen = outputs[torch.arange(TOKENS)[:, None], ids.long()]
        same(combine(*arguments, **special, **given), (weights[..., None] * chosen).sum(1))
        with pytest.raises(RuntimeError, match="constant experts need const_expert_alpha_1"):
            combine(*arguments, **special, ori_x=given["ori_x"])


@on_ranks(2)
def test_a_combine_with_a_residual_and_a_norm(rank, size):
    (dispatch, _), where = operators(), place(rank, size, 4)
    x, ids, _ = (part[rank] for part in batches(size, experts=4))
    x, weights = x.bfloat16(), torch.tensor([0.5, 1.5]).repeat(TOKENS, 1)  # so the sum is exact
    residual, gamma = torch.randn(TOKENS, 1, WIDTH).bfloat16(), torch.randn(WIDTH).bfloat16()
    fused = torch_npu.npu_moe_distribute_combine_add_rms_norm
    with chips.chip(A3):
        rows, _, places, _, ends, *_ = dispatch(x.npu(), ids.npu(), *where)
        arguments = rows, ids.npu(), places, ends, weights.npu(), residual.npu()
        total = 2 * x.double()[:, None] + residual
        rstd = (total.square().mean(-1, keepdim=True) + 0.1).rsqrt()
        same(
            fused(*arguments, gamma.npu(), *where, norm_eps=0.1),
            (total * rstd * gamma, rstd, total),
        )
        with pytest.raises(RuntimeError, match="gamma has dtype"):
            fused(*arguments, gamma.half().npu(), *where)
