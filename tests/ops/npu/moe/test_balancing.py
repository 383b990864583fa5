import math

import pytest
import torch

import chips
import torch_npu

TABLE = [[1, 7, 0, 0], [2, 3, 5, 0], [3, 1, 2, 4]]
IDS = [[0, 1], [1, 2], [2, 0], [2, 1]]


def update(ids=IDS, **options):
    tensors = torch.tensor(ids).npu(), torch.tensor(TABLE, dtype=torch.int32).npu()
    return torch_npu.npu_moe_update_expert(*tensors, **options)


def test_a_copy_is_chosen_by_the_rank_or_by_the_token():
    with chips.chip("Ascend910_93"):
        for rank in range(8):
            ids, kept = update(local_rank_id=rank, world_size=8)
            copy = [row[1 + rank // math.ceil(8 / row[0])] for row in TABLE]
            assert ids.tolist() == [[copy[e] for e in row] for row in IDS] and kept.all()
        assert update(balance_mode=1)[0].tolist() == [[7, 3], [5, 2], [4, 7], [1, 5]]


def test_light_choices_and_inactive_tokens_are_dropped():
    given = {
        "expert_scales": [[3.0, 1.0], [7.0, 1.0], [1.0, 1.0], [1.0, 1.0]],
        "pruning_threshold": [0.6, 0.25],
        "active_mask": [True, True, True, False],
    }
    with chips.chip("Ascend910_93"):
        _, kept = update(balance_mode=1, **{k: torch.tensor(v).npu() for k, v in given.items()})
    assert kept.tolist() == [[True, True], [True, False], [False, True], [False, False]]


def test_bad_calls_are_refused():
    with pytest.raises(RuntimeError, match="exists on Atlas A3"):
        update(balance_mode=1)
    with chips.chip("Ascend910_93"):
        with pytest.raises(RuntimeError, match="local_rank_id must be"):
            update()
        with pytest.raises(RuntimeError, match="expert_ids holds 3"):
            update([[3]], balance_mode=1)
