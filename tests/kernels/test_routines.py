"""The hand-written kernels, through their operators and against float64."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import torch_npu
from launches import assert_same_bits_on_any_threads, cpu_engine_only, on_our_kernels
from torch_npu._kernels.processor import processor
from torch_npu.emulator.testing import assert_close

pytestmark = cpu_engine_only
HALF, BRAIN = torch.float16, torch.bfloat16


def check_product(rows, depth, columns, dtype, transposed, acl_format):
    x = torch.randn(rows, depth).to(dtype)
    weight = torch.randn((columns, depth) if transposed else (depth, columns)).to(dtype)
    stored = torch_npu.npu_format_cast(weight.npu(), acl_format)
    with on_our_kernels(*["mm"] * (processor().runs_tiles and (rows <= 4 or acl_format == 29))):
        product = x.npu() @ (stored.T if transposed else stored)
    assert_close(product, x.double() @ (weight.T if transposed else weight).double(), terms=depth)


@pytest.mark.parametrize("transposed", [True, False])
def test_a_thin_product(transposed):
    check_product(7, 208, 112, HALF, transposed, 29)


@pytest.mark.parametrize("seed", range(24))
def test_drawn_thin_products(seed):
    draw = random.Random(seed)
    transposed, acl_format = seed % 2, (2, 29)[seed // 2 % 2]
    dense, other = 16 * draw.randint(9, 70), draw.randint(120, 900)
    depth, columns = (dense, other) if transposed else (other, dense)
    check_product(
        draw.randint(1, 32), depth, columns, draw.choice([HALF, BRAIN]), transposed, acl_format
    )


def test_drawn_infinities_stay_in_their_row_and_column():
    x, weight = torch.randn(3, 256).half(), torch.randn(256, 272).half()
    x[2, 255], weight[0, 271] = math.inf, math.nan
    for stored in weight.npu(), weight.T.contiguous().npu().T:
        assert_close(x.npu() @ stored, x.double() @ weight.double(), terms=256)


@pytest.mark.parametrize("transposed", [True, False])
def test_drawn_experts_and_int8_weights(called, transposed):
    def stored(weight):
        return weight.mT.contiguous().npu().mT if transposed else weight.npu()

    x, weights, ends = (
        torch.randn(21, 144).to(BRAIN),
        torch.randn(4, 144, 176).to(BRAIN),
        [5, 5, 6, 19],
    )
    (found,) = torch_npu.npu_grouped_matmul(
        [x.npu()],
        [stored(weights)],
        group_list=torch.tensor(ends).npu(),
        split_item=3,
        group_type=0,
    )
    parts = [
        part.double() @ w.double()
        for part, w in zip(x[:19].tensor_split(ends[:3]), weights, strict=True)
    ]
    assert_close(found, F.pad(torch.cat(parts), (0, 0, 0, 2)), terms=144)

    weight, (scale, offset) = (
        torch.randint(-128, 128, (144, 176)).char(),
        torch.randn(2, 176).to(BRAIN),
    )
    scale = scale / 64
    found = torch_npu.npu_weight_quant_batchmatmul(
        x.npu(), stored(weight), scale.npu(), offset.npu()
    )
    assert_close(found, x.double() @ ((weight + offset.double()) * scale), terms=144)
    assert called == ["thin_product"] * 2 * processor().runs_tiles


def test_int8_sums_are_exact_at_the_extremes():
    x, weight = torch.full((5, 4096), -128).char(), torch.full((4096, 48), 127).char()
    weight[::2, 1], x[1, 1:] = -128, 127
    found = torch_npu.npu_quant_matmul(
        x.npu(), weight.npu(), torch.ones(1).npu(), output_dtype=torch.int32
    )
    assert torch.equal(found.cpu().long(), x.long() @ weight.long())


@pytest.mark.parametrize("by_row", [False, True])
def test_drawn_int8_sums_are_scaled_and_rounded_once(called, by_row):
    first, weight = (torch.randint(-128, 128, shape).char() for shape in ((70, 40), (40, 517)))
    scale, rows, bias = torch.rand(517) / 999, torch.rand(70), torch.randint(999, [517]).int()
    for x in first, first.flip(0):  # the second is spared the checks
        found = torch_npu.npu_quant_matmul(
            x.npu(), weight.npu(), scale.npu(), pertoken_scale=rows.npu() if by_row else None,
            bias=bias.npu(), output_dtype=BRAIN,
        )  # fmt: skip
        exact = (x.double() @ weight.double() + bias) * scale * rows[:, None] ** by_row
        assert_close(found, exact)
    assert called.count("column_scaling") == 2


def decode(q, keys, values, table, counts, lengths, kv_heads):
    return torch_npu.npu_fused_infer_attention_score(
        q.npu(), keys.npu(), values.npu(), input_layout="TND", scale=0.2, num_heads=q.shape[1],
        num_key_value_heads=kv_heads, block_table=table.npu(), block_size=keys.shape[1],
        actual_seq_lengths=torch.tensor(counts).cumsum(0).tolist(), actual_seq_lengths_kv=lengths,
        sparse_mode=3, atten_mask=torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu(),
    )[0]  # fmt: skip


def check_decoding(seed, group, size, dtype):
    draw = random.Random(seed)
    kv_heads, block = draw.randint(1, 3), draw.choice([16, 48, 256])
    counts = [draw.randint(1, 3) for _ in range(3)]
    lengths = [draw.choice([3, 17, 128, 129, draw.randint(3, 400)]) for _ in counts]
    room = -(-400 // block)
    table = torch.randperm(3 * room).view(3, room).int()
    q = torch.randn(sum(counts), kv_heads * group, size).to(dtype)
    keys, values = torch.full((2, 3 * room, block, kv_heads * size), math.nan, dtype=dtype)
    expected = []
    for rows, blocks, length in zip(q.split(counts), table, lengths, strict=True):
        k, v = torch.randn(2, length, kv_heads, size).to(dtype)
        places = blocks.long()[torch.arange(length) // block], torch.arange(length) % block
        keys[places], values[places] = k.flatten(1), v.flatten(1)
        seen = torch.ones(len(rows), length, dtype=torch.bool).tril(length - len(rows))
        heads = (t.double().transpose(0, 1) for t in (rows, k, v))
        expected.append(F.scaled_dot_product_attention(*heads, seen, scale=0.2, enable_gqa=True))
    found = decode(q, keys, values, table, counts, lengths, kv_heads)
    assert_close(found, torch.cat(expected, 1).transpose(0, 1), terms=size)


def test_a_decoding_step(called):
    check_decoding(0, 3, 80, HALF)
    assert called == ["paged_attention"]


@pytest.mark.parametrize("seed", range(8))
def test_drawn_decoding_steps(called, seed):
    check_decoding(seed, (1, 4, 7, 6)[seed % 4], (16, 128, 96)[seed % 3], BRAIN)
    assert called == ["paged_attention"]


def test_drawn_blocks_that_do_not_exist_are_named():
    q, cache = torch.ones(1, 3, 16).half(), torch.ones(4, 16, 16).half()
    for block in 4, -1:
        with pytest.raises(RuntimeError, match="block_table"):
            decode(q, cache, cache, torch.tensor([[0, block]]).int(), [1], [17], 1)


def test_tokens_go_to_their_slots_or_nowhere():
    tokens, caches = torch.randn(5, 3, 2, 8).half(), torch.zeros(4, 2, 6, 2, 8).half()
    slots, expected = torch.tensor([23, -1, 0, 7, 6]).int(), caches.clone()
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            expected[slot // 6, :, slot % 6] = tokens[token, :2]
    given, stored = tokens.npu().unbind(1)[:2], caches.npu()
    with pytest.raises(RuntimeError, match="slot_indices"):
        torch_npu._npu_reshape_and_cache(*given, *stored.unbind(1), slots.npu() + 1)
    assert not stored.any()
    with on_our_kernels("npu_scatter_pa_kv_cache"):
        torch_npu.npu_scatter_pa_kv_cache(*given, *stored.unbind(1), slots.npu(), cache_mode="Norm")
    assert torch.equal(stored.cpu(), expected)


@pytest.mark.parametrize(("shape", "count"), [((50, 3, 25), 200), ((7,), 300), ((4096, 8), 64)])
def test_added_rows_are_rounded_once(shape, count):
    table, rows = torch.randn(shape).to(BRAIN), torch.randn(count, *shape[1:]).to(BRAIN)
    indices, stored = torch.randint(shape[0], [count]), table.npu()
    with on_our_kernels("index_add_"):
        stored.index_add_(0, indices.npu(), rows.npu(), alpha=-0.3)
    assert_close(stored, table.double().index_add(0, indices, rows.double(), alpha=-0.3), terms=50)
    before, indices[-1] = stored.clone(), shape[0]
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        stored.index_add_(0, indices.npu(), rows.npu())
    assert torch.equal(stored, before)


def test_rows_of_the_table_itself_are_added_as_they_were():
    table, order = torch.arange(64.0).view(4, 16).half(), torch.tensor([1, 2, 3, 0])
    stored = table.npu()
    assert torch.equal(stored.index_add_(0, order.npu(), stored).cpu(), table + table.roll(1, 0))


def test_drawn_thread_counts_change_no_bit():
    x, weight = torch.randn(4, 1024).half().npu(), torch.randn(1024, 1024).half().npu()
    indices = torch.randint(9, [1024]).npu()
    assert_same_bits_on_any_threads(
        lambda: (x @ weight, x @ weight.T, weight.clone().index_add_(0, indices, weight))
    )
