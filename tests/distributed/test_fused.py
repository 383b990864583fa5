"""The fused communication operators, against float64 on one process."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import chips
import torch_npu
from distributed.ranks import backend_of, everyones, group_of_all, on_ranks, same, sample
from torch_npu._C._distributed_c10d import ProcessGroupHCCL

K, N = 256, 6


def operands(size, dtype, rows=(4,)):
    """Every rank's x1 and x2. Ranks share a seed."""
    if dtype == torch.int8:
        return (torch.randint(-9, 9, (size, *s), dtype=dtype) for s in ((*rows, K), (K, N)))
    return torch.randn(size, *rows, K).to(dtype), (torch.randn(size, K, N) / 16).to(dtype)


def products(x1, x2):
    return torch.stack([a.double() @ b.double() for a, b in zip(x1, x2, strict=True)])


def on_npu(**tensors):
    return {name: tensor.npu() for name, tensor in tensors.items()}


@on_ranks(1, 2, 4)
def test_matmul_all_reduce(rank, size):
    def call(x1, x2, **options):
        hcom = backend_of().get_hccl_comm_name(rank)
        return torch_npu.npu_mm_all_reduce_base(x1[rank].npu(), x2[rank].npu(), hcom, **options)

    for dtype in torch.float16, torch.bfloat16:
        x1, x2 = operands(size, dtype, (2, 3))
        bias, x3 = torch.randn(N).to(dtype), torch.randn(2, 3, N).to(dtype)
        result = call(x1, x2, **on_npu(bias=bias, x3=x3))
        assert result.dtype == dtype
        same(result, (products(x1, x2) + bias + x3).sum(0))

        q1, q2 = operands(size, torch.int8, (2, 3))
        scale, offset = (torch.rand(2, 3, N) / 64).to(dtype)
        weights = (q2.double() + offset.repeat_interleave(96, 0)[:K]) * scale.repeat_interleave(
            96, 0
        )[:K]
        scales = on_npu(antiquant_scale=scale, antiquant_offset=offset)
        same(call(x1, q2, **scales, antiquant_group_size=96), products(x1, weights).sum(0))

    scale, tokens, bias = 2.0 ** -torch.arange(4, 4 + N), torch.rand(6), sample(0, N).int()
    terms = (products(q1, q2) + bias) * scale
    result = call(q1, q2, **on_npu(dequant_scale=scale, pertoken_scale=tokens, bias=bias))
    same(result, terms.sum(0) * tokens.view(2, 3, 1))
    options = {"dequant_scale": torch_npu.npu_trans_quant_param(scale.npu()), "bias": bias.npu()}
    same(call(q1, q2, **options), terms.sum(0))
    first, second = torch.full((N,), 0.5).half(), torch.full((N,), 2.0).half()
    total = (terms / 0.5).round().clamp(-128, 127).sum(0)
    result = call(q1, q2, **options, **on_npu(comm_quant_scale_1=first, comm_quant_scale_2=second))
    same(result, (total / 4).round().clamp(-128, 127) * 2)


@on_ranks(2, 4)
def test_gathering_and_scattering_matmuls(rank, size):
    hcom = backend_of().get_hccl_comm_name(rank)
    tokens, columns = torch.rand(size, 4, 1), torch.rand(1, N) / 64
    quantised = on_npu(x1_scale=tokens[rank], x2_scale=columns) | {"comm_mode": "aiv"}
    for dtype, options in (torch.float16, {}), (torch.int8, quantised):
        x1, x2 = operands(size, dtype)
        scale = tokens.double() * columns if options else 1
        args = x1[rank].npu(), x2[rank].npu(), hcom, size
        output, gathered = torch_npu.npu_all_gather_base_mm(*args, **options)
        assert output.dtype == (torch.bfloat16 if options else dtype)
        same(output, (x1.double() @ x2[rank].double() * scale).flatten(0, 1))
        same(gathered, x1.flatten(0, 1))
        output = torch_npu.npu_mm_reduce_scatter_base(*args, **options)
        same(output, (products(x1, x2) * scale).sum(0).chunk(size)[rank])


@on_ranks(2)
def test_refusals_and_group_names(rank, size):
    options = ProcessGroupHCCL.Options()
    options.hccl_config = {"group_name": "tensor-parallel", "hccl_buffer_size": 200}
    x1, x2 = (x[rank].npu() for x in operands(size, torch.float16))
    gather, scatter = torch_npu.npu_all_gather_base_mm, torch_npu.npu_mm_reduce_scatter_base
    with group_of_all(pg_options=options) as group:
        hcom = backend_of(group).get_hccl_comm_name(rank)
        assert hcom == "tensor-parallel"
        assert gather(x1, x2, hcom, size, gather_output=False)[1].shape == (0,)
        for message, call in {
            "given as 4, but is 2": lambda: gather(x1, x2, hcom, 4),
            "k is 8, but": lambda: gather(x1[:, :8], x2[:8], hcom, size),
            "x1 has dtype float32": lambda: gather(x1.float(), x2.float(), hcom, size),
            "bias must be all zeros": lambda: scatter(x1, x2, hcom, size, bias=x2[0]),
            "divisible by world_size": lambda: scatter(x1[:3], x2, hcom, size),
            "reduce_op is 'max'": lambda: scatter(x1, x2, hcom, size, reduce_op="max"),
        }.items():
            with pytest.raises(RuntimeError, match=message):
                call()
        with chips.chip("generic"):
            data = everyones(size, 2, 2)
            result = scatter(data[rank].npu(), data[rank].npu(), hcom, size)
            same(result[0], (data @ data).sum(0)[rank])
    with pytest.raises(RuntimeError, match="no process group is named 'tensor-parallel'"):
        gather(x1, x2, hcom, size)


