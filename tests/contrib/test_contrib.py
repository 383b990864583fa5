import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_npu
from torch_npu import contrib
from torch_npu.contrib.module.multihead_attention import _MHAConfig
from torch_npu.emulator.testing import assert_close


def npu(values):
    return torch.as_tensor(values).npu()


def assert_follows(actual, expected, *inputs, terms=1):
    """Results and gradients agree with `expected` on the CPU in float64."""
    ours = [x.npu().requires_grad_() for x in inputs]
    theirs = [x.double().requires_grad_() for x in inputs]
    got, wanted = actual(*ours), expected(*theirs)
    seed = torch.randn(wanted.shape)
    got.backward(seed.npu()), wanted.backward(seed.double())
    assert_close(got, wanted, terms=terms)
    for x, reference in zip(ours, theirs, strict=True):
        assert_close(x.grad, reference.grad, terms=terms)


MASK = torch.rand(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (contrib.Mish(), F.mish),
        (contrib.Swish(), F.silu),
        (lambda x: contrib.matmul_transpose(x, x), lambda x: torch.einsum("abik,abjk->abij", x, x)),
        (lambda x: contrib.roll(x, (1, -2), (1, 2)), lambda x: x[:, [2, 0, 1]][:, :, [2, 3, 0, 1]]),
        (lambda x: contrib.npu_fast_condition_index_put(x, x < 0, 0), F.relu),
        (
            lambda x: contrib.fuse_add_softmax_dropout(False, nn.Identity(), MASK.npu(), x, 4),
            lambda x: (x / 2 + MASK).softmax(-1),
        ),
        (
            lambda x: torch.cat(contrib.ChannelShuffle(6)(x, -x), 1),
            lambda x: F.channel_shuffle(torch.cat([x, -x], 1), 2),
        ),
        (
            lambda x: contrib.LabelSmoothingCrossEntropy(48, 0.47)(x.flatten(1), npu([5, 0])),
            lambda x: F.cross_entropy(x.flatten(1), torch.tensor([5, 0]), label_smoothing=0.48),
        ),
        (
            lambda x: contrib.ROIAlign((1, 2), 1.0, 0)(x, npu([[1.0, 0, 0, 4, 4]])),
            lambda x: F.adaptive_avg_pool2d(x[1:], (1, 2)),
        ),
    ],
)
def test_equals_a_plain_formula(actual, expected):
    assert_follows(actual, expected, torch.randn(2, 3, 4, 4), terms=4)


def test_the_fused_softmax_path():
    scores, mask = torch.randn(2, 4, 8, 128, 128)
    actual = contrib.fuse_add_softmax_dropout(False, None, mask.npu(), scores.npu(), 16)
    assert_close(actual, (scores.double() / 4 + mask).softmax(-1))


def test_bilstm_is_a_bidirectional_lstm():
    ours, reference = contrib.BiLSTM(3, 4), nn.LSTM(3, 4, bidirectional=True)
    state = ours.fw_rnn.state_dict()
    state |= {f"{name}_reverse": value for name, value in ours.bw_rnn.state_dict().items()}
    reference.load_state_dict(state)
    assert_follows(ours.npu(), lambda x: reference.double()(x)[0], torch.randn(5, 2, 3), terms=8)


def test_focus_orders_the_corners_by_column():
    focus, x = contrib.Focus(1, 2, 3).eval(), torch.randn(1, 1, 6, 6)
    expected = focus.conv(F.pixel_unshuffle(x, 2)[:, [0, 2, 1, 3]])
    assert_close(focus.npu()(x.npu()), expected, terms=36)
    assert {"conv.conv.weight", "conv.bn.bias"} <= set(focus.state_dict())


