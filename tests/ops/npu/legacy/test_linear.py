import pytest
import torch

import torch_npu
from ops.harness import FLOATS, check


@pytest.mark.parametrize("dtype", FLOATS)
def test_linear(dtype):
    tensors = [torch.randn(s, dtype=dtype, requires_grad=True) for s in ((5, 9), (4, 9), 4)]
    linear = torch.nn.functional.linear
    check(torch_npu.npu_linear, linear, *tensors, terms=9, opcheck=dtype == torch.float32)
    check(torch_npu.npu_linear, linear, *tensors[:2], terms=9)
    with pytest.raises(RuntimeError, match=r"input has shape \(1, 5, 9\), but it must have 2"):
        torch_npu.npu_linear(tensors[0][None].npu(), tensors[1].npu())


def test_integer_products_are_exact():
    a, b = torch.randint(10_000, (3, 9)).int(), torch.randint(10_000, (9, 4)).int()
    check(torch_npu.npu_bmmV2, lambda a, b, _: a @ b, a, b, [])
    check(torch_npu.npu_linear, lambda a, b: a @ b.T, a, b.T)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shapes", [((2, 3, 4, 5), (3, 5, 2)), ((5,), (3, 5, 2))])
def test_bmm(dtype, shapes):
    pair = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    once = dtype == torch.float32 and len(shapes[0]) > 1
    check(torch_npu.npu_bmmV2, lambda a, b, _: a @ b, *pair, [], terms=9, opcheck=once)


def test_bmm_sums_to_the_sizes_asked_for():
    pair = torch.randn(3, 4, 5), torch.randn(3, 5, 2)
    check(torch_npu.npu_bmmV2, lambda a, b, _: torch.einsum("bij,bjk->ik", a, b), *pair, [4, 2])
