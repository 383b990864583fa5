"""What `sparse_mode` and `atten_mask` hide in `npu_fusion_attention`."""

import enum
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.npu.attention.layouts import Span

_SAMPLE = 64  # rows and columns of a compressed mask that are looked at


class Mode(enum.IntEnum):
    DEFAULT = 0
    FULL_MASK = 1
    TOP_LEFT_CAUSAL = 2
    BOTTOM_RIGHT_CAUSAL = 3
    BAND = 4
    PREFIX = 5
    COMPRESSED_PREFIX = 6
    BAND_LAST = 7  # bottom-right causal, but the last sequence is a band
    BAND_FIRST = 8  # top-left causal, but the first sequence is a band


_EXPLICIT = (Mode.DEFAULT, Mode.FULL_MASK, Mode.PREFIX)
_BANDED = (Mode.DEFAULT, Mode.BAND, Mode.BAND_LAST, Mode.BAND_FIRST)


class Masking:
    """Without a mask, the mode and its options have no effect, as on the chip."""

    def __init__(
        self, mask: Tensor | None, mode: int, before: int, after: int, prefix: Sequence[int] | None,
        packed: bool,
    ) -> None:  # fmt: skip
        modes = [m.value for m in Mode if (m != Mode.PREFIX if packed else m < Mode.BAND_LAST)]
        checks.require_choice(
            f"sparse_mode {'in' if packed else 'outside'} layout TND", mode, modes
        )
        checks.limit_dtype([torch.bool, torch.uint8], atten_mask=mask)
        checks.require(
            mask is None or mode not in _BANDED or before + after >= 0,
            f"pre_tockens is {before} and next_tockens is {after}, so the band is empty.",
        )
        self.mask, self.mode, self.packed = mask, Mode(mode), packed
        self.before, self.after, self.prefix = before, after, prefix

    @property
    def differs_by_batch(self) -> bool:
        return self.mask is not None and self.mode == Mode.COMPRESSED_PREFIX

    def check_shape(self, batches: int, heads: int, sizes: list[tuple[int, int]]) -> None:
        """`sizes` has the rows and columns of each span."""
        rows, columns = zip(*sizes, strict=True)
        area = (max(rows), max(columns))
        if self.mode not in _EXPLICIT:
            area = (3072 if self.mode == Mode.COMPRESSED_PREFIX else 2048, 2048)
        shapes = [area, (1, 1, *area), (batches, 1, *area), (batches, heads, *area)]
        if self.packed:
            shapes = [area, (sum(rows), sum(columns))] if self.mode in _EXPLICIT else [area]
        elif self.mode == Mode.PREFIX:
            shapes = shapes[2:]
        checks.require_shape(f"with sparse_mode {self.mode.value}, atten_mask", self.mask, *shapes)
        checks.require(
            not self.differs_by_batch or len(self.prefix or ()) == batches,
            f"prefix is {self.prefix}, but sparse_mode 6 needs a length for each of {batches} "
            "sequences.",
        )

    def patterns(self, spans: list[Span]) -> list[dict[str, Any]]:
        """The fields of each span's `Pattern`."""
        if self.mask is None:
            return [{} for _ in spans]
        mask = self.mask[(None,) * (4 - self.mask.dim())]
        if self.mode in _EXPLICIT:
            if mask.shape[2:] != (spans[-1].rows.stop, spans[-1].columns.stop):
                return [self._explicit(mask.bool())] * len(spans)
            return [self._explicit(mask[..., span.rows, span.columns].bool()) for span in spans]
        if not _is_causal(mask[:1, :1, :_SAMPLE, :_SAMPLE].bool()):
            checks.relies_on(
                False, "a compressed atten_mask must be True above the diagonal, and only there"
            )
        used = [i for i, span in enumerate(spans) if min(span.size)] or [0]
        band = {Mode.BAND_FIRST: used[0], Mode.BAND_LAST: used[-1]}.get(self.mode)
        return [self._compressed(i, span, i == band) for i, span in enumerate(spans)]

    def _explicit(self, mask: Tensor) -> dict[str, Any]:
        rows, columns = mask.shape[2:]
        if self.mode == Mode.DEFAULT and (
            (self.after < columns - 1 and (~mask).triu_(self.after + 1).any())
            or (self.before < rows - 1 and (~mask).tril_(-self.before - 1).any())
        ):
            checks.relies_on(
                False, "atten_mask leaves scores visible beyond pre_tockens and next_tockens"
            )
        return {"after": 0} if _is_causal(mask) else {"hidden": lambda block: block.of(mask)}

    def _compressed(self, index: int, span: Span, is_band: bool) -> dict[str, Any]:
        rows, columns = span.size
        shift = columns - rows
        if is_band or self.mode == Mode.BAND:
            return {"before": self.before - shift, "after": self.after + shift}
        if self.mode in (Mode.TOP_LEFT_CAUSAL, Mode.BAND_FIRST):
            return {"after": 0}
        if self.mode != Mode.COMPRESSED_PREFIX:
            return {"after": shift}
        assert self.prefix is not None
        checks.limit_range(f"prefix[{index}]", self.prefix[index], max(shift, 0), columns)
        return {"after": shift, "prefix": self.prefix[index]}


def _is_causal(mask: Tensor) -> bool:
    if mask[..., :1].any():
        return False
    return torch.equal(mask, mask.new_ones(mask.shape[2:]).triu_(1).expand_as(mask))
