"""Operators of the Ascend Transformer Boost library, as `torch.ops.atb`."""

from torch_npu._ops.fused.atb import (  # noqa: F401
    caches,
    latent,
    layers,
    paged_attention,
    preprocess,
    routing,
    self_attention,
)
