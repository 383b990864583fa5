import pytest
import torch

import torch_npu
from ops.harness import check
from ops.npu.serving import attention, block_table, expect, half, int8, int32, paginate, refuses

COUNTS, LENGTHS = [2, 3], [20, 7]
BLOCKS = int32([[[9, 0, 4], [9, 3, -1], [0, 0, 0]], [[2, 0, -1], [3, 1, 2], [3, -1, -1]]])[
    :, :, None
]
OPTIONS = {"sparse_block_size": 2, "attention_mode": 2}


def selected(query, key, value, causal=True):
    """The result, the largest scores and the sums, for a batch padded to three queries."""
    result, peaks, sums = (
        query.new_zeros(2, 3, 2, 512).double(),
        *(torch.zeros(2, 1, 3, 2).double() for _ in range(2)),
    )
    for b, (count, length) in enumerate(zip(COUNTS, LENGTHS, strict=True)):
        for t in range(count):
            last = length - count + t if causal else length - 1
            seen = [j for j in range(last + 1) if j // 2 in BLOCKS[b, t]]
            mixed, lse = attention(query[b, t, None], key[b, seen], value[b, seen], 0.04)
            peak = (query[b, t].double() @ key[b, seen, 0].double().T * 0.04).amax(1)
            result[b, t], peaks[b, 0, t], sums[b, 0, t] = mixed[0], peak, (lse[0] - peak).exp()
    return result, peaks, sums


def packed(x, lengths):
    return torch.cat([part[:n] for part, n in zip(x, lengths, strict=True)])


@pytest.mark.parametrize("mode", [0, 3])
def test_results_and_gradients(mode):
    def reference(query, key, value, *_, query_rope, key_rope, **__):
        whole = torch.cat([query, query_rope], -1), torch.cat([key, key_rope], -1)
        return selected(*whole, value, causal=mode == 3)

    shapes = (3, 2, 512), (20, 1, 512), (20, 1, 512), (3, 2, 64), (20, 1, 64)
    q, k, v, q_rope, k_rope = (half(2, *shape).requires_grad_() for shape in shapes)
    check(
        torch_npu.npu_sparse_flash_attention, reference, q, k, v, BLOCKS, 0.04, **OPTIONS,
        query_rope=q_rope, key_rope=k_rope, actual_seq_lengths_query=int32(COUNTS),
        actual_seq_lengths_kv=int32(LENGTHS), sparse_mode=mode, return_softmax_lse=True,
        opcheck=mode == 3,
    )  # fmt: skip


@pytest.mark.parametrize("layout", ["TND", "PA_BSND"])
def test_packed_queries(layout):
    query, key, table = half(2, 3, 2, 576), half(2, 20, 1, 576), block_table(LENGTHS, 16)
    result = packed(selected(query, key, key[..., :512])[0], COUNTS)
    if layout == "TND":
        key, options = packed(key, LENGTHS), {"actual_seq_lengths_kv": int32([20, 27])}
    else:
        key = paginate(key, table, 16)
        options = {"actual_seq_lengths_kv": int32(LENGTHS), "block_table": table}
    (q, q_rope), (k, k_rope) = packed(query, COUNTS).split(512, -1), key.split(512, -1)
    inputs = q, k, k, packed(BLOCKS, COUNTS), 0.04
    options |= {
        "query_rope": q_rope,
        "key_rope": k_rope,
        "layout_query": "TND",
        "layout_kv": layout,
    }
    operator, nothing = torch_npu.npu_sparse_flash_attention, torch.empty(0)
    refuses(operator, "'TND' needs actual_seq_lengths_query", *inputs, **options, **OPTIONS)
    options["actual_seq_lengths_query"] = int32([2, 5])
    expect(operator, (result, nothing, nothing), *inputs, **options, **OPTIONS)


def test_quantised_keys():
    query, stored, rope = half(2, 3, 2, 576), int8(2, 20, 1, 512), half(2, 20, 1, 64)
    scales = torch.rand(2, 20, 1, 4) / 50
    real = stored * scales.double().repeat_interleave(128, -1)
    key = torch.cat([stored, rope.view(torch.int8), scales.view(torch.int8)], -1)
    expect(
        torch_npu.npu_kv_quant_sparse_flash_attention,
        selected(query, torch.cat([real, rope], -1), real)[0], query, key, key, BLOCKS, 0.04, 2, 2,
        **OPTIONS, actual_seq_lengths_query=int32(COUNTS), actual_seq_lengths_kv=int32(LENGTHS),
        opcheck=True,
    )  # fmt: skip
