"""Rewrites TorchScript to use the vendor's operators."""

from torch_npu.jit.register_fusion_pattern import optimize

__all__ = ["optimize"]
