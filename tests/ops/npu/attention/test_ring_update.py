import torch

import torch_npu
from ops.harness import check, to_npu
from ops.npu.attention.fusion import TO_LAYOUT, attention, each_sequence, packed_qkv, qkv
from ops.npu.attention.reference import attend
from torch_npu.emulator.testing import assert_close


def test_a_ring_of_partial_results_equals_the_whole():
    q, k, v = (tensor.detach() for tensor in packed_qkv(9, 18))
    ends = {"actual_seq_qlen": [4, 9], "actual_seq_kvlen": [4, 9]}
    first, second = (
        attention(*to_npu([q, k[i::2], v[i::2]]), 4, "TND", scale=0.4, **ends) for i in (0, 1)
    )
    merged = torch_npu.npu_ring_attention_update(
        *first[:3], *second[:3], actual_seq_qlen=torch.tensor([0, 4, 9]).npu(), input_layout="TND"
    )
    whole = each_sequence(ends=ends | {"actual_seq_kvlen": [8, 18]})(
        q.double(), k.double(), v.double()
    )
    for got, wanted in zip(merged, whole, strict=True):
        assert_close(got, wanted)


def test_a_ring_update_leaves_padding_at_zero():
    ends = {"actual_seq_qlen": [4, 0], "actual_seq_kvlen": [4, 0]}
    part = attention(*to_npu([t.detach() for t in packed_qkv()]), 4, "TND", **ends)[:3]
    out, _, total = torch_npu.npu_ring_attention_update(
        *part, *part, actual_seq_qlen=torch.tensor([0, 4]).npu(), input_layout="TND"
    )
    assert_close(out, part[0].cpu())
    assert_close(total, 2 * part[2].cpu())
    assert not out[4:].any()


def test_ring_update_in_layout_sbh():
    q, k, v = (tensor.detach().double() for tensor in qkv())

    def partial(keys):
        out, *statistics = attend(q, k[:, :, keys], v[:, :, keys], 0.4)
        return TO_LAYOUT["SBH"](out), *statistics

    parts = [tensor.float() for keys in (slice(3), slice(3, 7)) for tensor in partial(keys)]
    check(torch_npu.npu_ring_attention_update, lambda *_: partial(slice(7)), *parts, opcheck=True)
