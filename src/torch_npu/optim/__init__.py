"""The vendor's fused optimizers."""

from torch_npu._import_hooks import also_import_as
from torch_npu.optim import _adam, _base, _descent
from torch_npu.optim._adam import (
    NpuFusedAdam,
    NpuFusedAdamP,
    NpuFusedAdamW,
    NpuFusedBertAdam,
    NpuFusedLamb,
)
from torch_npu.optim._base import NpuFusedOptimizerBase
from torch_npu.optim._descent import (
    NpuFusedAdadelta,
    NpuFusedRMSprop,
    NpuFusedRMSpropTF,
    NpuFusedSGD,
)

__all__ = [
    "NpuFusedAdadelta",
    "NpuFusedAdam",
    "NpuFusedAdamP",
    "NpuFusedAdamW",
    "NpuFusedBertAdam",
    "NpuFusedLamb",
    "NpuFusedOptimizerBase",
    "NpuFusedRMSprop",
    "NpuFusedRMSpropTF",
    "NpuFusedSGD",
]

also_import_as(
    __name__,
    {
        _adam: "npu_fused_adam npu_fused_adamp npu_fused_adamw npu_fused_bert_adam npu_fused_lamb",
        _base: "npu_fused_optim_base",
        _descent: "npu_fused_adadelta npu_fused_rmsprop npu_fused_rmsprop_tf npu_fused_sgd",
    },
)
