"""Inputs for `npu_fusion_attention`, and its comparison with the reference."""

import torch

import torch_npu
from ops.harness import check, leaves, to_npu
from ops.npu.attention.reference import attend, join, split

attention = torch_npu.npu_fusion_attention
COMPRESSED = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
COMPRESSED_PREFIX = torch.cat([COMPRESSED, (torch.arange(2048) >= 1024).expand(1024, -1)])
FAR = 10**6
TO_LAYOUT = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
}


def qkv(rows=5, columns=7, batches=2, heads=4, kv_heads=2, value_width=8, dtype=torch.float32):
    keys = (batches, kv_heads, columns)
    return leaves((batches, heads, rows, 8), (*keys, 8), (*keys, value_width), dtype=dtype)


def packed_qkv(rows=9, columns=12):
    return leaves((rows, 4, 8), (columns, 2, 8), (columns, 2, 8))


def compare(reference, tensors, layout="BNSD", operator=attention, **options):
    """Masks and options go to the operator only; `tensors` go to both."""

    def run(q, k, v, **more):
        return operator(q, k, v, q.shape[1], layout, scale=0.4, **to_npu(options), **more)[:3]

    more = {name: options.pop(name) for name in ("pse", "sink") if name in options}
    return check(run, reference, *tensors, terms=8, **more)


def seeing(visible):
    return lambda q, k, v: attend(q, k, v, 0.4, visible)


ENDS = {"actual_seq_qlen": [2, 5, 9], "actual_seq_kvlen": [3, 8, 12]}


def each_sequence(heads_first=True, ends=ENDS, **lists):
    def reference(q, k, v):
        q_ends, k_ends = ends.values()
        parts = zip(split(q, q_ends), split(k, k_ends), split(v, k_ends), strict=True)
        results = [
            attend(*part, 0.4, **{name: values[i] for name, values in lists.items()})
            for i, part in enumerate(parts)
        ]
        return join(results, heads_first)

    return reference
