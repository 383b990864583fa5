"""The forms of `pse`, the position bias of `npu_fusion_attention`.

The class for each form holds one span's view of `pse`, and the same view of its gradient.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.npu.attention.core import Block
from torch_npu._ops.npu.attention.layouts import Span

_COMPRESSED_ROWS = 1024
ADDED_BEFORE_SCALING, SLOPES, ROOT_SLOPES = 1, 2, 3  # values of pse_type; 0 adds after scaling


@dataclass
class _Table:
    """A bias for each score, or for each key."""

    pse: Tensor
    gradient: Tensor
    factor: float

    def values(self, block: Block) -> Tensor:
        return block.of(self.pse).to(self.gradient.dtype) * self.factor

    def add_gradient(self, block: Block, gradient: Tensor) -> None:
        target = block.of(self.gradient)
        target.add_(gradient.sum_to_size(target.shape), alpha=self.factor)


@dataclass
class _LastRows(_Table):
    """Causal ALiBi depends only on the distance, so its last rows stand for the earlier ones."""

    length: int

    def values(self, block: Block) -> Tensor:
        table, index = self._locate(self.pse, block)
        return table[..., index].to(self.gradient.dtype) * self.factor

    def add_gradient(self, block: Block, gradient: Tensor) -> None:
        table, index = self._locate(self.gradient, block)
        gradient = gradient.sum_to_size(*table.shape[:2], *index.shape).flatten(2)
        table.index_add_(2, index.flatten(), gradient, alpha=self.factor)

    def _locate(self, tensor: Tensor, block: Block) -> tuple[Tensor, Tensor]:
        width = tensor.shape[3]
        first = width - _COMPRESSED_ROWS
        i, j = (position + width - self.length for position in block.positions(tensor.device))
        row = torch.where(i >= first, i - first, i % _COMPRESSED_ROWS)
        column = (first + row + j - i).clamp(max=width - 1)
        return _heads(tensor, block), row * width + column


@dataclass
class _Slopes:
    """ALiBi from a slope for each head."""

    slopes: Tensor
    gradient: Tensor
    shift: int
    takes_root: bool

    def values(self, block: Block) -> Tensor:
        return block.of(self.slopes) * self._shape(block)

    def add_gradient(self, block: Block, gradient: Tensor) -> None:
        target = block.of(self.gradient)
        target += (gradient * self._shape(block)).sum_to_size(target.shape)

    def _shape(self, block: Block) -> Tensor:
        i, j = block.positions(self.slopes.device)
        distance = (i + self.shift - j).abs().to(self.gradient.dtype)
        return -(distance.sqrt() if self.takes_root else distance)


Bias = _Table | _Slopes


def _heads(tensor: Tensor, block: Block) -> Tensor:
    return block._replace(rows=slice(None), columns=slice(None)).of(tensor).flatten(2)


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
    factor = scale if kind == ADDED_BEFORE_SCALING else 1.0
    if pse.dim() == 1 and kind not in (SLOPES, ROOT_SLOPES):
        per_score = pse.shape[0] == heads * sum(math.prod(span.size) for span in spans)
        shapes = [(1, heads, span.size[0] if per_score else 1, span.size[1]) for span in spans]
        parts = (tensor.split([math.prod(shape) for shape in shapes]) for tensor in (pse, gradient))
        return [
            _Table(values.reshape(shape), target.view(shape), factor)
            for shape, values, target in zip(shapes, *parts, strict=True)
        ]

    def of_span(index: int, span: Span) -> Bias:
        batches = slice(index, index + 1) if packed else span.batches
        values, target = (
            t.reshape(-1, heads, 1, 1) if kind in (SLOPES, ROOT_SLOPES) else t
            for t in (pse, gradient)
        )
        if len(values) > 1:
            values, target = values[batches], target[batches]
        if kind in (SLOPES, ROOT_SLOPES):
            return _Slopes(values, target, 0 if packed and index else shift, kind == ROOT_SLOPES)
        if packed or values.shape[2] not in (1, span.size[0]):
            return _LastRows(values, target, factor, span.size[0])
        return _Table(values, target, factor)

    return [of_span(index, span) for index, span in enumerate(spans)]


def is_compressed(bias: Bias) -> bool:
    return isinstance(bias, _LastRows)
