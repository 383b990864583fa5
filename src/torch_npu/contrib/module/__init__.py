"""The vendor's ready-made modules."""

from torch_npu.contrib.module._color_jitter import FusedColorJitter
from torch_npu.contrib.module._layers import (
    BiLSTM,
    LabelSmoothingCrossEntropy,
    Mish,
    Prefetcher,
    SiLU,
)
from torch_npu.contrib.module._quantised import LinearA8W8Quant, LinearQuant, LinearWeightQuant
from torch_npu.contrib.module._vision import (
    ChannelShuffle,
    Focus,
    ModulatedDeformConv,
    PSROIPool,
    ROIAlign,
)
from torch_npu.contrib.module.multihead_attention import MultiheadAttention
from torch_npu.contrib.module.npu_modules import DropoutWithByteMask, NpuCachedDropout, NpuDropPath

DCNv2 = ModulatedDeformConv
NpuFairseqDropout = NpuCachedDropout
Swish = SiLU

__all__ = [
    "BiLSTM",
    "ChannelShuffle",
    "DCNv2",
    "DropoutWithByteMask",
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
    "PSROIPool",
    "Prefetcher",
    "ROIAlign",
    "SiLU",
    "Swish",
]
