"""The blocked attention kernels, through their operators and against float64."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import torch_npu
from launches import assert_same_bits_on_any_threads, cpu_engine_only, on_our_kernels
from torch_npu._kernels.processor import processor
from torch_npu._ops.npu.attention import core
from torch_npu.emulator.testing import assert_close

pytestmark = cpu_engine_only
needs_tiles = pytest.mark.skipif(
    not processor().runs_tiles, reason="it needs AVX2, AVX-512 or NEON"
)
HALF, BRAIN = torch.float16, torch.bfloat16
FLASH = "_scaled_dot_product_flash_attention_for_cpu"
flash, flash_backward = (getattr(torch.ops.aten, FLASH + end) for end in ("", "_backward"))


def operands(batches, heads, key_heads, rows, columns, size, value_size, dtype):
    """Tokens lie outside the heads, and NaN lies between the rows."""
    shapes = (rows, heads, size), (columns, key_heads, size), (columns, key_heads, value_size)
    return [
        F.pad(torch.randn(batches, *shape), (0, 3), value=math.nan)
        .to(dtype)
        .transpose(1, 2)[..., :-3]
        for shape in (*shapes, (rows, heads, value_size))
    ]


def reference(q, k, v, seed, scale, bias):
    """The result, the scores, and the three gradients."""
    q, k, v = leaves = [x.double().requires_grad_() for x in (q, k, v)]
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * scale + bias
    unseen = (scores == -math.inf).all(-1, keepdim=True)
    out = scores.masked_fill(unseen, 0).softmax(-1).masked_fill(unseen, 0) @ v
    return out.detach(), scores.detach(), torch.autograd.grad(out, leaves, seed.double())


def hiding(hidden):
    return torch.zeros(hidden.shape).masked_fill(hidden, -math.inf)


def check_core(seed, size, value_size, dtype, is_masked):
    draw = random.Random(seed)
    rows, columns = draw.choice([(130, 190), (301, 97), (64, 385), (257, 257)])
    key_heads, group = draw.choice([(3, 1), (1, 3), (2, 2)])
    before, after = (draw.choice([core.UNLIMITED, draw.randint(-20, 150)]) for _ in range(2))
    q, k, v, dout = operands(
        2, key_heads * group, key_heads, rows, columns, size, value_size, dtype
    )
    i, j = torch.arange(rows)[:, None], torch.arange(columns)
    table = torch.rand(draw.choice([1, 2]), 1, draw.choice([1, rows]), columns) < 0.3 * is_masked
    pattern = core.Pattern(0.21, before, after, hidden=core.Table(table) if is_masked else None)
    out, scores, gradients = reference(
        q, k, v, dout, 0.21, hiding(table | (j < i - before) | (j > i + after))
    )
    found = core.forward(q, k, v, pattern)
    assert_close(found.out, out, terms=columns)
    assert_close(found.maximum, scores.amax(-1, True).clamp(min=torch.finfo().min), terms=size)
    assert_close(found.log_total(), scores.logsumexp(-1, True), terms=columns)
    for actual, expected in zip(
        core.backward(dout, q, k, v, found, pattern), gradients, strict=True
    ):
        assert_close(actual, expected, terms=max(rows * group, columns))


@needs_tiles
def test_both_passes(called):
    check_core(0, 40, 24, HALF, is_masked=True)
    assert called == ["attention"] * 2


@needs_tiles
@pytest.mark.parametrize("seed", range(1, 25))
def test_drawn_bands_and_masks(called, seed):
    check_core(seed, *[(40, 24, HALF, True), (83, 83, torch.float32, False)][seed % 2])
    assert called == ["attention"] * 2


@needs_tiles
@pytest.mark.parametrize("is_causal", [False, True])
def test_drawn_calls_of_pytorchs_operator(is_causal):
    q, k, v, dout = operands(2, 4, 2, 100, 123, 32, 32, torch.float32)
    mask = torch.randn(2, 1, 100, 123) + hiding(torch.rand(100, 123) < 0.2)
    mask[0, 0, 5] = -math.inf
    band = hiding(torch.ones(100, 123, dtype=torch.bool).triu(1) & is_causal)
    out, scores, gradients = reference(q, k, v, dout, 32**-0.5, mask + band)
    given, options = [x.npu() for x in (q, k, v)], {"attn_mask": mask.npu()}
    with on_our_kernels(FLASH, FLASH + "_backward"):
        found = flash(*given, 0.0, is_causal, **options)
        found_gradients = flash_backward(dout.npu(), *given, *found, 0.0, is_causal, **options)
    log_total = scores.logsumexp(-1).nan_to_num(neginf=0)
    for actual, expected in zip(
        (*found, *found_gradients), (out, log_total, *gradients), strict=True
    ):
        assert_close(actual, expected, terms=200)


@pytest.mark.parametrize(("rows", "columns"), [(1, 300), (3, 129), (20, 17)])
def test_a_few_queries_read_their_keys_in_place(rows, columns):
    q, k, v, dout = operands(3, 6, 2, rows, columns, 48, 48, BRAIN)
    mask = (torch.randn(3, 1, 1, columns) + hiding(torch.rand(columns) < 0.2)).to(BRAIN)
    mask[1] = -math.inf
    band = hiding(torch.ones(rows, columns, dtype=torch.bool).triu(1) & (rows > 3))
    out, scores, _ = reference(q, k, v, dout, 0.3, mask + band)
    with on_our_kernels(FLASH):
        found = flash(q.npu(), k.npu(), v.npu(), 0.0, rows > 3, attn_mask=mask.npu(), scale=0.3)
    assert_close(found[0], out, terms=columns)
    assert_close(found[1], scores.logsumexp(-1).nan_to_num(neginf=0), terms=columns)


@needs_tiles
def test_drawn_nans_stay_with_their_query_and_large_scores_do_not_overflow():
    q, k, v, dout = operands(1, 3, 3, 150, 150, 83, 83, torch.float32)
    q[0, 1, 70, 82], k[0, 2, 140] = math.nan, 1e4
    out = reference(q, k, v, dout, 0.1, 0)[0]
    assert_close(core.forward(q, k, v, core.Pattern(0.1)).out, out, terms=150)


@needs_tiles
def test_drawn_vendors_operators_take_the_kernel(called):
    q = torch.randn(1, 3, 160, 83, device="npu", requires_grad=True)
    mask = torch.ones(160, 160, dtype=torch.bool, device="npu").triu(1)

    def both_passes():
        out = torch_npu.npu_fusion_attention(q, q, q, 3, "BNSD", atten_mask=mask, scale=0.1)[0]
        return out, *torch.autograd.grad(out, q, q)

    assert_same_bits_on_any_threads(both_passes)
    assert called == ["attention"] * 4
