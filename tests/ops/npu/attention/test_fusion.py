import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import chips
import torch_npu
from ops.harness import HALVES, check, check_registration, leaves, to_npu
from ops.npu.attention.fusion import (
    COMPRESSED,
    COMPRESSED_PREFIX,
    ENDS,
    FAR,
    TO_LAYOUT,
    attention,
    compare,
    each_sequence,
    packed_qkv,
    qkv,
    seeing,
)
from ops.npu.attention.reference import attend, band, join, split
from torch_npu._ops.npu.attention import core


@pytest.mark.parametrize("layout", TO_LAYOUT)
@pytest.mark.parametrize("value_width", [8, 4])
def test_layouts_with_grouped_heads(layout, value_width):
    arrange = TO_LAYOUT[layout]

    def run(*tensors):
        return attention(*map(arrange, tensors), 4, layout.lower(), scale=0.4)

    def reference(q, k, v):
        out, *statistics = attend(q, k, v, 0.4)
        return arrange(out), *statistics, q.new_empty(0), 0, 0, 2 * 4 * 5 * 7

    check(run, reference, *qkv(value_width=value_width))


@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision_rounds_once(dtype):
    q, k, v = (tensor.detach() for tensor in qkv(kv_heads=4, dtype=dtype))
    out, maximum, total = (result.cpu() for result in compare(seeing(None), (q, k, v)))
    assert (out.dtype, maximum.dtype) == (dtype, torch.float32)

    def backward(q, k, v, dy, *_, attention_in, **__):
        p = (q @ k.mT * 0.4).softmax(-1)
        ds = p * (dy @ v.mT - (dy * attention_in).sum(-1, keepdim=True)) * 0.4
        return ds @ k, ds.mT @ q, p.mT @ dy, None, q.new_empty(0)

    check(
        torch_npu.npu_fusion_attention_grad, backward, q, k, v, torch.randn_like(q), 4, "BNSD",
        attention_in=out, softmax_max=maximum, softmax_sum=total, scale_value=0.4,
    )  # fmt: skip


@pytest.mark.parametrize("shape", [(5, 7), (1, 1, 5, 7), (2, 1, 5, 7), (2, 4, 5, 7)])
@pytest.mark.parametrize("mode", [0, 1])
def test_explicit_masks(shape, mode):
    mask = torch.rand(shape) < 0.4
    mask[..., 1, :] = True
    compare(seeing(~mask), qkv(), atten_mask=mask.byte() if mode else mask, sparse_mode=mode)


@settings(max_examples=40)
@given(
    st.sampled_from([1, 3, 130, 200]), st.sampled_from([1, 4, 130, 260]), st.integers(2, 4),
    st.integers(-3, 150), st.integers(0, 150),
)  # fmt: skip
def test_compressed_masks(rows, columns, mode, after, width):
    shift, before = columns - rows, width - after
    low, high = {2: (-FAR, 0), 3: (-FAR, shift), 4: (shift - before, shift + after)}[mode]
    compare(
        seeing(band(rows, columns, low, high)), qkv(rows, columns, 1, 2, 1),
        atten_mask=COMPRESSED, sparse_mode=mode, pre_tockens=before, next_tockens=after,
    )  # fmt: skip


def test_a_mode_without_a_mask_hides_nothing():
    compare(seeing(None), qkv(), sparse_mode=3, next_tockens=0)


@pytest.mark.parametrize("mode", [5, 6])
def test_prefixes(mode):
    visible = band(5, 7, -FAR, 2) | (torch.arange(7) < torch.tensor([4, 6]).view(2, 1, 1, 1))
    mask = ~visible if mode == 5 else COMPRESSED_PREFIX
    compare(seeing(visible), qkv(), atten_mask=mask, sparse_mode=mode, prefix=[4, 6])


@pytest.mark.parametrize(
    ("mode", "highs"),
    [(1, (1, 1, 1)), (2, (0, 0, 0)), (3, (1, 2, 0)), (7, (1, 2, -1)), (8, (1, 0, 0))],
)
@pytest.mark.parametrize("softmax_layout", ["", "TND"])
def test_variable_lengths(mode, highs, softmax_layout):
    after = -1 if mode == 7 else 0
    sizes = [(2, 3), (3, 5), (4, 4)]
    visible = [band(*size, -FAR, high) for size, high in zip(sizes, highs, strict=True)]
    compare(
        each_sequence(not softmax_layout, visible=visible), packed_qkv(), "TND", **ENDS,
        atten_mask=~band(4, 5, -FAR, 1) if mode == 1 else COMPRESSED, sparse_mode=mode,
        next_tockens=after, softmax_layout=softmax_layout,
    )  # fmt: skip


def test_one_mask_for_all_tokens():
    mask = torch.rand(9, 12) < 0.3
    visible = [~mask[:2, :3], ~mask[2:5, 3:8], ~mask[5:, 8:]]
    compare(each_sequence(visible=visible), packed_qkv(), "TND", atten_mask=mask, **ENDS)


