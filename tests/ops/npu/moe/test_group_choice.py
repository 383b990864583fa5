import pytest
import torch

import torch_npu
from ops.npu.serving import expect, half


def best_groups(scores, groups, kept, n):
    result = torch.zeros_like(scores)
    for row, target in zip(scores, result, strict=True):
        worth = [sum(sorted(group.tolist())[-n:]) for group in row.chunk(groups)]
        for group in sorted(range(groups), key=lambda g: -worth[g])[:kept]:
            target.chunk(groups)[group].copy_(row.chunk(groups)[group])
    return result


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_group_topk(dtype):
    scores = half(5, 24).to(dtype)
    writes = {"self": best_groups(scores, 6, 2, 2)}
    found = scores.npu()
    torch_npu._npu_group_topk(found, k=2, group_num=6, n=2)
    assert found.cpu().equal(writes["self"])
    torch.library.opcheck(torch_npu._npu_group_topk.default, (found, 2, 6, 2))


@pytest.mark.parametrize("mapped", [False, True])
def test_fused_add_topk_div(mapped):
    x, bias = half(5, 32), torch.rand(32).half()
    chosen = best_groups(x.double().sigmoid() + bias, 8, 3, 2).topk(4).indices
    weights = x.double().sigmoid().gather(1, chosen)
    weights = 2.5 * weights / weights.sum(1, keepdim=True)
    options = {"group_num": 8, "group_topk": 3, "n": 2, "k": 4, "scale": 2.5, "opcheck": True}
    if mapped:
        counts, table = torch.randint(1, 4, (32,)).int(), torch.randint(99, (32, 3)).int()
        chosen = torch.tensor(
            [[table[e, t % counts[e]] for e in row] for t, row in enumerate(chosen)]
        )
        options |= {"enable_expert_mapping": True, "mapping_num": counts, "mapping_table": table}
        options |= {"y": torch.zeros(5, 4), "indices": torch.zeros(5, 4).int()}
        options["writes"] = {"y": weights, "indices": chosen}
    found = expect(torch_npu.atb.npu_fused_add_topk_div, (weights, chosen), x, bias, **options)
    assert (found[0].dtype, found[1].dtype) == (torch.float32, torch.int32)