def test_deformable_convolution():
    x, layer = torch.randn(1, 2, 5, 6), contrib.DCNv2(2, 3, 3, padding=1)
    weight = layer.weight.detach().double()
    assert_follows(layer.npu(), lambda x: F.conv2d(x, weight, padding=1) / 2, x, terms=27)
    layer = contrib.ModulatedDeformConv(2, 3, 1, bias=False, pack=False)
    expected = F.conv2d(F.pad(x[:, :, 1:], (0, 0, 0, 1)), layer.weight)
    down = torch.tensor([1.0, 0.0]).view(1, 2, 1, 1).expand(1, 2, 5, 6)
    assert_close(layer.npu()((x.npu(), down.npu(), torch.ones(1, 1, 5, 6).npu())), expected)


def test_ps_roi_pool_reads_one_channel_for_each_bin():
    features = torch.arange(4.0).view(1, 4, 1, 1).expand(1, 4, 4, 4).npu()
    pooled = contrib.PSROIPool(2, 2, 1.0, 2, 1)(features, npu([[[0.0], [0], [0], [3], [3]]]))
    assert pooled.flatten().tolist() == [0, 1, 2, 3]


def test_overlaps():
    first, second = npu([[0, 0, 100, 100]]), npu([[0, 0, 100, 50], [200, 200, 300, 300]])
    for mode in "iou", "ptiou":
        assert contrib.npu_iou(first, second, mode).cpu().round(decimals=2).tolist() == [[0.5, 0]]
    left, right = npu([[1.0, 1, 2, 2]]), npu([[2.0, 1, 2, 2]])  # centres and sizes
    assert_close(contrib.npu_giou(left, right).flatten(), torch.tensor([1 / 3]))
    for function in contrib.npu_diou, contrib.npu_ciou:
        assert_close(function(left.T, right.T).flatten(), torch.tensor([1 / 3 - 1 / 13]))


def test_box_coding():
    anchors, truth = npu([[8.0, 8, 24, 24]]), npu([[10.0, 6, 30, 20]])
    deltas = contrib.npu_bbox_coder_encode_xyxy2xywh(anchors, truth, stds=[0.5] * 4)
    decoded = contrib.npu_bbox_coder_decode_xywh2xyxy(anchors, deltas, stds=[0.5] * 4)
    assert_close(decoded, truth.cpu(), terms=16)
    yolo = contrib.npu_bbox_coder_encode_yolo(anchors, truth, npu([16]))
    assert_close(yolo, torch.tensor([[0.75, 0.3125, np.log(20 / 16), np.log(14 / 16)]]))
    flags = contrib.npu_single_level_responsible_flags([2, 2], truth, [16, 16], 1)
    assert flags.tolist() == [0, 1, 0, 0]
    with pytest.raises(ValueError, match=r"two \(n, 4\) tensors"):
        contrib.npu_bbox_coder_encode_yolo(anchors, truth[:, :3], npu([16]))


def test_suppression_ignores_the_background():
    boxes = npu([[0.0, 0, 10, 10], [0, 0, 10, 9], [20, 20, 30, 30]])
    scores = npu([[0.5, 0, 1], [0.75, 0, 1], [0, 0.25, 1]])
    kept, classes = contrib.npu_multiclass_nms(boxes, scores, max_num=2)
    assert kept.tolist() == [[0, 0, 10, 9, 0.75], [20, 20, 30, 30, 0.25]]
    assert classes.tolist() == [0, 1]


def attention(q, k, v, heads, scale=None):
    q, k, v = (t.unflatten(1, (heads, -1)).transpose(0, 1) for t in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, scale=scale).transpose(0, 1).flatten(1)


