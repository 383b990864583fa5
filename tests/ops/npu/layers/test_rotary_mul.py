import pytest
import torch

import torch_npu
from ops.harness import FLOATS, check, leaves, to_npu


def rotation(size, mode):
    matrix = torch.zeros(size, size, dtype=torch.float64)
    for i in range(size // 2):
        a, b = (i, i + size // 2) if mode == "half" else (2 * i, 2 * i + 1)
        matrix[a, b], matrix[b, a] = 1, -1
    return matrix


def reference(x, cos, sin, mode="half", rotate=None):
    return x * cos + x @ (rotation(x.shape[-1], mode) if rotate is None else rotate) * sin


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("mode", "shape", "table"),
    [
        ("half", (2, 3, 5, 8), (2, 1, 5, 8)),
        ("half", (5, 3, 8), (5, 1, 8)),
        ("interleave", (2, 5, 3, 8), (1, 5, 1, 8)),
    ],
)
def test_rotary_mul(dtype, mode, shape, table):
    tensors = leaves(shape, table, table, dtype=dtype)
    once = (dtype, mode) == (torch.float32, "interleave")
    check(torch_npu.npu_rotary_mul, reference, *tensors, mode, opcheck=once)


def test_a_rotation_matrix_has_no_backward_pass():
    tensors, matrix = leaves((2, 3, 8), (2, 1, 8), (2, 1, 8)), torch.randn(8, 8)
    check(torch_npu.npu_rotary_mul, reference, *(t.detach() for t in tensors), "half", matrix)
    y = torch_npu.npu_rotary_mul(*to_npu(tensors), rotate=matrix.npu())
    with pytest.raises(RuntimeError, match="npu_rotary_mul: there is no backward pass"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("shape", "table", "mode", "message"),
    [
        ((2, 3, 7), (2, 1, 7), "half", "last size must be even"),
        ((2, 3, 8), (2, 1, 4), "half", r"r1 has shape \(2, 1, 4\)"),
        ((2, 3, 5, 8), (5, 8), "half", "r1 .* must have 4 dimensions"),
        ((1, 1, 896), (1, 1, 896), "half", "896, but it must be from 0 to 895"),
        ((2, 3, 5, 8), (2, 1, 5, 8), "interleave", "11SD, 1S1D or S11D"),
        ((2, 3, 8), (2, 1, 8), "quarter", "half or interleave"),
    ],
)
def test_bad_arguments(shape, table, mode, message):
    with pytest.raises(RuntimeError, match=message):
        torch_npu.npu_rotary_mul(*to_npu(leaves(shape, table, table)), mode)
