"""Attention for training: dense and sparse, with backward passes."""

from torch_npu._ops.fused.training import (
    block_sparse,
    floyd,
    fusion_operators,
    indexer,
    indexer_loss,
    nsa,
    nsa_decoding,
    ring_update,
)

__all__ = [
    "block_sparse",
    "floyd",
    "fusion_operators",
    "indexer",
    "indexer_loss",
    "nsa",
    "nsa_decoding",
    "ring_update",
]
