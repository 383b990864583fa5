"""The vendor's ready-made modules."""

from torch_npu._import_hooks import also_import_as
from torch_npu.contrib.module import (
    _batch_norm,
    _color_jitter,
    _layers,
    _quantised,
    _regions,
    npu_modules,
)
from torch_npu.contrib.module._batch_norm import (
    FastBatchNorm1d,
    FastBatchNorm2d,
    FastBatchNorm3d,
    FastSyncBatchNorm,
)
from torch_npu.contrib.module._color_jitter import FusedColorJitter
from torch_npu.contrib.module._layers import (
    BiLSTM,
    LabelSmoothingCrossEntropy,
    Mish,
    Prefetcher,
    SiLU,
    Swish,
)
from torch_npu.contrib.module._quantised import (
    LinearA8W8Quant,
    LinearQuant,
    LinearWeightQuant,
    QuantConv2d,
)
from torch_npu.contrib.module._regions import PSROIPool, ROIAlign
from torch_npu.contrib.module.channel_shuffle import ChannelShuffle
from torch_npu.contrib.module.deform_conv import DCNv2, ModulatedDeformConv
from torch_npu.contrib.module.focus import Focus
from torch_npu.contrib.module.multihead_attention import MultiheadAttention
from torch_npu.contrib.module.npu_modules import (
    DropoutWithByteMask,
    NpuCachedDropout,
    NpuDropPath,
    NpuFairseqDropout,
    NpuPreGenDropout,
)

__all__ = [
    "BiLSTM",
    "ChannelShuffle",
    "DCNv2",
    "DropoutWithByteMask",
    "FastBatchNorm1d",
    "FastBatchNorm2d",
    "FastBatchNorm3d",
    "FastSyncBatchNorm",
    "Focus",
    "FusedColorJitter",
    "LabelSmoothingCrossEntropy",
    "LinearA8W8Quant",
    "LinearQuant",
    "LinearWeightQuant",
    "Mish",
    "ModulatedDeformConv",
    "MultiheadAttention",
    "NpuCachedDropout",
    "NpuDropPath",
    "NpuFairseqDropout",
    "NpuPreGenDropout",
    "PSROIPool",
    "Prefetcher",
    "QuantConv2d",
    "ROIAlign",
    "SiLU",
    "Swish",
]

also_import_as(
    __name__,
    {
        _batch_norm: "batchnorm_with_int32_count _batchnorm_with_int32_count",
        _color_jitter: "fusedcolorjitter",
        _layers: "activations bidirectional_lstm crossentropy prefetcher",
        _quantised: "linear_a8w8_quant linear_quant linear_weight_quant quant_conv2d",
        _regions: "ps_roi_pooling roi_align",
        npu_modules: "drop_path ensemble_dropout _ensemble_dropout",
    },
)
