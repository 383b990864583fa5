"""Dropout of the probabilities. A span's bits lie in the order (batch, head, row, column)."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torch_npu._ops.define import checks, wide_dtype
from torch_npu._ops.npu.attention import core
from torch_npu._ops.npu.attention.layouts import Span

Flags = Callable[[int, int], np.ndarray]  # whether to keep some scores, from a start and a count


def given_flags(mask: Tensor, scores: int) -> Flags:
    checks.require(
        mask.dtype == torch.uint8 and mask.numel() * 8 >= scores,
        f"dropout_mask must be uint8, with a bit for each of the {scores} scores.",
    )
    packed = mask.flatten().cpu().numpy()

    def flags(start: int, count: int) -> np.ndarray:
        bits = np.unpackbits(packed[start // 8 : (start + count + 7) // 8], bitorder="little")
        return bits[start % 8 :][:count]

    return flags


def factors(flags: Flags, keep_prob: float, q: Tensor, span: Span, first_score: int) -> core.Term:
    rows, columns = span.size

    def term(block: core.Block) -> Tensor:
        batches, heads, some_rows = (range(part.start, part.stop) for part in block[:3])
        starts = ((b * q.shape[1] + h) * rows + some_rows[0] for b in batches for h in heads)
        kept = [flags(first_score + start * columns, len(some_rows) * columns) for start in starts]
        stacked = np.stack(kept).reshape(len(batches), len(heads), len(some_rows), columns)
        mask = torch.from_numpy(stacked)[..., block.columns].to(q.device)
        return mask.to(wide_dtype(q)).div_(keep_prob)

    return term
