import pytest
import torch

import torch_npu
from ops.harness import FLOATS, check
from ops.npu.quantised import Rounded, check_quantised, constant, packed_scales, refused, scales
from torch_npu import npu_transpose_batchmatmul


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("perm_x1", "parts"), [(None, 1), ([1, 0, 2], 1), ([1, 0, 2], 2)])
def test_transpose_batchmatmul(dtype, perm_x1, parts):
    def reference(x, weight, **_):
        y = torch.einsum("mbk,bkn->mbn" if perm_x1 else "bmk,bkn->mbn", x, weight)
        return y if parts == 1 else torch.stack(y.flatten(1).chunk(parts, 1))

    x, weight = torch.randn((3, 4, 16) if perm_x1 else (4, 3, 16)), torch.randn(4, 16, 32)
    options = {"perm_x1": perm_x1, "batch_split_factor": parts}
    once = dtype == torch.float32 and parts == 2
    check(
        npu_transpose_batchmatmul, reference, x.to(dtype), weight.to(dtype), **options, opcheck=once
    )


def test_transpose_batchmatmul_with_int8_results():
    x, weight, scale = (
        torch.randn(2, 3, 16).half(),
        torch.randn(2, 16, 16).half(),
        scales(32, size=15),
    )
    expected = Rounded(torch.cat(list(x.double() @ weight.double()), 1)[:, None] * scale)
    check_quantised(
        npu_transpose_batchmatmul, constant(expected), x, weight, scale=packed_scales(scale)
    )


@pytest.mark.parametrize("name", ["npu_batch_gather_matmul", "npu_batch_gather_matmul_"])
@pytest.mark.parametrize("low_rank", [False, True])
def test_batch_gather_matmul(name, low_rank):
    def reference(y, x, second, indices, first, layer, scale, start, size):
        for row, adapter in enumerate(indices.tolist()):
            if adapter >= 0:
                hidden = x[row] if first is None else first[adapter, layer] @ x[row]
                y[row, start : start + size] += scale * second[adapter, layer] @ hidden
        return y

    y, x, second = (
        torch.randn(4, 40).half(),
        torch.randn(4, 32).half(),
        torch.randn(3, 2, 16, 16 if low_rank else 32).half(),
    )
    first = torch.randn(3, 2, 16, 32).half() if low_rank else None
    arguments = y, x, second, torch.tensor([2, -1, 0, 2]).int(), first, 1, 0.25, 8, 16
    check(
        getattr(torch_npu, name),
        reference,
        *arguments,
        terms=32,
        opcheck=low_rank and name.endswith("_"),
    )


def test_bad_arguments():
    x, weight = torch.ones(2, 3, 16).half(), torch.ones(2, 16, 16).half()
    refused(
        "n is 8, but it must be a multiple of 16", npu_transpose_batchmatmul, x, weight[..., :8]
    )
    refused("perm_y is [0, 1, 2]", npu_transpose_batchmatmul, x, weight, perm_y=[0, 1, 2])
    refused("weight, after perm_x2, has shape", npu_transpose_batchmatmul, x, weight[:1])
    gather, indices = torch_npu.npu_batch_gather_matmul_, torch.tensor([0, 1, 2]).int()
    refused("indices holds 2", gather, x[0], x[1], weight[:, None], indices)
    refused("do not fit", gather, x[0], x[1], weight[:, None], indices % 2, y_offset=1)
