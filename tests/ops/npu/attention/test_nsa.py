import itertools

import pytest
import torch

import torch_npu
from ops.harness import FLOATS, check, check_rounded_and_exact, leaves, to_npu
from ops.npu.attention.reference import attend, band, join, split


def compress(x, weight):
    return torch.einsum("knd,kn->nd", x, weight)


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_compress(dtype):
    def reference(x, weight, *_, **__):
        return torch.stack([compress(x[start : start + 32], weight) for start in (0, 16, 60)])

    check(
        torch_npu.npu_nsa_compress, reference, *leaves((92, 2, 16), (32, 2), dtype=dtype), 32, 16,
        actual_seq_len=[50, 60, 92], opcheck=dtype == torch.float16,
    )  # fmt: skip


def importance(q, k, scale, blocks, visible=None):
    """For blocks of 64 keys, compressed 32 at a time with a stride of 16."""
    p = attend(q, k, torch.eye(k.shape[1]).double().expand(len(k), -1, -1), scale, visible)[0]
    shares = torch.zeros(k.shape[1], blocks).double()
    for j, m, n in itertools.product(range(blocks), range(4), range(2)):
        if 0 <= (key := 4 * (j + 1) - m - n) < k.shape[1]:
            shares[key, j] += 1
    return (p.detach() @ shares).unflatten(0, (len(k), -1)).sum(1).transpose(0, 1)


def test_compress_attention():
    visible, forced = band(5, 18, -99, 12), torch.eye(5).bool()

    def reference(q, k, v, *_, **__):
        results, picks = [], []
        parts = [5, 4], split(q, [5, 8]), split(k, [18, 32]), split(v, [18, 32])
        for blocks, q, k, v in zip(*parts, strict=True):
            seen = visible[: q.shape[1], : k.shape[1]]
            results.append(attend(q, k, v, 0.3, seen))
            bonus = 100 * forced[: q.shape[1], None, :blocks]
            picks.append((importance(q, k, 0.3, blocks, seen) + bonus).topk(3).indices)
        out, *statistics = join(results)
        return out, torch.cat(picks), *statistics

    tensors = leaves((8, 4, 16), (32, 2, 16), (32, 2, 8))
    check_rounded_and_exact(
        torch_npu.npu_nsa_compress_attention, reference, *tensors,
        0.3, 4, 32, 16, 64, 3, topk_mask=forced, atten_mask=~visible, actual_seq_qlen=[5, 8],
        actual_cmp_seq_kvlen=[18, 32], actual_sel_seq_kvlen=[5, 9],
    )  # fmt: skip


def selected(indices, keys):
    """From (row, 2 key heads, count) to (4 heads, row, key), for blocks of 16."""
    chosen = (indices[..., None] == torch.arange(keys) // 16).any(2)
    return chosen.transpose(0, 1).repeat_interleave(2, 0)


@pytest.mark.parametrize("causal", [False, True])
def test_select_attention(causal):
    def reference(q, k, v, indices, *_, **__):
        parts = indices.split([20, 3]), split(q, [20, 23]), split(k, [48, 96]), split(v, [48, 96])
        results = [
            attend(q, k, v, 0.1, selected(i, 48) & band(len(i), 48, -99, 0 if causal else 99))
            for i, q, k, v in zip(*parts, strict=True)
        ]
        return join(results, heads_first=False)

    indices = torch.rand(23, 2, 3).argsort()[..., :2].int()
    arguments = *leaves((23, 4, 192), (96, 2, 192), (96, 2, 128)), indices, 0.1, 4, 16, 2
    options = {"actual_seq_qlen": [20, 23], "actual_seq_kvlen": [48, 96]}
    options["atten_mask"] = ~band(16, 16, -99, 0) if causal else None
    check_rounded_and_exact(
        torch_npu.npu_nsa_select_attention, reference, *arguments, **options, opcheck=causal
    )


TABLE = torch.tensor([[4, 0, 2], [1, 5, 3]]).int()


def cached(pages, i, length):
    return pages[TABLE[i]].flatten(0, 1)[:length]


def test_compress_into_a_cache():
    def reference(x, weight, slots, *_, cache, **__):
        cache[slots[0]] = compress(cached(x, 0, 48)[16:], weight)
        return cache

    x, weight, cache = (
        torch.randn(shape).half() for shape in [(6, 16, 2, 16), (32, 2), (4, 2, 16)]
    )
    check(
        torch_npu.npu_nsa_compress_infer, reference, x, weight, torch.tensor([2, 1]).int(), 32, 16,
        16, block_table=TABLE, actual_seq_len=[48, 40], cache=cache, opcheck=True,
    )  # fmt: skip


def decoding():
    return [torch.randn(shape).half() for shape in [(2, 4, 16), (6, 16, 32), (6, 16, 16)]]


def sequences(q, k, v, lengths):
    for i, length in enumerate(lengths):
        yield (
            q[i, :, None],
            *(cached(t, i, length).view(length, 2, -1).transpose(0, 1) for t in (k, v)),
        )


def test_compress_attention_while_decoding():
    def reference(*tensors, **_):
        outs, picks = [], []
        for (q, k, v), blocks in zip(sequences(*tensors[:3], [40, 23]), [11, 6], strict=True):
            outs.append(attend(q, k, v, 0.3)[0][:, 0])
            best = importance(q, k, 0.3, blocks)[0, :, 1:-2].topk(2).indices + 1
            picks.append(torch.cat([torch.tensor([[0, blocks - 2, blocks - 1]] * 2), best], 1))
        return torch.stack(outs), torch.stack(picks)

    operator, arguments = torch_npu.npu_nsa_compress_attention_infer, (0.3, 4, 2, 64, 5, 16, 32, 16)
    options = {"block_table": TABLE, "actual_cmp_seq_kvlen": [40, 23]}
    check(operator, reference, *decoding(), *arguments, **options, opcheck=True)
    with pytest.raises(NotImplementedError, match="more than one query token"):
        operator(*to_npu(decoding()), *arguments, **to_npu(options), actual_seq_qlen=[2])


def test_select_attention_while_decoding():
    def reference(q, k, v, indices, *_, **__):
        parts = zip(indices[:, None], sequences(q, k, v, [40, 23]), strict=True)
        return torch.stack([attend(*t, 0.3, selected(i, t[1].shape[1]))[0][:, 0] for i, t in parts])

    indices = torch.tensor([[[2, 0], [1, -1]], [[1, 0], [1, -1]]]).int()
    operator, arguments = torch_npu.npu_nsa_select_attention_infer, (0.3, 4, 2, 16, 2, 16)
    options = {"layout": "TND", "block_table": TABLE, "actual_seq_kvlen": [40, 23]}
    check(operator, reference, *decoding(), indices, *arguments, **options, opcheck=True)
    with pytest.raises(RuntimeError, match="topk_indices holds 3"):
        operator(*to_npu([*decoding(), indices + 1]), *arguments, **to_npu(options))
