import pytest
import torch

import chips
import torch_npu
from ops.harness import check, check_rounded_and_exact, leaves, to_npu
from ops.npu.attention.reference import attend, join, split

block_sparse = torch_npu.npu_block_sparse_attention
OPTIONS = {"num_key_value_heads": 1, "scale_value": 0.1, "softmax_lse_flag": 1}


def blocks(*shape):
    mask = (torch.rand(shape) < 0.5).to(torch.int8)
    mask[..., 0] = 1
    return mask


def expanded(mask, rows, columns):
    return mask.repeat_interleave(4, -2).repeat_interleave(128, -1)[..., :rows, :columns] != 0


def test_block_sparse_attention_of_a_batch():
    def reference(q, k, v, mask, *_, **__):
        out, maximum, total = attend(q, k, v, 0.1, expanded(mask, 7, 200))
        return out, (maximum + total.log())[..., :1]

    tensors = leaves((2, 2, 7, 128), (2, 1, 200, 128), (2, 1, 200, 128))
    layouts = {"q_input_layout": "BNSD", "kv_input_layout": "BNSD"}
    arguments = *tensors, blocks(2, 2, 2, 2), [4, 128]
    check_rounded_and_exact(block_sparse, reference, *arguments, **layouts, **OPTIONS)


def test_block_sparse_attention_of_packed_sequences():
    def reference(q, k, v, mask, *_, **__):
        parts = zip(mask, split(q, [3, 9]), split(k, [140, 160]), split(v, [140, 160]), strict=True)
        results = [
            attend(q, k, v, 0.1, expanded(m, q.shape[1], k.shape[1])) for m, q, k, v in parts
        ]
        return join(results)[0], ...

    arguments = *leaves((9, 2, 8), (160, 1, 8), (160, 1, 8)), blocks(2, 2, 2, 2), [4, 128]
    lengths = {"actual_seq_lengths": [3, 6], "actual_seq_lengths_kv": [140, 20]}
    with chips.chip("generic"):
        check(block_sparse, reference, *arguments, **lengths, **OPTIONS)
        with pytest.raises(RuntimeError, match="does not cover"):
            block_sparse(*to_npu(arguments[:4]), [2, 128], **lengths, **OPTIONS)
    with pytest.raises(RuntimeError, match="query has dtype float32, but it must be float16 or"):
        block_sparse(*to_npu(arguments), **lengths, **OPTIONS)


def floyd(q, k_ij, v_ij, k_jk, v_jk, atten_mask, scale_value):
    keys, values = (
        ij[:, :, :, None] + jk.transpose(2, 3)[:, :, None]
        for ij, jk in [(k_ij, k_jk), (v_ij, v_jk)]
    )
    out, maximum, total = attend(
        q[..., None, :], keys, values, scale_value, ~atten_mask[..., None, :]
    )
    return maximum[..., 0, :], total[..., 0, :], out[..., 0, :]


def test_floyd_attention():
    tensors = leaves((2, 2, 3, 4, 8), *[(2, 2, 3, 5, 8)] * 2, *[(2, 2, 5, 4, 8)] * 2)
    options = {"atten_mask": torch.rand(2, 1, 3, 1, 5) < 0.3, "scale_value": 0.3}
    options["atten_mask"][..., 0] = False
    halves = [tensor.detach().bfloat16() for tensor in tensors]
    with chips.chip("generic"):
        check(torch_npu.npu_fused_floyd_attention, floyd, *tensors, **options, opcheck="static")
        check(torch_npu.npu_fused_floyd_attention, floyd, *halves, **options)
    with pytest.raises(RuntimeError, match="is 3, but it must be a multiple of 16"):
        torch_npu.npu_fused_floyd_attention(*to_npu(halves))