def test_shapes_are_inferred_without_a_group():
    with FakeTensorMode():
        x1, x2 = (torch.empty(s, dtype=torch.float16, device="npu") for s in ((8, K), (K, N)))
        assert torch_npu.npu_mm_all_reduce_base(x1, x2, "g").shape == (8, N)
        assert torch_npu.npu_mm_reduce_scatter_base(x1, x2, "g", 4).shape == (2, N)
        assert [t.shape[0] for t in torch_npu.npu_all_gather_base_mm(x1, x2, "g", 4)] == [32, 32]
        ids = torch.empty(8, 3, dtype=torch.int32, device="npu")
        rows, _, assist, _, ends, *_ = torch_npu.npu_moe_distribute_dispatch_v2(
            x1, ids, "g", 4, 0, 8
        )
        assert (rows.shape, assist.shape, ends.shape) == ((64, K), (64 * 128,), (8,))
        back = torch_npu.npu_moe_distribute_combine_v2(
            rows, ids, assist, ends, ids.float(), "g", 4, 0, 8
        )
        assert back.shape == x1.shape


@on_ranks(2, 4)
def test_products_around_an_all_to_all(rank, size):
    hcom = backend_of().get_hccl_comm_name(rank)
    before, after = torch_npu.npu_all_to_all_matmul, torch_npu.npu_matmul_all_to_all
    x, bias = torch.randn(size, 8, 4).half(), torch.randn(12).half()
    tall, short = torch.randn(4 * size, 12).half(), torch.randn(4, 12).half()
    own = x[rank].npu()
    with pytest.raises(RuntimeError, match="exists on Atlas A3"):
        after(own, short.npu(), hcom, size)
    with chips.chip("Ascend910_93"):
        rows = torch.cat(list(x), 1).chunk(size)[rank].double()
        same(before(own, tall.npu(), hcom, size, bias.npu()), (rows @ tall.double() + bias, rows))
        assert before(own, tall.npu(), hcom, size, all2all_out_flag=False)[1] is None
        whole = x.flatten(0, 1).double() @ short.double() + bias
        same(after(own, short.npu(), hcom, size, bias.npu(), [-1, -2]), whole.chunk(size, 1)[rank])
        with pytest.raises(RuntimeError, match="x1's rows, 7, must divide"):
            before(own[:7], tall.npu(), hcom, size)
        with pytest.raises(RuntimeError, match="bias has dtype"):
            after(own, short.npu(), hcom, size, bias.float().npu())


@on_ranks(2, 4)
def test_experts_products_around_an_all_to_all(rank, size):
    where = backend_of().get_hccl_comm_name(rank), size
    x, experts = torch.randn(size, 9, 4).half(), torch.randint(2 * size, (size, 9)).sort().values
    weights, shared = torch.randn(2 * size, 4, 6).half(), torch.randn(6, 4).half()
    counts = torch.stack([row.bincount(minlength=2 * size) for row in experts])
    local = slice(2 * rank, 2 * rank + 2)
    sent, received = counts[rank].tolist(), counts[:, local].flatten().tolist()
    own, arriving = x[rank].npu(), [x[experts == e].double() for e in range(2 * size)][local]
    with chips.chip("Ascend910_93"), pytest.raises(RuntimeError, match="ep_world_size is"):
        torch_npu.npu_alltoallv_gmm(own, weights[local].npu(), *where, sent, received)
    with chips.chip("generic"):
        options = on_npu(mm_x=x[rank], mm_weight=shared) | {"trans_mm_weight": True}
        y, shared_y, rows = torch_npu.npu_alltoallv_gmm(
            own, weights[local].npu(), *where, sent, received, permute_out_flag=True, **options
        )
        same(rows, torch.cat(arriving))
        same(y, torch.cat([a @ w.double() for a, w in zip(arriving, weights[local], strict=True)]))
        same(shared_y, x[rank].double() @ shared.double().T)
        back, nothing = torch_npu.npu_gmm_alltoallv(
            rows, weights[local].mT.npu(), *where, received, sent, trans_gmm_weight=True
        )
        same(back, (x[rank, :, None].double() @ weights[experts[rank]].double())[:, 0])
        assert nothing is None
        with pytest.raises(RuntimeError, match="send_counts adds up to 9"):
            torch_npu.npu_alltoallv_gmm(own[:8], weights[local].npu(), *where, sent, received)
