"""The layers' helpers and rarer classes, and the vendor's import paths."""

import copy
import importlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ops.harness import check, leaves
from torch_npu import contrib
from torch_npu.contrib.module import channel_shuffle, deform_conv, focus
from torch_npu.emulator.testing import assert_close


@pytest.mark.parametrize(
    "path",
    [
        "contrib.function.iou.npu_ptiou",
        "contrib.function.roll.roll",
        "contrib.function.matmul_transpose.matmul_transpose",
        "contrib.module.activations.Swish",
        "contrib.module.ensemble_dropout.NpuFairseqDropout",
        "contrib.module.quant_conv2d.QuantConv2d",
        "optim.npu_fused_sgd.NpuFusedSGD",
    ],
)
def test_the_vendors_paths_lead_to_the_packages_names(path):
    package, module, name = f"torch_npu.{path}".rsplit(".", 2)
    found = getattr(importlib.import_module(f"{package}.{module}"), name)
    assert callable(found) and found is getattr(importlib.import_module(package), name)


@pytest.mark.parametrize("halves", [False, True])
def test_the_shuffles_functions(halves):
    order, back = torch.tensor([0, 3, 1, 4, 2, 5]).npu(), torch.arange(6).view(3, 2).T.npu()

    def ours(x1, x2):
        if halves:
            return channel_shuffle.IndexSelectHalfImplementation.apply(
                x1, x2, *order.chunk(2), *back
            )
        return channel_shuffle.IndexSelectFullImplementation.apply(x1, x2, order, *back)

    def reference(x1, x2):
        return torch.stack([x1, x2], 2).flatten(1, 2).chunk(1 + halves, 1)

    inputs = leaves((2, 3, 2, 2), (2, 3, 2, 2))
    check(ours, reference, *inputs)
    check(contrib.ChannelShuffle(6, split_shuffle=halves), reference, *inputs)
    with pytest.raises(RuntimeError, match="6 channels, not 4"):
        contrib.ChannelShuffle(4)(*inputs)


def test_a_fused_conv_leaves_out_its_norm():
    layer = focus.Conv(2, 3, (3, 5))
    weight = layer.conv.weight.detach().double()
    check(
        layer.npu().fuseforward,
        lambda x: F.leaky_relu(F.conv2d(x, weight, padding="same"), 0.1),
        *leaves((1, 2, 5, 6)),
        terms=45,
    )


def deformed(x, offset, mask, weight, bias):
    """Each tap of a 2x3 kernel with a stride of 2, through grid_sample."""
    rows, columns = torch.meshgrid(*(2 * torch.arange(n) for n in mask.shape[2:]), indexing="ij")
    total = bias.view(-1, 1, 1)
    for tap in range(6):
        i, j = divmod(tap, 3)
        y, z = rows + i + offset[:, 2 * tap], columns + j + offset[:, 2 * tap + 1]
        grid = torch.stack([z / (x.shape[3] - 1), y / (x.shape[2] - 1)], -1) * 2 - 1
        samples = F.grid_sample(x, grid, align_corners=True) * mask[:, tap, None]
        total = total + torch.einsum("oc,nchw->nohw", weight[:, :, i, j], samples)
    return total


@pytest.mark.parametrize("with_indices", [False, True])
def test_the_deformable_convolutions_function(with_indices):
    order = torch.tensor([*range(1, 12, 2), *range(0, 12, 2)])
    indices = (order.int().npu(), order.argsort().int().npu()) if with_indices else ()

    def ours(*tensors):
        function = deform_conv.ModulatedDeformConv2dFunction
        return function.apply(*tensors, True, 2, 0, 1, 1, 1, *indices)

    inputs = leaves((2, 2, 6, 7), (2, 12, 3, 3), (2, 6, 3, 3), (4, 2, 2, 3), (4,))
    check(ours, deformed, *inputs, terms=48)


def test_init_param_starts_afresh():
    layer = contrib.DCNv2(4, 3, 2)
    for parameter in layer.parameters():
        nn.init.ones_(parameter)
    layer.init_param()
    weight, *others = layer.parameters()
    assert 0.2 < weight.abs().max() <= 0.25 and not any(other.any() for other in others)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("FastBatchNorm1d", (5, 3)),
        ("FastBatchNorm2d", (2, 3, 2, 2)),
        ("FastBatchNorm3d", (2, 3, 2, 1, 2)),
        ("FastSyncBatchNorm", (2, 3, 4)),
    ],
)
def test_batch_norms_count_in_int32(name, shape):
    layer = getattr(contrib, name)(3, momentum=None).npu()
    mean, variance = torch.zeros(3).double(), torch.ones(3).double()
    reference = lambda x: F.batch_norm(x, mean, variance, training=True, momentum=1)  # noqa: E731
    check(layer, reference, *leaves(shape), terms=8)
    assert_close(layer.running_var, variance, terms=8)
    assert layer.num_batches_tracked.dtype == torch.int32 and layer.num_batches_tracked == 1


def test_attention_loads_a_joint_projection():
    old = nn.Sequential(nn.MultiheadAttention(8, 2))
    nn.init.normal_(old[0].in_proj_bias)
    state, new = copy.copy(old.state_dict()), nn.Sequential(contrib.MultiheadAttention(8, 2))
    new[0].upgrade_state_dict_named(state, "0")
    new.load_state_dict(state)
    assert torch.equal(new[0].k_proj.weight, old[0].in_proj_weight[8:16])
    assert torch.equal(new[0].v_proj.bias, old[0].in_proj_bias[16:])


def test_attention_splits_rows_into_heads():
    layer = contrib.MultiheadAttention(8, 2)
    layer.batch_size = 3
    reference = lambda x: torch.stack(x.view(3, 5, 8).chunk(2, -1), 1)  # noqa: E731
    check(layer.transpose_for_scores, reference, *leaves((15, 8)))


def test_quantised_convolution():
    x, weight = torch.randint(-9, 9, (2, 2, 3, 3, 3), dtype=torch.int8)
    layer = contrib.module.QuantConv2d(3, 2, 3, torch.float16, padding=1)
    layer.weight.data, layer.scale.data = weight, torch.full((2,), 0.25)
    layer.bias.data = torch.tensor([4, -8], dtype=torch.int32)
    expected = F.conv2d(x.double(), weight.double(), layer.bias.double(), padding=1) / 4
    assert_close(layer.npu()(x.npu()), expected)
    with pytest.raises(ValueError, match="offset must be False"):
        contrib.module.QuantConv2d(3, 2, 3, torch.float16, offset=True)


def test_pregenerated_dropout_must_be_enabled(monkeypatch):
    layer, x = contrib.module.NpuPreGenDropout(0.5), torch.ones(256).npu()
    monkeypatch.setattr(type(layer), "_enabled", False)
    with pytest.raises(RuntimeError, match="enable_dropout_ensemble"):
        layer(x)
    layer.enable_dropout_ensemble(layer)
    assert layer(x).unique().tolist() == [0, 2]
