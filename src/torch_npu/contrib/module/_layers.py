"""Activations, a loss, a recurrent layer and a data loader's wrapper."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from torch_npu import npu


class _WithoutOptions(nn.Module):
    def __init__(self) -> None:
        super().__init__()


class Mish(_WithoutOptions):
    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.npu.npu_mish(x)


class SiLU(_WithoutOptions):
    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.npu.npu_silu(x)


Swish = SiLU


class LabelSmoothingCrossEntropy(nn.Module):
    """The wrong classes share `smooth_factor`. In PyTorch's loss, the right one has a share too."""

    def __init__(self, num_classes: int = 1000, smooth_factor: float = 0.0) -> None:
        super().__init__()
        self.on_value, self.off_value = 1 - smooth_factor, smooth_factor / (num_classes - 1)

    def forward(self, pred: Tensor, target: Tensor) -> Tensor:
        labels = torch.full_like(pred, self.off_value)
        labels.scatter_(1, target.long().unsqueeze(1), self.on_value)
        return torch.ops.npu.npu_softmax_cross_entropy_with_logits(pred, labels).float().mean()


class BiLSTM(nn.Module):
    """A bidirectional LSTM over (length, batch, input_size), made of two one-way ones."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.fw_rnn, self.bw_rnn = (nn.LSTM(input_size, hidden_size) for _ in range(2))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([self.fw_rnn(inputs)[0], self.bw_rnn(inputs.flip(0))[0].flip(0)], -1)


class Prefetcher:
    """Copies each (input, target) pair of a loader to the npu, one pair ahead, on a side stream."""

    def __init__(self, loader: Iterable[Any], stream: npu.Stream | None = None) -> None:
        self.loader, self.stream = iter(loader), npu.Stream() if stream is None else stream
        self.preload()

    def preload(self) -> None:
        pair = next(self.loader, None)
        with npu.stream(self.stream):
            self._ahead = tuple(t.npu(non_blocking=True) for t in pair) if pair else (None, None)

    def next(self) -> tuple[Any, ...]:
        """The next pair, or (None, None) after the last."""
        npu.current_stream().wait_stream(self.stream)
        pair = self._ahead
        self.preload()
        return pair