def test_empty_and_omitted_sequences():
    ends = {name: [0, *values[:2], *values[1:], 0, 0] for name, values in ENDS.items()}
    compare(each_sequence(), packed_qkv(), "TND", **ends)
    q, k, v = to_npu(packed_qkv())
    out = attention(q, k, v, 4, "TND", actual_seq_qlen=[2, 0], actual_seq_kvlen=[3, 0])[0]
    assert out[:2].all()
    assert not out[2:].any()


@pytest.mark.parametrize("shape", [(2, 4, 5, 7), (1, 4, 5, 7), (2, 4, 1, 7)])
def test_position_bias_and_sink(shape):
    pse, sink = leaves(shape, 4)

    def reference(q, k, v, pse, sink):
        return attend(q, k, v, 0.4, bias=0.4 * pse, sink=sink)

    compare(reference, qkv(), pse=pse, sink=sink)


@pytest.mark.parametrize("pse_type", [0, 2, 3])
def test_other_kinds_of_position_bias(pse_type):
    def reference(q, k, v, pse):
        distance = (torch.arange(5.0)[:, None] + 3 - torch.arange(5.0) - 1).abs().double()
        power = 0.5 if pse_type == 3 else 1
        bias = -pse[..., None, None] * distance**power if pse_type else pse
        return attend(q, k, v, 0.4, bias=bias)

    compare(
        reference, qkv(5, 5), operator=torch_npu.npu_fusion_attention_v2, pse_type=pse_type,
        pse=leaves((2, 4) if pse_type else (2, 4, 5, 5))[0], q_start_idx=[3], kv_start_idx=[1],
    )  # fmt: skip


def test_a_flat_position_bias_for_variable_lengths():
    def reference(q, k, v, pse):
        parts = (0.4 * pse).split([24, 60, 64])
        biases = [part.view(4, rows, -1) for part, rows in zip(parts, [2, 3, 4], strict=True)]
        return each_sequence(bias=biases)(q, k, v)

    compare(reference, packed_qkv(), "TND", pse=leaves(148)[0], **ENDS)


@pytest.mark.parametrize("lengths", [[1100], [30, 1100]])
def test_compressed_alibi(lengths):
    ends = np.cumsum(lengths).tolist()
    position = torch.arange(1100)

    def run(q, k, v, table):
        pse = table[(position[-1024:, None] - position).abs().npu()][None, None]
        options = {"pse": pse, "atten_mask": COMPRESSED.npu(), "sparse_mode": 2}
        if len(lengths) == 1:
            return attention(q[None], k[None], v[None], 1, "BSND", **options)[0][0]
        options |= {"actual_seq_qlen": ends, "actual_seq_kvlen": ends}
        return attention(q, k, v, 1, "TND", **options)[0]

    def reference(q, k, v, table):
        bias = table[(position[:, None] - position).abs()]
        parts = zip(lengths, *(split(t, ends) for t in (q, k, v)), strict=True)
        return join([attend(*t, 1, band(n, n, -FAR, 0), bias[:n, :n]) for n, *t in parts])[0]

    check(run, reference, *leaves(*[(ends[-1], 1, 2)] * 3, 1100), terms=1100)


def test_rotary_parts():
    def run(q, k, v, qr, kr):
        return torch_npu.npu_fusion_attention_v2(q, k, v, 4, "BNSD", query_rope=qr, key_rope=kr)[:3]

    def reference(q, k, v, qr, kr):
        return attend(q, k, v, 1, bias=qr @ kr.repeat_interleave(2, 1).mT)

    with chips.chip("generic"):  # the chip has them only in TND
        check(run, reference, *qkv(), *leaves((2, 4, 5, 2), (2, 2, 7, 2)), terms=8)


def test_v3_takes_lengths_as_cpu_tensors():
    ends = {name: torch.tensor(values) for name, values in ENDS.items()}

    def run(q, k, v):
        return torch_npu.npu_fusion_attention_v3(q, k, v, 4, "TND", scale=0.4, **ends)[:3]

    check(run, each_sequence(), *packed_qkv())


def test_v3_writes_into_given_tensors():
    def same_through_out(operator, names, *args, **options):
        expected = operator(*args, **options)
        blanks = [args[0].new_empty(0) if t is None else torch.ones_like(t) for t in expected]
        operator.out(*args, **options, **dict(zip(names.split(), blanks, strict=True)))
        assert all(t is None or torch.equal(t, b) for t, b in zip(expected, blanks, strict=True))
        return expected

    tensors = to_npu([tensor.detach() for tensor in packed_qkv()])
    ends = {name: torch.tensor(values) for name, values in ENDS.items()}
    names = "attention_score softmax_max softmax_sum softmax_out seed offset"
    out, maximum, total, *_ = same_through_out(
        torch_npu.npu_fusion_attention_v3, names, *tensors, 4, "TND", **ends
    )
    same_through_out(
        torch_npu.npu_fusion_attention_grad_v3, "dq dk dv dpse dsink", *tensors, out, 4, "TND",
        attention_in=out, softmax_max=maximum, softmax_sum=total, **ends,
    )  # fmt: skip


