"""Dropout, in the vendor's four forms."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_npu.contrib.function import dropout_with_byte_mask

__all__ = ["DropoutWithByteMask"]


class DropoutWithByteMask(nn.Dropout):
    def __init__(self, p: float = 0.5, inplace: bool = False, max_seed: int = 2**10 - 1) -> None:
        super().__init__(p, inplace)

    def forward(self, input1: Tensor) -> Tensor:
        return dropout_with_byte_mask(input1, self.p, self.training, self.inplace)


class NpuCachedDropout(nn.Dropout):
    """As on the chip, it drops nothing until `enable_dropout_ensemble` has been called."""

    _enabled = False

    def __init__(self, p: float, module_name: str | None = None) -> None:
        super().__init__(p)
        self.module_name = module_name

    @classmethod
    def enable_dropout_ensemble(cls, model: nn.Module) -> None:
        NpuCachedDropout._enabled = True

    def forward(self, x: Any) -> Any:
        """Given [shape, dtype, device] instead of a tensor, it returns a mask of bits, or None."""
        active = self._enabled and self.training and self.p > 0
        if isinstance(x, Tensor):
            return F.dropout(x, self.p, active)
        shape, dtype, device = x
        draw = torch.ops.npu.npu_dropout_gen_mask
        return draw(shape, self.p, dtype=dtype, device=device) if active else None


NpuFairseqDropout = NpuCachedDropout


class NpuPreGenDropout(NpuCachedDropout):
    """As on the chip, it raises until `enable_dropout_ensemble` has been called."""

    _enabled = False

    @classmethod
    def enable_dropout_ensemble(cls, model: nn.Module) -> None:
        NpuPreGenDropout._enabled = True

    def forward(self, x: Any) -> Any:
        if self.p and not self._enabled:
            raise RuntimeError("NpuPreGenDropout has no masks before enable_dropout_ensemble().")
        return super().forward(x)


class NpuDropPath(nn.Module):
    """Drops whole samples. As on the chip, only once `enable_droppath_ensemble` has been called."""

    _enabled = False

    def __init__(self, drop_prob: float | None = None) -> None:
        super().__init__()
        drop_prob = drop_prob or 0.0
        if not 0 <= drop_prob <= 1:
            raise ValueError(f"drop_prob is {drop_prob}, but it must be between 0 and 1.")
        self.drop_prob = drop_prob

    @classmethod
    def enable_droppath_ensemble(cls, model: nn.Module) -> None:
        NpuDropPath._enabled = True

    def forward(self, x: Tensor) -> Tensor:
        if not (self._enabled and self.training and self.drop_prob):
            return x
        return x * F.dropout(x.new_ones(len(x), *[1] * (x.dim() - 1)), self.drop_prob)
