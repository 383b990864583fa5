import itertools

import pytest
import torch

import torch_npu
from ops.harness import FLOATS, check


def on_a_copy(reference):
    return lambda x, *rest: reference(x.clone(), *rest)


@pytest.mark.parametrize("dtype", FLOATS)
def test_gather_sparse_index(dtype):
    x, index = torch.randn(5, 3, dtype=dtype, requires_grad=True), torch.randint(5, (4, 6)).int()
    once = dtype == torch.float32
    check(torch_npu.npu_gather_sparse_index, lambda x, index: x[index], x, index, opcheck=once)
    with pytest.raises(RuntimeError, match="index holds -1, but it must be from 0 to 4"):
        torch_npu.npu_gather_sparse_index(x.npu(), torch.tensor([-1]).npu())


def test_scatter():
    def reference(x, indices, updates, _dim):
        for i, j in itertools.product(range(2), range(4)):
            x[i, indices[i, j], j] = updates[i, j]
        return x

    args = torch.randn(2, 3, 4), torch.randint(3, (2, 4)).int(), torch.randn(2, 4), 1
    check(torch_npu.npu_scatter, on_a_copy(reference), *args, opcheck=True)


def test_scatter_nd_update():
    def reference(x, indices, updates):
        for place, update in zip(indices.tolist(), updates, strict=True):
            x[tuple(place)] = update
        return x

    args = torch.randn(4, 5, 6), torch.tensor([[3, 0], [1, 4], [1, 2]]).int(), torch.randn(3, 6)
    check(torch_npu.npu_scatter_nd_update_, reference, *args, opcheck=True)
    check(torch_npu.npu_scatter_nd_update, on_a_copy(reference), *args, opcheck=True)
    x, indices, updates = (tensor.npu() for tensor in args)
    with pytest.raises(RuntimeError, match=r"indices\[\.\.\., 0\] holds 4"):
        torch_npu.npu_scatter_nd_update(x, indices + 1, updates)
    with pytest.raises(RuntimeError, match="self has dtype int32"):
        torch_npu.npu_scatter_nd_update(x.int(), indices, updates.int())


@pytest.mark.parametrize("axis", [1, -2, -1])
@pytest.mark.parametrize("indices", [[2, 0], [[1, 1], [0, 2]]])
def test_scatter_update(axis, indices):
    def reference(x, indices, updates, axis):
        for i, place in enumerate(indices.tolist()):
            entry, start = place if indices.dim() == 2 else (i, place)
            x[entry : entry + 1].narrow(axis, start, 2).copy_(updates[i])
        return x

    x = torch.randn(2, 4, 5, 6)
    args = x, torch.tensor(indices), torch.randn_like(x.narrow(axis, 0, 2)), axis
    once = axis == -2 and indices == [2, 0]
    check(torch_npu.scatter_update_, reference, *args, opcheck=once)
    check(torch_npu.scatter_update, on_a_copy(reference), *args, opcheck=once)
    with pytest.raises(RuntimeError, match=r"indices holds \d+, but it must be from 0 to"):
        torch_npu.scatter_update(x.npu(), torch.tensor([0, 5]).npu(), args[2].npu(), axis)


@pytest.mark.parametrize("indices", [[3, 0, 1], [[4, 1], [0, 2], [1, 2]]])
def test_scatter_list(indices):
    def in_place(xs, indices, updates, mask):
        for x, place, update, chosen in zip(xs, indices.tolist(), updates, mask, strict=True):
            start, length = place if indices.dim() == 2 else (place, 2)
            if chosen:
                x[:, start : start + length] = update[:, :length]

    def functional(xs, *rest):
        xs = [x.clone() for x in xs]
        in_place(xs, *rest)
        return xs

    xs, mask = [torch.randn(2, 5, 4) for _ in range(3)], torch.tensor([1, 0, 1]).byte()
    args, once = (xs, torch.tensor(indices), torch.randn(3, 2, 2, 4), mask), indices[0] == 3
    check(torch_npu.npu_scatter_list_, in_place, *args, opcheck=once)
    check(torch_npu.npu_scatter_list, functional, *args, opcheck=once)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_masked_fill_range(axis):
    def reference(x, start, end, value, axis):
        for i, j in itertools.product(range(2), range(4)):
            part = x if axis == 0 else x[j : j + 1]
            part.narrow(axis, start[i, j], end[i, j] - start[i, j]).fill_(value[i])
        return x

    start = torch.randint(3, (2, 4)).int()
    args = torch.randn(4, 5, 6), start, start + torch.randint(3, (2, 4)).int(), torch.randn(2), axis
    check(torch_npu.npu_masked_fill_range, on_a_copy(reference), *args, opcheck=axis == 2)


@pytest.mark.parametrize("axis", [-1, 0, 1])
def test_one_hot(axis):
    def reference(indices, axis, depth, on, off):
        planes = [torch.where(indices == i, on, off).double() for i in range(depth)]
        return torch.stack(planes, dim=axis)

    args = torch.randint(-1, 6, (3, 5)), axis, 4, 2.5, -1.0
    check(torch_npu.npu_one_hot, reference, *args, opcheck=axis == -1)


def test_the_gradient_of_a_gather_checks_its_indices():
    grad, index = torch.ones(1, 2).npu(), torch.tensor([3]).npu()
    with pytest.raises(RuntimeError, match="index holds 3, but it must be from 0 to 2"):
        torch_npu.npu_gather_sparse_index_backward(grad, [3, 2], index)
