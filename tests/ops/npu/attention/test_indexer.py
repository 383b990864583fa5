import pytest
import torch

import chips
import torch_npu
from ops.harness import check, check_registration, check_rounded_and_exact, leaves, to_npu
from ops.npu.attention.reference import band

indexer = torch_npu.npu_lightning_indexer


def scores_of(q, k, w, causal=True):
    """For (..., position, head, width)."""
    scores = torch.einsum(
        "...qn,...qnk->...qk", w, torch.einsum("...qnd,...kxd->...qnk", q, k).relu()
    )
    rows, columns = scores.shape[-2:]
    return scores.where(band(rows, columns, -99, columns - rows if causal else 99), -torch.inf)


def top(scores, count):
    values, indices = torch.nn.functional.pad(scores, (0, count), value=-torch.inf).topk(count)
    return indices.where(values.isfinite(), -1)[..., None, :], values[..., None, :]


def operands(rows=(2, 5), columns=(2, 7)):
    q, k, w = leaves((*rows, 8, 128), (*columns, 1, 128), (*rows, 8))
    return [(t.detach() / 4).requires_grad_() for t in (q, k, w)]


@pytest.mark.parametrize("mode", [0, 3])
def test_the_best_keys_and_their_gradients(mode):
    def reference(q, k, w, **_):
        return top(scores_of(q, k, w, mode == 3), 4)

    options = {"sparse_count": 4, "sparse_mode": mode, "return_value": True}
    check_rounded_and_exact(indexer, reference, *operands(), **options, opcheck=False)
    # opcheck cannot differentiate results whose first is an integer, so it takes each pass alone.
    q, k, w = (tensor.detach().half() for tensor in operands())
    if mode:
        check_registration(indexer, q, k, w, **options)
        picks = torch.ones(2, 5, 1, 4)
        check_registration(torch_npu.npu_lightning_indexer_grad, q, k, picks.half(), picks.int(), w)


def lengths(queries, keys):
    return {
        "actual_seq_lengths_query": torch.tensor(queries).int(),
        "actual_seq_lengths_key": torch.tensor(keys).int(),
    }


def test_packed_sequences():
    def reference(q, k, w, **_):
        parts = top(scores_of(q[:2], k[:3], w[:2]), 4), top(scores_of(q[2:], k[3:], w[2:]), 4)
        return [torch.cat(pair) for pair in zip(*parts, strict=True)]

    options = {"layout_query": "TND", "layout_key": "TND", "sparse_count": 4, "return_value": True}
    with chips.chip("generic"):
        check(indexer, reference, *operands([5], [9]), **lengths([2, 5], [3, 9]), **options)


def test_a_paged_key():
    def reference(q, pages, w, block_table, **_):
        keys = [pages[block_table[i]].flatten(0, 1)[:n] for i, n in enumerate([20, 9])]
        return torch.stack(
            [top(scores_of(q[i], keys[i], w[i]), 12)[0] for i in (0, 1)]
        ), q.new_empty(0)

    tensors = [tensor.detach().bfloat16() for tensor in operands((2, 3), (4, 16))]
    options = {"block_table": torch.tensor([[3, 1], [2, 0]]).int(), "layout_key": "PA_BSND"}
    check(indexer, reference, *tensors, **lengths([3, 3], [20, 9]), **options, sparse_count=12)
    with pytest.raises(RuntimeError, match="sparse_count is 3000"):
        indexer(*to_npu(tensors), **to_npu(options | lengths([3, 3], [20, 9])), sparse_count=3000)


@pytest.mark.parametrize("paged", [False, True])
def test_quantised_operands(paged):
    def reference(q, k, w, q_scale, k_scale, *_, **__):
        return top(scores_of(q * q_scale[..., None], k * k_scale[..., None], w), 4)[0]

    q, k = (torch.randint(-128, 128, size).char() for size in [(2, 3, 8, 128), (2, 16, 1, 128)])
    factors = [torch.rand(size).half() for size in [(2, 3, 8), (2, 3, 8), (2, 16, 1)]]
    paging = {"block_table": torch.tensor([[0], [1]]).int(), "layout_key": "PA_BSND"}
    options = paging | lengths([3, 3], [16, 16]) if paged else {}
    operator = torch_npu.npu_quant_lightning_indexer
    check(operator, reference, q, k, *factors, 0, 0, sparse_count=4, **options, opcheck=paged)


def statistics(scores):
    maximum = scores.amax(-1)
    return maximum, (scores - maximum[..., None]).exp().sum(-1)


def test_softmax_statistics():
    def reference(q, k, w):
        return [statistic[:, None] for statistic in statistics(scores_of(q, k, w))]

    tensors = [tensor.detach() for tensor in operands()]
    check_rounded_and_exact(torch_npu.npu_dense_lightning_indexer_softmax_lse, reference, *tensors)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("layout", ["BSND", "TND"])
def test_divergence_and_its_gradients(sparse, layout):
    width, kv_heads = (512, 1) if sparse else (128, 32)
    index = [tensor.detach().half() for tensor in operands()]
    shapes = (2, 5, 32, width), (2, 7, kv_heads, width), (2, 5, 32, 64), (2, 7, kv_heads, 64)
    q, k, q_rope, k_rope = (torch.randn(shape).half() for shape in shapes)

    exact = [tensor.double().requires_grad_() for tensor in index]
    scores, picks = scores_of(*exact), top(scores_of(*index), 4)[0].int()
    if sparse:
        scores = scores.where((picks[..., 0, :, None] == torch.arange(7)).any(2), -torch.inf)
    seen = scores.isfinite()
    queries, keys = (torch.cat(p, -1).double().transpose(1, 2) for p in [(q, q_rope), (k, k_rope)])
    attention = (queries @ keys.mT * 0.05).where(seen[:, None], -torch.inf)
    target = attention.softmax(-1).mean(1)[seen]
    loss = (target * (target.log() - scores.log_softmax(-1)[seen])).sum()
    expected = [*torch.autograd.grad(loss, exact), loss.detach()[None]]

    saved = [t.float().unflatten(1, (kv_heads, -1)).mT for t in statistics(attention)]
    if not sparse:
        saved += [t.detach().float()[:, None] for t in statistics(scores)]
    tokens = [q_rope, k_rope, q, k, *index]
    tokens += [torch.nn.functional.pad(picks, (0, 1020), value=-1)] if sparse else []
    options = {"layout": layout}
    if layout == "TND":
        options |= {"actual_seq_qlen": [5, 10], "actual_seq_klen": [7, 14]}
        tokens, saved = (
            [t.flatten(0, 1) for t in tokens],
            [t.transpose(0, 1).flatten(1, 2) for t in saved],
        )
        expected[:3] = [grad.flatten(0, 1) for grad in expected[:3]]
    name = f"npu_{'sparse' if sparse else 'dense'}_lightning_indexer_grad_kl_loss"
    check(
        getattr(torch_npu, name), lambda *_, **__: expected, *tokens[2:], *saved, 0.05,
        query_rope=tokens[0], key_rope=tokens[1], **options, opcheck=layout == "BSND" and "static",
    )  # fmt: skip
