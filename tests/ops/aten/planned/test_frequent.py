"""A call that comes often moves to our kernels, and nothing but its speed changes."""

import math
import operator

import pytest
import torch

from launches import cpu_engine_only, on_our_kernels
from torch_npu._ops.aten.planned.frequent import PATIENCE
from torch_npu.emulator.testing import assert_matches_cpu

pytestmark = cpu_engine_only
SINGLE, HALF, BRAIN = torch.float32, torch.float16, torch.bfloat16
SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-40, 6e-8, 65504.0, 3e38]


def drawn(*shape, dtype):
    x = torch.randn(shape) * 10 ** torch.randint(-3, 4, shape).float()
    x.view(-1)[torch.randperm(x.numel())[: len(SPECIAL)]] = torch.tensor(SPECIAL)[: x.numel()]
    return x.to(dtype).npu()


def bits(x):
    """Any NaN counts as the same."""
    x = x.cpu().contiguous()
    return x.masked_fill(x.isnan(), math.nan).view(-1).view(torch.uint8).tolist()


def assert_unchanged_when_frequent(name, call):
    with on_our_kernels(but_not=[name]):
        first = call()
    with on_our_kernels(name):
        for _ in range(PATIENCE):
            last = call()
    assert (last.dtype, last.shape, last.stride()) == (first.dtype, first.shape, first.stride())
    assert bits(last) == bits(first)


@pytest.mark.parametrize("dtype", [SINGLE, HALF, BRAIN], ids=str)
@pytest.mark.parametrize("name", ["add", "sub", "mul", "div"])
def test_arithmetic(name, dtype):
    x, function = drawn(2, 1, 7, 107, dtype=dtype).transpose(1, 2), getattr(torch, name)
    for other in drawn(1, 107, dtype=dtype), 0.1, 3:
        assert_unchanged_when_frequent(f"{name}.Tensor", lambda other=other: function(x, other))
    in_place = getattr(torch.Tensor, f"{name}_")
    assert_unchanged_when_frequent(f"{name}_.Tensor", lambda: in_place(x.clone(), 0.7))


def test_dtypes_are_promoted():
    x, y = drawn(5, 109, dtype=BRAIN), drawn(5, 1, dtype=SINGLE)
    assert_unchanged_when_frequent("mul.Tensor", lambda: x * y)


@pytest.mark.parametrize(
    ("name", "function", "dtype"),
    [
        ("neg", operator.neg, BRAIN),
        ("pow.Tensor_Scalar", lambda x: x**2, HALF),
        ("rsqrt", torch.rsqrt, SINGLE),
        ("cat", lambda x: torch.cat([x[:, 50:], x[:, :3], x], -1), BRAIN),
        ("copy_", torch.Tensor.float, HALF),
        ("copy_", torch.Tensor.half, SINGLE),
        ("copy_", torch.Tensor.bfloat16, SINGLE),
        ("copy_", lambda x: x[:, 1:].contiguous(), BRAIN),
    ],
)
def test_the_others(name, function, dtype):
    x = drawn(9, 113, dtype=dtype)
    assert_unchanged_when_frequent(name, lambda: function(x))


def test_each_number_has_its_own_plan():
    x = torch.ones(3, 127).npu()
    for number in [2.0] * (PATIENCE + 1) + [3.0, 2, 0.0, -0.0]:
        assert bits(x * number) == bits(torch.full((3, 127), float(number)))


def test_a_frequent_mistake_still_raises():
    x = torch.ones(3, 131).npu()
    for mistake, message in (
        (lambda: x + x[:2], "must match"),
        (lambda: x[:1].clone().add_(x), "broadcast"),
        (lambda: x[0].expand(3, 131).mul_(2), "single memory location"),
        (lambda: x[0].expand(3, 131).copy_(x.half()), "single memory location"),
        (lambda: x.view(-1)[1:].add_(x.view(-1)[:-1]), "single memory location"),
        (lambda: torch.cat([x, x[:, 1:]]), "must match"),
    ):
        for _ in range(PATIENCE + 2):
            with pytest.raises(RuntimeError, match=message):
                mistake()


def test_shapes_that_come_once_are_never_planned():
    x = torch.ones(1 << 22).npu()
    with on_our_kernels(but_not=["neg"]):
        for length in (*range(200, 200 + 3 * PATIENCE), len(x)):
            x[:length].neg()


@pytest.mark.parametrize("keeps", [False, True])
def test_the_mean_of_long_rows(keeps):
    x = torch.randn(2, 3, 301, requires_grad=True)
    with on_our_kernels("mean.dim"):
        assert_matches_cpu(lambda x: x.mean(-1, keeps), x)
        assert_matches_cpu(lambda x: x[0, 0].mean(0, keeps), x)
