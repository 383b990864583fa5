"""Dropout. The CPU's kernel takes no generator, and would draw from the CPU's own."""

import torch
from torch import Tensor

from torch_npu._chips.settings import settings
from torch_npu._ops.library import DEVICE_KEY, aten


def _native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    keep = torch.empty(x.shape, dtype=torch.bool, device=x.device)
    if train is False:
        return x.clone(), keep.fill_(True)
    keep.bernoulli_(1 - p)
    return (x * keep).mul_(0.0 if p == 1 else 1 / (1 - p)), keep


def register() -> None:
    if settings().engine == "cpu":
        aten.impl("native_dropout", _native_dropout, DEVICE_KEY)
