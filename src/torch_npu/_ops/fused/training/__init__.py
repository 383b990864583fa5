"""Attention for training: dense and sparse, with backward passes."""

from torch_npu._ops.fused.training import fusion_operators, ring_update

__all__ = ["fusion_operators", "ring_update"]
