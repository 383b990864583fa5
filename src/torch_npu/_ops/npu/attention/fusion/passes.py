"""`npu_fusion_attention` and its gradient, apart from the differences between its versions."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.precision import wide, wide_dtype
from torch_npu._ops.npu.attention import core, layouts, ragged
from torch_npu._ops.npu.attention.fusion import position_bias
from torch_npu._ops.npu.attention.layouts import COPIES, Span
from torch_npu._ops.npu.attention.sparse_modes import Masking
from torch_npu._ops.npu.dropout_masks import MaskStream

_LAYOUTS = ("BSH", "SBH", "BSND", "BNSD", "TND")


@dataclass(kw_only=True)
class FusionAttention:
    """One call, checked. The fields have the names of `npu_fusion_attention_v2`'s arguments."""

    query: Tensor
    key: Tensor
    value: Tensor
    head_num: int
    input_layout: str
    scale: float
    pse: Tensor | None = None
    padding_mask: Tensor | None = None
    atten_mask: Tensor | None = None
    query_rope: Tensor | None = None
    key_rope: Tensor | None = None
    keep_prob: float = 1.0
    pre_tokens: int = core.UNLIMITED
    next_tokens: int = core.UNLIMITED
    prefix: Sequence[int] | None = None
    actual_seq_qlen: Sequence[int] | None = None
    actual_seq_kvlen: Sequence[int] | None = None
    sparse_mode: int = 0
    pse_type: int = position_bias.ADDED_BEFORE_SCALING
    q_start_idx: Sequence[int] | None = None
    kv_start_idx: Sequence[int] | None = None
    softmax_layout: str = ""
    sink: Tensor | None = None
    dropout_mask: Tensor | None = None
    seed: int = 0
    offset: int = 0
    lengths_are_known: bool = True  # not so while tracing, if they came as tensors

    def __post_init__(self) -> None:
        self.layout = self.input_layout.upper()
        checks.require_choice("input_layout", self.layout, _LAYOUTS)
        self.packed = self.layout == "TND"
        self.masking = Masking(
            self.atten_mask, self.sparse_mode, self.pre_tokens, self.next_tokens, self.prefix,
            self.packed,
        )  # fmt: skip
        self._view_by_head()
        self._check_options()
        self._check_limits()
        self.spans = self._find_spans() if self.lengths_are_known else []

    @property
    def numels(self) -> int:
        """The number of scores, and so of bits in the dropout mask."""
        return sum(self._scores_in(span) for span in self.spans)

    @property
    def out_shape(self) -> list[int]:
        return layouts.shape_in(self.layout, (*self.q.shape[:3], self.v.shape[3]))

    @property
    def statistics_shape(self) -> list[int]:
        return layouts.shape_in("TND" if self.packed else "BNSD", (*self.q.shape[:3], COPIES))

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        """The result, and the softmax's maximum and sum."""
        # Only in layout TND can a token lie outside every span.
        out = (self.query.new_zeros if self.packed else self.query.new_empty)(self.out_shape)
        maximum, total = (out.new_zeros(self.statistics_shape, dtype=wide_dtype(out)) for _ in "ms")
        if checks.has_values(out):
            by_head = layouts.by_head("out", out, self.layout, self.head_num)
            for span, operands, pattern in self._parts(self._blank_pse_gradient(used=False)):
                result = core.forward(*operands, pattern)
                span.queries(by_head).copy_(result.out)
                self._statistics(span, maximum).copy_(result.maximum)
                self._statistics(span, total).copy_(result.total)
        return out, maximum, total

    def backward(self, dy: Tensor, out: Tensor, maximum: Tensor, total: Tensor) -> dict[str, Any]:
        """Gradients by argument name, with None for absent arguments."""
        for name, tensor in ("dy", dy), ("attention_in", out):
            checks.require_shape(name, tensor, self.out_shape)
        for name, tensor in ("softmax_max", maximum), ("softmax_sum", total):
            checks.require_shape(name, tensor, self.statistics_shape)
        checks.limit_same_dtype(checks.FLOATS, query=self.query, dy=dy, attention_in=out)
        checks.limit_dtype([torch.float32], softmax_max=maximum, softmax_sum=total)
        names = "query", "key", "value", "query_rope", "key_rope", "sink", "pse"
        given = {name: t for name in names if (t := getattr(self, name)) is not None}
        grads = {name: tensor.new_zeros(tensor.shape) for name, tensor in given.items()}
        if checks.has_values(dy):
            self._fill_gradients(grads, dy, out, maximum.contiguous(), total.contiguous())
        return dict.fromkeys(names) | grads

    def _fill_gradients(
        self, grads: dict[str, Tensor], dy: Tensor, out: Tensor, maximum: Tensor, total: Tensor
    ) -> None:
        dy, out = (self._by_head("query", tensor) for tensor in (dy, out))
        dpse, width = self._blank_pse_gradient(used=True), self.q.shape[3]
        for span, operands, pattern in self._parts(dpse):
            statistics = (self._statistics(span, t)[..., :1] for t in (maximum, total))
            dout, result = wide(span.queries(dy)), core.Result(wide(span.queries(out)), *statistics)
            dq, dk, dv = core.backward(dout, *operands, result, pattern)
            parts = {"query": dq[..., :width], "key": dk[..., :width], "value": dv}
            if self.query_rope is not None:
                parts |= {"query_rope": dq[..., width:], "key_rope": dk[..., width:]}
            for name, part in parts.items():
                place = span.queries if name.startswith("query") else span.keys
                place(self._by_head(name, grads[name])).copy_(part)
            if self.sink is not None:
                grads["sink"] += core.sink_gradient(dout, result, self.sink)
        if dpse is not None:
            grads["pse"].copy_(dpse)

    def _by_head(self, name: str, tensor: Tensor) -> Tensor:
        heads = self.head_num if name.startswith("query") else self.kv_heads
        return layouts.by_head(name, tensor, self.layout, heads)

    def _view_by_head(self) -> None:
        checks.require(self.head_num > 0, f"head_num is {self.head_num}, but it must be positive.")
        self.q = self._by_head("query", self.query)
        checks.require(
            self.q.shape[1] == self.head_num,
            f"head_num is {self.head_num}, but query has {self.q.shape[1]} heads.",
        )
        checks.require(self.q.shape[3] > 0 and self.key.dim() > 0, "heads must not be empty.")
        self.kv_heads = self.key.shape[-1] // self.q.shape[3]  # read only in layouts with an H
        self.k, self.v = self._by_head("key", self.key), self._by_head("value", self.value)
        layouts.check_heads(self.q, self.k, self.v)
        checks.require(
            (self.query_rope is None) == (self.key_rope is None),
            "query_rope and key_rope must be given together.",
        )
        if self.query_rope is not None:
            width = self._by_head("query_rope", self.query_rope).shape[3]
            for name, model in ("query_rope", self.q), ("key_rope", self.k):
                shape = layouts.shape_in(self.layout, (*model.shape[:3], width))
                checks.require_shape(name, getattr(self, name), shape)

    def _check_options(self) -> None:
        checks.require(self.padding_mask is None, "padding_mask is reserved, and must be None.")
        checks.require(
            0 < self.keep_prob <= 1, f"keep_prob is {self.keep_prob}, but it must be in (0, 1]."
        )
        softmax_layouts = ["", "TND"] if self.packed else [""]
        checks.require_choice("softmax_layout", self.softmax_layout, softmax_layouts)
        checks.require_choice("pse_type", self.pse_type, range(4))
        checks.require_shape("sink", self.sink, [self.head_num])
        checks.require(
            self.packed or not (self.actual_seq_qlen or self.actual_seq_kvlen),
            "actual_seq_qlen and actual_seq_kvlen are only for layout TND.",
        )
        checks.require(
            self.pse is not None or self.pse_type < position_bias.SLOPES,
            f"pse_type {self.pse_type} needs the slopes, in pse.",
        )

    def _check_limits(self) -> None:
        has_slopes = self.pse_type >= position_bias.SLOPES
        slopes, table = (self.pse, None) if has_slopes else (None, self.pse)
        checks.limit_same_dtype(
            checks.FLOATS, query=self.query, key=self.key, value=self.value,
            query_rope=self.query_rope, key_rope=self.key_rope, pse=table,
        )  # fmt: skip
        checks.limit_dtype([torch.float32], sink=self.sink, pse=slopes)
        checks.limit_range("head_num", self.head_num, 1, 256)
        checks.limit_range("the width of query's heads", self.q.shape[3], 1, 768)
        checks.limit_range("the width of value's heads", self.v.shape[3], 1, self.q.shape[3])
        for name, tensor in ("query", self.q), ("key", self.k):
            checks.limit_range(f"the length of {name}", tensor.shape[2], 0, 1 << 20)
        checks.limit(self.pse is None or self.sparse_mode != 7, "sparse_mode 7 takes no pse")

    def _find_spans(self) -> list[Span]:
        batches, whole = self.q.shape[0], (slice(0, self.q.shape[2]), slice(0, self.k.shape[2]))
        if self.packed:
            ends = {
                "actual_seq_qlen": self.actual_seq_qlen,
                "actual_seq_kvlen": self.actual_seq_kvlen,
            }
            spans = layouts.packed_spans(self.q, self.k, **ends)
            batches = len(spans)
            checks.limit_range("the number of sequences", batches, 1, 2048)
        elif self.masking.differs_by_batch:
            spans = [Span(slice(b, b + 1), *whole) for b in range(batches)]
        else:
            spans = [Span(slice(0, batches), *whole)]
        sizes = [span.size for span in spans] or [(self.q.shape[2], self.k.shape[2])]
        self.masking.check_shape(batches, self.head_num, sizes)
        if self.pse is not None:
            position_bias.check_shape(
                self.pse, self.pse_type, batches, self.head_num, sizes, self.packed
            )
        return spans

    def _scores_in(self, span: Span) -> int:
        return (span.batches.stop - span.batches.start) * self.head_num * math.prod(span.size)

    def _statistics(self, span: Span, tensor: Tensor) -> Tensor:
        return layouts.statistics_of(span, tensor, heads_first=not self.softmax_layout)

    def _blank_pse_gradient(self, used: bool) -> Tensor | None:
        if self.pse is None:
            return None
        device = self.pse.device if used else "meta"
        return torch.zeros(self.pse.shape, dtype=wide_dtype(self.query), device=device)

    def _parts(self, dpse: Tensor | None) -> Iterator[tuple[Span, ragged.Operands, core.Pattern]]:
        """Each span with its wide query, key and value, and its pattern."""
        q, k = self.q, self.k
        if self.query_rope is not None and self.key_rope is not None:
            q = torch.cat([q, self._by_head("query_rope", self.query_rope)], 3)
            k = torch.cat([k, self._by_head("key_rope", self.key_rope)], 3)
        fields = self.masking.patterns(self.spans)
        first_score = 0
        for span, masking, bias in zip(self.spans, fields, self._biases(dpse), strict=True):
            dropout = self._dropout(span, first_score) if self.keep_prob < 1 else None
            first_score += self._scores_in(span)
            pattern = core.Pattern(
                self.scale, bias=bias, dropout=dropout, sink=self.sink, **masking
            )
            checks.require(
                not position_bias.is_compressed(bias) or pattern.after == pattern.prefix == 0,
                "a pse of the last 1024 rows needs a causal atten_mask.",
            )
            yield span, ragged.operands(span, q, k, self.v), pattern

    def _biases(self, dpse: Tensor | None) -> Sequence[core.Bias | None]:
        if self.pse is None or dpse is None:
            return [None] * len(self.spans)
        shift = (self.q_start_idx or [0])[0] - (self.kv_start_idx or [0])[0]
        return position_bias.biases(
            self.pse.contiguous(), dpse, self.pse_type, self.scale, shift, self.head_num,
            self.spans, self.packed,
        )  # fmt: skip

    def _dropout(self, span: Span, first_score: int) -> Callable[[core.Block], Tensor]:
        """The bits of a span lie in the order (batch, head, row, column)."""
        flags, (rows, columns) = self._dropout_flags(), span.size

        def factors(block: core.Block) -> Tensor:
            batches, heads, some_rows = (range(part.start, part.stop) for part in block[:3])
            kept = [
                flags(
                    first_score + ((b * self.head_num + h) * rows + some_rows[0]) * columns,
                    len(some_rows) * columns,
                )
                for b in batches
                for h in heads
            ]
            stacked = np.stack(kept).reshape(len(batches), len(heads), len(some_rows), columns)
            mask = torch.from_numpy(stacked)[..., block.columns].to(self.query.device)
            return mask.to(wide_dtype(self.query)).div_(self.keep_prob)

        return factors

    def _dropout_flags(self) -> Callable[[int, int], np.ndarray]:
        if self.dropout_mask is None:
            return MaskStream(self.keep_prob, self.seed, self.offset).flags
        checks.require(
            self.dropout_mask.dtype == torch.uint8 and self.dropout_mask.numel() * 8 >= self.numels,
            f"dropout_mask must be uint8, with a bit for each of the {self.numels} scores.",
        )
        packed = self.dropout_mask.flatten().cpu().numpy()

        def flags(start: int, count: int) -> np.ndarray:
            bits = np.unpackbits(packed[start // 8 : (start + count + 7) // 8], bitorder="little")
            return bits[start % 8 :][:count]

        return flags
