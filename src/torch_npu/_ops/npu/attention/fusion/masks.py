"""The shapes that `atten_mask` may have in `npu_fusion_attention`, and what it then hides."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.npu.attention import core, sparse_modes
from torch_npu._ops.npu.attention.layouts import Span
from torch_npu._ops.npu.attention.sparse_modes import Mode

_EXPLICIT = (Mode.DEFAULT, Mode.FULL_MASK, Mode.PREFIX)
_BANDED = (Mode.DEFAULT, Mode.BAND, Mode.BAND_LAST, Mode.BAND_FIRST)


class Masking:
    """Without a mask, the mode and its options have no effect, as on the chip."""

    def __init__(
        self, mask: Tensor | None, mode: int, before: int, after: int, prefix: Sequence[int] | None,
        packed: bool,
    ) -> None:  # fmt: skip
        modes = [0, 1, 2, 3, 4, 6, 7, 8] if packed else range(7)
        checks.require_choice(
            f"sparse_mode {'in' if packed else 'outside'} layout TND", mode, modes
        )
        checks.limit_dtype([torch.bool, torch.uint8], atten_mask=mask)
        checks.require(
            mask is None or mode not in _BANDED or before + after >= 0,
            f"pre_tokens is {before} and next_tokens is {after}, so the band is empty.",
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

    def patterns(self, spans: list[Span]) -> list[core.Pattern]:
        if self.mask is None:
            return [core.Pattern()] * len(spans)
        mask = self.mask[(None,) * (4 - self.mask.dim())]
        if self.mode in _EXPLICIT:
            if not self.packed or mask.shape[2:] != (spans[-1].rows.stop, spans[-1].columns.stop):
                return [self._explicit(mask.bool())] * len(spans)
            return [self._explicit(mask[..., span.rows, span.columns].bool()) for span in spans]
        sparse_modes.check_compressed("atten_mask", mask)
        used = [i for i, span in enumerate(spans) if min(span.size)] or [0]
        band = {Mode.BAND_FIRST: used[0], Mode.BAND_LAST: used[-1]}.get(self.mode)
        return [self._compressed(i, span, i == band) for i, span in enumerate(spans)]

    def _explicit(self, mask: Tensor) -> core.Pattern:
        rows, columns = mask.shape[2:]
        if self.mode == Mode.DEFAULT and (
            (self.after < columns - 1 and (~mask).triu_(self.after + 1).any())
            or (self.before < rows - 1 and (~mask).tril_(-self.before - 1).any())
        ):
            checks.relies_on(
                False, "atten_mask leaves scores visible beyond pre_tockens and next_tockens"
            )
        else:
            sparse_modes.check_polarity("atten_mask", mask)
        if not mask[..., :1].any() and torch.equal(mask, torch.ones_like(mask).triu_(1)):
            return core.Pattern(after=0)
        return core.Pattern(hidden=core.Table(mask))

    def _compressed(self, index: int, span: Span, is_band: bool) -> core.Pattern:
        mode = Mode.BAND if is_band else self.mode
        pattern = sparse_modes.pattern(mode, span, self.before, self.after)
        if mode != Mode.COMPRESSED_PREFIX or self.prefix is None:
            return pattern
        prefix = self.prefix[index]
        checks.limit_range(f"prefix[{index}]", prefix, max(pattern.after, 0), span.size[1])
        return pattern._replace(prefix=prefix)
