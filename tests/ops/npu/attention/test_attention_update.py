import torch

import torch_npu
from ops.npu.serving import attention, expect, refuses


def test_parts_merge_into_the_whole():
    q, k, v = torch.randn(3, 2, 8), torch.randn(9, 2, 8), torch.randn(9, 2, 8)
    parts = [attention(q, *kv, 1) for kv in zip(k.split(4), v.split(4), strict=True)]
    # The last part saw no key.
    results = [*(r.flatten(0, 1).float() for r, _ in parts), torch.full((6, 8), torch.nan)]
    lses = [*(lse.flatten().float() for _, lse in parts), torch.full((6,), torch.inf)]
    whole, lse = attention(q, k, v, 1)
    operator = torch_npu.npu_attention_update
    expect(operator, (whole.flatten(0, 1), None), lses, results, 0)
    expect(operator, (whole.flatten(0, 1), lse.flatten()), lses[:3], results[:3], 1, opcheck=True)
    refuses(operator, "must pair up", lses[:1], results, 0)
