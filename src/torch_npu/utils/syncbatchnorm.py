"""The function behind `nn.SyncBatchNorm`, under the vendor's path and with its names."""

from typing import Any

from torch import Tensor
from torch.nn.modules import _functions

__all__ = ["SyncBatchNorm"]


class SyncBatchNorm(_functions.SyncBatchNorm):
    @staticmethod
    def forward(
        self: Any, input_tensor: Tensor, weight: Tensor | None, bias: Tensor | None,
        running_mean: Tensor | None, running_var: Tensor | None, eps: float, momentum: float,
        process_group: Any, world_size: int,
    ) -> Tensor:  # fmt: skip
        tensors = input_tensor, weight, bias, running_mean, running_var
        return _functions.SyncBatchNorm.forward(
            self, *tensors, eps, momentum, process_group, world_size
        )
