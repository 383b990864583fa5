"""The forms of `pse`, the position bias of `npu_fusion_attention`.

A `Bias` holds one span's view of `pse`, and the same view of its gradient.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_npu._ops.define import checks, wide
from torch_npu._ops.npu.attention.core import Block
from torch_npu._ops.npu.attention.layouts import Span

_COMPRESSED_ROWS = 1024
ADDED_BEFORE_SCALING, SLOPES, ROOT_SLOPES = 1, 2, 3  # values of pse_type; 0 adds after scaling


@dataclass
class Bias:
    """A bias for each score or each key, or a slope for each head, times a factor."""

    pse: Tensor
    gradient: Tensor
    factor: Callable[[Block], Tensor | float]

    def values(self, block: Block) -> Tensor:
        return block.of(self.pse).to(self.gradient.dtype) * self.factor(block)

    def add_gradient(self, block: Block, gradient: Tensor) -> None:
        target = block.of(self.gradient)
        target += (gradient * self.factor(block)).sum_to_size(target.shape)


@dataclass
class LastRows(Bias):
    """Causal ALiBi depends only on the distance, so its last rows stand for the earlier ones."""

    length: int

    def values(self, block: Block) -> Tensor:
        table, index = self._locate(self.pse, block)
        return table[..., index].to(self.gradient.dtype) * self.factor(block)

    def add_gradient(self, block: Block, gradient: Tensor) -> None:
        table, index = self._locate(self.gradient, block)
        gradient = gradient.sum_to_size(*table.shape[:2], *index.shape).flatten(2)
        table.index_add_(2, index.flatten(), gradient * self.factor(block))

    def _locate(self, tensor: Tensor, block: Block) -> tuple[Tensor, Tensor]:
        width = tensor.shape[3]
        first = width - _COMPRESSED_ROWS
        i, j = (position + width - self.length for position in block.positions(tensor.device))
        row = torch.where(i >= first, i - first, i % _COMPRESSED_ROWS)
        column = (first + row + j - i).clamp(max=width - 1)
        heads = block._replace(rows=slice(None), columns=slice(None)).of(tensor)
        return heads.flatten(2), row * width + column


def _alibi(like: Tensor, shift: int, kind: int, block: Block) -> Tensor:
    i, j = block.positions(like.device)
    distance = (i + shift - j).abs().to(like.dtype)
    return -(distance.sqrt() if kind == ROOT_SLOPES else distance)


def check_shape(
    pse: Tensor, kind: int, batches: int, heads: int, sizes: list[tuple[int, int]], packed: bool
) -> None:
    """`sizes` has the rows and columns of each sequence in layout TND, and otherwise one pair."""
    rows, columns = (max(lengths) for lengths in zip(*sizes, strict=True))
    if kind in (SLOPES, ROOT_SLOPES):
        checks.require_shape("pse", pse, [heads], [batches, heads])
        return
    heights = [] if packed else [rows, 1]
    if all(r == c for r, c in sizes) and (packed or rows > _COMPRESSED_ROWS):
        heights.append(_COMPRESSED_ROWS)
    shapes = [[b, heads, height, columns] for height in heights for b in (batches, 1)]
    if packed:
        shapes += [[heads * sum(r * c for r, c in sizes)], [heads * sum(c for _, c in sizes)]]
    checks.require_shape("pse", pse, *shapes)


def biases(
    pse: Tensor, gradient: Tensor, kind: int, scale: float, shift: int, heads: int,
    spans: list[Span], packed: bool,
) -> list[Bias]:  # fmt: skip
    """One for each span. `gradient` is wide, contiguous and shaped like `pse`."""
    has_slopes = kind >= SLOPES

    def factor(block: Block) -> float:
        return scale if kind == ADDED_BEFORE_SCALING else 1.0

    if has_slopes:
        pse, gradient = pse.view(-1, heads, 1, 1), gradient.view(-1, heads, 1, 1)
    elif pse.dim() == 1:
        per_score = pse.shape[0] == heads * sum(math.prod(span.size) for span in spans)
        shapes = [(1, heads, span.size[0] if per_score else 1, span.size[1]) for span in spans]
        parts = (tensor.split([math.prod(shape) for shape in shapes]) for tensor in (pse, gradient))
        return [Bias(v.view(s), g.view(s), factor) for s, v, g in zip(shapes, *parts, strict=True)]

    def of_span(index: int, span: Span) -> Bias:
        batches = slice(index, index + 1) if packed else span.batches
        values, target = (t[batches] if len(t) > 1 else t for t in (pse, gradient))
        if has_slopes:
            start = 0 if packed and index else shift
            return Bias(values, target, functools.partial(_alibi, wide(values), start, kind))
        if packed or values.shape[2] not in (1, span.size[0]):
            return LastRows(values, target, factor, span.size[0])
        return Bias(values, target, factor)

    return [of_span(index, span) for index, span in enumerate(spans)]
