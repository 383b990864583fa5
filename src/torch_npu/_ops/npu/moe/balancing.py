"""Spreads tokens over the copies of their experts."""

import torch
from torch import Tensor

from torch_npu._ops.define import A3, checks, operator


@operator(
    "npu_moe_update_expert(Tensor expert_ids, Tensor eplb_table, *, Tensor? expert_scales=None, "
    "Tensor? pruning_threshold=None, Tensor? active_mask=None, int local_rank_id=-1, "
    "int world_size=-1, int balance_mode=0) -> (Tensor, Tensor)",
    A3,
)
def update_expert(
    ids: Tensor,
    table: Tensor,
    scales: Tensor | None,
    threshold: Tensor | None,
    active: Tensor | None,
    rank: int,
    world_size: int,
    balance_mode: int,
) -> tuple[Tensor, Tensor]:
    """Picks one copy of each chosen expert, and drops the choices whose weights are small.

        n = eplb_table[e, 0], for e = expert_ids[t, j]
        c = local_rank_id // ceil(world_size / n) in balance_mode 0, and t % n in 1
        ids[t, j] = eplb_table[e, 1 + c]
        kept[t, j] = active_mask[t] and expert_scales[t, j] >= pruning_threshold[j] * its row's sum

    Args:
        expert_ids: (tokens, k), in int32 or int64.
        eplb_table: int32, with a row for each expert: its number of copies, and then their ids.
        expert_scales: (tokens, k) floating weights, or None to keep every choice.
        pruning_threshold: (k,) or (1, k) in float32. It goes with `expert_scales`.
        active_mask: (tokens,) in bool. It needs those two.
        local_rank_id, world_size: this rank and the number of ranks, for `balance_mode` 0.
        balance_mode: choose the copy by the rank (0) or by the token (1).

    Returns:
        ids, in the dtype of `expert_ids`, and kept, for a dispatch's `x_active_mask`.

    Differences: without `expert_scales`, kept is all True, where the chip leaves it undefined.

    Evidence: op-plugin's torch_npu-npu_moe_update_expert.md and test_moe_update_expert.py.
    """
    checks.require_rank("expert_ids", ids, 2)
    checks.require_rank("eplb_table", table, 2)
    checks.limit_dtype([torch.int32, torch.int64], expert_ids=ids)
    checks.limit_dtype([torch.int32], eplb_table=table)
    checks.require_choice("balance_mode", balance_mode, [0, 1])
    checks.require(table.shape[1] > 1, "eplb_table needs at least two columns.")
    checks.require_indices("expert_ids", ids, 0, table.shape[0])
    checks.require_indices("eplb_table's first column", table[:, 0], 1, table.shape[1])
    (tokens, k), copies = ids.shape, table[:, 0].long()[ids.long()]
    if balance_mode:
        chosen = torch.arange(tokens, device=ids.device)[:, None] % copies
    else:
        checks.require(0 <= rank < world_size, "local_rank_id must be from 0 to world_size - 1.")
        chosen = rank // ((world_size + copies - 1) // copies)

    checks.require_together(expert_scales=scales, pruning_threshold=threshold)
    checks.require(active is None or scales is not None, "active_mask needs expert_scales.")
    checks.require_shape("expert_scales", scales, ids.shape)
    checks.require_shape("pruning_threshold", threshold, (k,), (1, k))
    checks.require_shape("active_mask", active, (tokens,))
    checks.limit_dtype([torch.float32], pruning_threshold=threshold)
    checks.limit_dtype([torch.bool], active_mask=active)
    kept = torch.ones_like(ids, dtype=torch.bool)
    if scales is not None and threshold is not None:
        kept = scales >= scales.float().sum(1, keepdim=True) * threshold
    if active is not None:
        kept &= active.bool()[:, None]
    return table[ids.long(), chosen + 1].to(ids.dtype), kept
