"""The embedding's operator. Release 0.23 requires it to exist, and has its formula in Python."""

import torch
from torch import Tensor

from torch_npu._stand_ins.extensions import operator


@operator(
    "_C_ascend::get_masked_input_and_mask(Tensor input, int org_vocab_start_index, "
    "int org_vocab_end_index, int num_org_vocab_padding, int added_vocab_start_index, "
    "int added_vocab_end_index) -> (Tensor, Tensor)"
)
def rows_of_tokens(
    tokens: Tensor, start: int, end: int, padding: int, added_start: int, added_end: int
) -> tuple[Tensor, Tensor]:
    """Each token's row in this rank's table, or else 0, and whether it belongs to another rank.

    The table has the rank's share of the vocabulary, padding, and its share of the added tokens.
    """
    rows, elsewhere = torch.zeros_like(tokens), torch.ones_like(tokens, dtype=torch.bool)
    for first_row, low, high in (0, start, end), (end - start + padding, added_start, added_end):
        inside = (low <= tokens) & (tokens < high)
        rows, elsewhere = torch.where(inside, tokens - low + first_row, rows), elsewhere & ~inside
    return rows, elsewhere
