"""Tensors with and without values, and the steps that the planted programs share."""

import io

import torch

import torch_npu
from torch_npu import Format


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="npu")


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device="npu")


def rand(*shape, dtype=torch.float32):
    return torch.rand(shape, dtype=dtype, device="npu")


def ints(*values):
    return torch.tensor(values, dtype=torch.int32).npu()


def half_filled(*shape, dtype=torch.float32):
    """The first half of the rows have values."""
    x = empty(*shape, dtype=dtype)
    x[: len(x) // 2] = 1
    return x


def filled_by_rows(source, rows):
    x = source()
    for row in range(rows):
        x[row] = torch.ones(x.shape[1:]).to(x.dtype)
    return x.clone()


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def in_nz(x):
    return torch_npu.npu_format_cast(x, Format.FRACTAL_NZ)


def gradient(function, x):
    leaf = rand(4, 16).requires_grad_()
    function(leaf).backward(x)
    return leaf.grad