def test_fused_attention():
    x, kernels = torch.randn(32, 768).half(), (torch.randn(3, 768, 768) / 64).half()
    biases, mask = (torch.randn(3, 768) / 8).half(), torch.zeros(1, 1, 32, 32).half()
    blocked = [torch_npu.npu_format_cast(t.npu(), 29) for t in (x, mask, *kernels)]

    def reference(rows):
        layers = (rows.cpu().double() @ kernels.double() + biases[:, None]).half()  # as stored
        return attention(*layers.double(), 12)

    actual = contrib.npu_fused_attention(*blocked, *biases.npu(), 0.125, 1)
    assert_close(actual, reference(x), terms=32)
    affine = torch.ones(768).half().npu(), torch.zeros(768).half().npu()
    actual, rows = contrib.npu_fused_attention_with_layernorm(
        *blocked, *biases.npu(), *affine, 0.125, 1
    )
    assert_close(rows, F.layer_norm(x.double(), [768]))
    assert_close(actual, reference(rows), terms=32)
    with pytest.raises(RuntimeError, match="FRACTAL_NZ"):
        contrib.npu_fused_attention(x.npu(), *blocked[1:], *biases.npu())


def test_multihead_attention(monkeypatch):
    layer, x = contrib.MultiheadAttention(256, 16).half().double(), torch.randn(16, 256).half()
    projected = (project(x.double()) for project in (layer.q_proj, layer.k_proj, layer.v_proj))
    expected = layer.out_proj(attention(*projected, 16))
    arguments = *[x.npu()] * 3, 1, 16, 16, torch.zeros(1, 16, 16, 16).half().npu()
    with pytest.raises(RuntimeError, match="set_fussion"):
        layer.float().npu()(*arguments)
    monkeypatch.setattr(_MHAConfig, "use_fussion_mha", True)
    assert_close(layer(*arguments)[0], expected, terms=256)
    with pytest.raises(NotImplementedError, match="attn_mask"):
        layer(*arguments, attn_mask=x)


def test_quantised_layers():
    x, weight = torch.randint(-5, 5, (2, 4, 16), dtype=torch.int8)
    expected = x.double() @ weight.double().T / 2
    layer = contrib.LinearQuant(16, 4, output_dtype=torch.float16)
    layer.weight.data, layer.scale.data = weight, torch.full((4,), 0.5)
    layer.bias.data.fill_(2)
    assert_close(layer.npu()(x.npu()), expected + 1)
    with pytest.raises(ValueError, match="both must be"):
        layer(x.float().npu())
    layer = contrib.LinearWeightQuant(16, 4, bias=False)
    layer.weight.data, layer.antiquant_scale.data = weight, torch.full((4,), 0.5).half()
    assert_close(layer.npu()(x.half().npu()), expected)


def test_dropouts(monkeypatch):
    x = torch.ones(64, 8).npu()
    cached, path = contrib.NpuFairseqDropout(0.5), contrib.NpuDropPath(0.5)
    for layer, enable in (
        (cached, cached.enable_dropout_ensemble),
        (path, path.enable_droppath_ensemble),
    ):
        monkeypatch.setattr(type(layer), "_enabled", False)
        assert torch.equal(layer(x), x)
        enable(layer)
    assert (path(x).std(1) == 0).all()
    assert cached([x.shape, x.dtype, x.device]).dtype == torch.uint8
    for layer in cached, path, contrib.DropoutWithByteMask(0.5):
        assert layer(x).unique().tolist() == [0, 2]
        assert torch.equal(layer.eval()(x), x)


def test_prefetcher_ends_with_none():
    prefetcher = contrib.Prefetcher([(torch.tensor(i), torch.tensor(-i)) for i in (1, 2)])
    pairs = [prefetcher.next() for _ in range(3)]
    assert pairs == [(1, -1), (2, -2), (None, None)] and pairs[0][0].is_npu


def test_color_jitter():
    random.seed(0)
    image = np.random.default_rng(0).integers(100, 150, (4, 5, 3), dtype=np.uint8)
    assert np.array_equal(contrib.FusedColorJitter()(image), image)
    turned, luma = contrib.FusedColorJitter(hue=0.5)(image), [0.299, 0.587, 0.114]
    assert not np.array_equal(turned, image) and np.abs(turned @ luma - image @ luma).max() <= 0.5
