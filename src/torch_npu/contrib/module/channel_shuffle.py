"""ShuffleNet's shuffle of two branches, as a choice of channels."""

from typing import Any

import torch
from torch import Tensor, nn


class ChannelShuffle(nn.Module):
    """With `split_shuffle`, it returns two branches again."""

    def __init__(self, in_channels: int, groups: int = 2, split_shuffle: bool = True) -> None:
        super().__init__()
        if in_channels % groups:
            raise ValueError(f"groups is {groups}, but it must divide {in_channels} channels.")
        self.groups, self.group_len = groups, in_channels // groups
        self.split_shuffle = split_shuffle
        self._order = torch.arange(in_channels, device="cpu").view(groups, -1).T.flatten()

    def check_self(self, x: Tensor) -> None:
        """Move the order of the channels to the device of `x`."""
        self._order = self._order.to(x.device)

    def forward(self, x1: Tensor, x2: Tensor) -> Any:
        if (channels := x1.shape[1] + x2.shape[1]) != len(self._order):
            raise RuntimeError(f"The inputs have {channels} channels, not {len(self._order)}.")
        self.check_self(x1)
        if not self.split_shuffle:
            return indexselect_full_implementation_forward(x1, x2, self._order)
        first, second = self._order.tensor_split([self.group_len])
        return indexselect_half_implementation_forward(x1, x2, first, second)


def indexselect_full_implementation_forward(x1: Tensor, x2: Tensor, fp_index: Tensor) -> Tensor:
    """The channels that `fp_index` names, counting through `x1` and on into `x2`."""
    return _choose((x1, x2), fp_index)[0]


def indexselect_half_implementation_forward(
    x1: Tensor, x2: Tensor, fp_index1: Tensor, fp_index2: Tensor
) -> tuple[Tensor, ...]:
    """The same for two results."""
    return _choose((x1, x2), fp_index1, fp_index2)


class IndexSelectFullImplementation(torch.autograd.Function):
    """The caller says which channels of the result came from each input."""

    @staticmethod
    def forward(
        ctx: Any, x1: Tensor, x2: Tensor, fp_index: Tensor, bp_index1: Tensor, bp_index2: Tensor
    ) -> Tensor:
        ctx.save_for_backward(bp_index1, bp_index2)
        return _choose((x1, x2), fp_index)[0]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return *_choose((grad_output,), *ctx.saved_tensors), None, None, None


class IndexSelectHalfImplementation(torch.autograd.Function):
    """The same for two results."""

    @staticmethod
    def forward(
        ctx: Any, x1: Tensor, x2: Tensor,
        fp_index1: Tensor, fp_index2: Tensor, bp_index1: Tensor, bp_index2: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        ctx.save_for_backward(bp_index1, bp_index2)
        return _choose((x1, x2), fp_index1, fp_index2)

    @staticmethod
    def backward(ctx: Any, grad_output1: Tensor, grad_output2: Tensor) -> tuple[Tensor | None, ...]:
        return *_choose((grad_output1, grad_output2), *ctx.saved_tensors), None, None, None, None


def _choose(branches: tuple[Tensor, ...], *choices: Tensor) -> tuple[Tensor, ...]:
    channels = torch.cat(branches, 1)
    return tuple(channels.index_select(1, choice) for choice in choices)
