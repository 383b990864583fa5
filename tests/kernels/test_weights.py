"""Fused operators read packed and blocked weights where they lie, and only those that they use."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import torch_npu
from launches import cpu_engine_only, on_our_kernels
from torch_npu._kernels import weights
from torch_npu._kernels.processor import processor
from torch_npu._ops.npu.quant.integers import pack_int4
from torch_npu.emulator.testing import assert_close

pytestmark = cpu_engine_only
needs_tiles = pytest.mark.skipif(
    not processor().runs_tiles, reason="it needs AVX2, AVX-512 or NEON"
)
BRAIN, ND, NZ = torch.bfloat16, 2, 29
STORAGES = list(itertools.product([False, True], [ND, NZ]))


def stored(weight, transposed, acl_format, bits=8):
    lines = weight.mT.contiguous() if transposed else weight
    lines = torch_npu.npu_format_cast((pack_int4(lines) if bits == 4 else lines).npu(), acl_format)
    return lines.mT if transposed else lines


def check_antiquantised(rows, depth, columns, bits, group, transposed, acl_format):
    x, top = torch.randn(rows, depth).to(BRAIN), 1 << bits - 1
    weight = torch.randint(-top, top, (depth, columns)).char()
    scale, offset = torch.randn(2, -(-depth // (group or depth)), columns).to(BRAIN)
    scale = scale / top
    found = torch_npu.npu_weight_quant_batchmatmul(
        x.npu(), stored(weight, transposed, acl_format, bits), scale.npu(), offset.npu(),
        antiquant_group_size=group,
    )  # fmt: skip
    scale, offset = (
        t.double().repeat_interleave(group or depth, 0)[:depth] for t in (scale, offset)
    )
    assert_close(found, x.double() @ ((weight + offset) * scale), terms=depth)


@needs_tiles
def test_int4_with_scales_by_group(called):
    check_antiquantised(2, 176, 112, 4, 64, True, NZ)
    assert called == ["thin_product"]


@needs_tiles
@pytest.mark.parametrize(("transposed", "acl_format"), STORAGES)
@pytest.mark.parametrize(("rows", "bits", "group"), [(5, 4, 96), (3, 8, 0), (70, 4, 0)])
def test_drawn_quantised_weights(called, rows, bits, group, transposed, acl_format):
    check_antiquantised(rows, 304, 816, bits, group, transposed, acl_format)
    assert called == ["thin_product" if rows < 70 else "product"]


@pytest.mark.parametrize(
    ("depth", "columns", "group"), [(40, 24, 0), (200, 136, 0), (192, 128, 32)]
)
def test_drawn_weights_that_no_kernel_takes_are_unpacked(depth, columns, group):
    for transposed in False, True:
        check_antiquantised(70, depth, columns, 4, group, transposed, NZ)


@pytest.mark.parametrize(("transposed", "acl_format"), STORAGES)
@pytest.mark.parametrize(("rows", "depth"), [(3, 4112), (70, 400)])
def test_drawn_int8_products_are_exact(rows, depth, transposed, acl_format):
    x, weight = torch.randint(-128, -100, (rows, depth)), torch.randint(100, 128, (depth, 48))
    found = torch_npu.npu_quant_matmul(
        x.char().npu(), stored(weight.char(), transposed, acl_format), torch.ones(1).npu(),
        output_dtype=torch.int32,
    )  # fmt: skip
    assert torch.equal(found.cpu().long(), x @ weight)


def grouped(x, stack, ends, **options):
    return torch_npu.npu_grouped_matmul(
        [x.npu()], [stack], group_list=torch.tensor(ends).npu(), split_item=3, group_type=0,
        **options,
    )[0]  # fmt: skip


@needs_tiles
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("ends", [[2, 2, 2, 7], [0, 150, 150, 151]])
def test_drawn_blocked_experts_are_not_unpacked(transposed, ends):
    x, stack = torch.randn(ends[-1], 144).to(BRAIN), torch.randn(4, 144, 176).to(BRAIN)
    stack[2] = math.nan
    blocked = stored(stack, transposed, NZ)
    with on_our_kernels(but_not=["format transfer"]):
        found = grouped(x, blocked, ends)
    parts = zip(x.double().tensor_split(ends[:3]), stack.double(), strict=True)
    assert_close(found, torch.cat([rows @ weight for rows, weight in parts]), terms=144)


def test_drawn_experts_without_rows_stay_packed(monkeypatch):
    unpacked, unpack = [], weights.unpack
    monkeypatch.setattr(weights, "unpack", lambda w: unpacked.append(w.shape) or unpack(w))
    x, stack = torch.randint(-9, 9, (5, 40)), torch.randint(-9, 9, (6, 40, 24))
    found = grouped(
        x.char(), stored(stack.char(), False, NZ), [0, 0, 5, 5, 5, 5], output_dtype=torch.int32
    )
    assert torch.equal(found.cpu().long(), x @ stack[2])
    assert unpacked == [(40, 24)]


def test_drawn_views_of_a_blocked_weight_have_their_values():
    x, stack = torch.randn(6, 160).to(BRAIN), torch.randn(3, 200, 200).to(BRAIN)
    found = grouped(x, stored(stack, False, NZ)[1:, 40:, :192], [0, 6])
    assert_close(found, x.double() @ stack[2, 40:, :192].double(), terms=160)


def test_drawn_one_tensor_may_be_both_factors():
    x = torch.randint(-9, 9, (144, 144))
    blocked = stored(x.char(), False, NZ)
    found = torch_npu.npu_quant_matmul(
        blocked, blocked, torch.ones(1).npu(), output_dtype=torch.int32
    )
    assert torch.equal(found.cpu().long(), x @ x)


def test_drawn_shares_of_a_blocked_weight_and_a_feed_forward_layer():
    x, weight = torch.randn(48, 20).half(), torch.randn(48, 32).half()
    (found,) = torch_npu.npu_grouped_matmul(
        [x.npu().T], [stored(weight, False, NZ)], group_list=torch.tensor([48]).npu(), split_item=3,
        group_type=2,
    )  # fmt: skip
    assert_close(found[0], x.double().T @ weight.double(), terms=48)
    first, second = (torch.randint(-2, 3, shape).half() for shape in ((20, 32), (32, 20)))
    x = x.round()
    found = torch_npu.npu_ffn(x.npu(), stored(first, False, NZ), stored(second, False, NZ), "relu")
    assert_close(found, F.relu(x.double() @ first.double()) @ second.double(), terms=32)
