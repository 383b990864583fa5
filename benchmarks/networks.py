"""A Llama and a ResNet-18 in plain PyTorch, with random weights."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LlamaSize(NamedTuple):
    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int


SMALL = LlamaSize(4096, 256, 688, 4, 8, 4)
SIZE_135M = LlamaSize(49152, 576, 1536, 30, 9, 3)
SIZE_1B = LlamaSize(128256, 2048, 8192, 16, 32, 8)


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * wide.pow(2).mean(-1, True).add(1e-6).rsqrt()).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class LlamaLayer(nn.Module):
    def __init__(self, size: LlamaSize) -> None:
        super().__init__()
        self.head = size.width // size.heads
        self.norms = nn.ModuleList(RMSNorm(size.width) for _ in range(2))
        self.q, self.out = (nn.Linear(size.width, size.width, False) for _ in range(2))
        self.k, self.v = (nn.Linear(size.width, size.kv_heads * self.head, False) for _ in range(2))
        self.gate, self.up = (nn.Linear(size.width, size.hidden, False) for _ in range(2))
        self.down = nn.Linear(size.hidden, size.width, False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, past: list[Tensor] | None) -> Tensor:
        h = self.norms[0](x)
        q, k, v = (
            f(h).unflatten(-1, (-1, self.head)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        if past:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        if past is not None:
            past[:] = k, v
        attended = F.scaled_dot_product_attention(
            q, k, v, is_causal=x.shape[1] > 1, enable_gqa=True
        )
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        h = self.norms[1](x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    def __init__(self, size: LlamaSize) -> None:
        super().__init__()
        self.embedding = nn.Embedding(size.vocabulary, size.width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.layers = nn.ModuleList(LlamaLayer(size) for _ in range(size.layers))
        self.norm = RMSNorm(size.width)
        rates = 1e4 ** -torch.linspace(0, 1, size.width // size.heads // 2).repeat(2)
        angles = torch.arange(4096)[:, None] * rates
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, tokens: Tensor, cache: list[list[Tensor]] | None = None) -> Tensor:
        start = cache[0][0].shape[2] if cache and cache[0] else 0
        cos, sin = (table[start : start + tokens.shape[1]] for table in (self.cos, self.sin))
        x = self.embedding(tokens)
        for index, layer in enumerate(self.layers):
            x = layer(x, cos, sin, cache[index] if cache else None)
        return F.linear(self.norm(x), self.embedding.weight)


def convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            convolution(inputs, outputs, 3, stride),
            nn.ReLU(True),
            convolution(outputs, outputs, 3, 1),
        )
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x), inplace=True)


def resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        convolution(3, 64, 7, 2),
        nn.ReLU(True),
        nn.MaxPool2d(3, 2, 1),
        *map(ResidualBlock, widths[:-1], widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 1000),
    )