@pytest.mark.parametrize("version", ["", "_v2", "_v3"])
def test_registration(version):
    operator = getattr(torch_npu, f"npu_fusion_attention{version}")
    check_registration(operator, *qkv(), 4, "BNSD", atten_mask=torch.rand(5, 7) < 0.3)


@pytest.mark.parametrize("length", [30, 1030])
@pytest.mark.parametrize("kind", ["plain", "compressed", "explicit"])
def test_the_statistics_are_the_maximum_and_the_sum_at_every_size(length, kind):
    options = {
        "plain": {},
        "compressed": {"atten_mask": COMPRESSED, "sparse_mode": 3},
        "explicit": {"atten_mask": COMPRESSED[:length, :length], "next_tockens": 0},
    }[kind]

    def run(q, k, v):
        out, maximum, total, *_ = attention(q, k, v, 2, "BNSD", scale=0.4, **to_npu(options))
        return out, maximum, total, maximum + total.log()

    def reference(q, k, v):
        visible = band(length, length, -FAR, 0 if options else FAR)
        out, maximum, total = attend(q, k, v, 0.4, visible)
        return out, maximum, total, maximum + total.log()

    check(run, reference, *qkv(length, length, 1, 2, 1), terms=64)


class LargestTensor(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.numel = max(self.numel, result.numel() if torch.is_tensor(result) else 0)
        return result


def test_no_temporary_holds_all_the_scores():
    q, pattern = torch.randn(1, 1, 4096, 2), core.Pattern(1.0, before=3000, after=5)
    with LargestTensor() as largest:
        core.backward(q, q, q, q, core.forward(q, q, q, pattern), pattern)
    assert 0 < largest.numel <= 128 * 4096


Q = torch.ones(2, 4, 16, 64, dtype=torch.float16)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"atten_mask": torch.zeros(2, 1, 1, 16).bool()}, r"atten_mask has shape \(2, 1, 1, 16\)"),
        ({"atten_mask": COMPRESSED[:16, :16], "sparse_mode": 2}, r"must be \(2048, 2048\)"),
        ({"atten_mask": torch.zeros(16, 16)}, "atten_mask has dtype float32, but it must be bool"),
        ({"atten_mask": COMPRESSED_PREFIX, "sparse_mode": 6}, "a length for each of 2"),
        (
            {"atten_mask": COMPRESSED, "sparse_mode": 4, "pre_tockens": -2, "next_tockens": 1},
            "empty",
        ),
        ({"sparse_mode": 7}, "sparse_mode outside layout TND is 7"),
        ({"key": Q.float()}, "key has dtype float32, but it must be float16, like query"),
        ({"key": Q[:, :3], "value": Q[:, :3]}, "heads must be a multiple"),
        ({"value": Q[:, :, :8]}, "key and value in B, N and S"),
        ({"head_num": 8}, "head_num is 8, but query has 4 heads"),
        ({"input_layout": "BSH"}, "layout BSH has 3 dimensions"),
        ({"input_layout": "BHSD"}, "input_layout is 'BHSD'"),
        ({"keep_prob": 0.0}, r"keep_prob is 0\.0"),
        ({"pse": Q[:, :1, :, :16]}, r"pse has shape \(2, 1, 16, 16\)"),
        ({"padding_mask": Q}, "padding_mask is reserved"),
        ({"actual_seq_qlen": [16]}, "only for layout TND"),
    ],
)
def test_bad_arguments(changes, message):
    arguments = {"query": Q, "key": Q, "value": Q, "head_num": 4, "input_layout": "BNSD"}
    with pytest.raises(RuntimeError, match=f"npu_fusion_attention: .*{message}"):
        attention(**to_npu(arguments | changes))


@pytest.mark.parametrize("ends", [None, [5, 2, 9], [2, 5, 10], [9]])
def test_bad_lengths(ends):
    with pytest.raises(RuntimeError, match="actual_seq_qlen"):
        attention(*to_npu(packed_qkv()), 4, "TND", **ENDS | {"actual_seq_qlen": ends})


@pytest.mark.parametrize(
    "options",
    [
        {"atten_mask": ~COMPRESSED, "sparse_mode": 2},
        {"atten_mask": torch.zeros(5, 7).bool(), "next_tockens": 0},
    ],
)
def test_a_mask_that_contradicts_its_mode_warns(options):
    with pytest.warns(UserWarning, match="The chip would give wrong results"):
        attention(*to_npu(qkv()), 4, "BNSD", **to_npu(options))


def test_the_generic_chip_lifts_the_limit_on_width():
    tensors = leaves(*[(1, 1, 3, 770)] * 3)
    with pytest.raises(RuntimeError, match="770, but it must be from 1 to 768"):
        attention(*to_npu(tensors), 1, "BNSD")
    with chips.chip("generic"):
        compare(seeing(None), [(tensor.detach() / 8).double() for tensor in tensors])
