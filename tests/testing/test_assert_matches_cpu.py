"""The strict comparison of a function on the npu with the CPU."""

import pytest
import torch

import torch_npu
from torch_npu.emulator.testing import assert_matches_cpu


def on_npu(change):
    """A function that is the identity for the reference, and ``change`` on the npu."""
    return lambda x: x if x.dtype == torch.float64 else change(x)


def test_both_sides_get_the_same_rounded_values():
    seen = []

    def function(x, others, scale):
        seen.append((x.device.type, x.dtype, x.tolist(), others[0].device.type, others[0].dtype))
        return {"scaled": x * scale, "top": x.max(0), "count": 3, "first": x[0].item()}

    x = torch.tensor([0.1, 0.7], requires_grad=True)
    assert_matches_cpu(function, x, [torch.arange(2)], 2, dtypes=[torch.half])
    assert seen == [
        ("cpu", torch.float64, x.half().tolist(), "cpu", torch.int64),
        ("npu", torch.half, x.half().tolist(), "npu", torch.int64),
    ]


@pytest.mark.parametrize(
    ("name", "ranks"), [("NC1HWC0", [1, 2, 4]), ("FRACTAL_NZ", [2, 4, 5]), ("NDC1HWC0", [5])]
)
def test_inputs_are_cast_where_the_rank_fits(name, ranks):
    wanted, cast = torch_npu.Format[name], []

    def function(*xs):
        cast.extend(x.ndim for x in xs if not x.is_cpu and torch_npu.get_npu_format(x) == wanted)
        return [-x for x in xs]

    inputs = [torch.randn([2] * rank, requires_grad=True) for rank in (0, 1, 2, 4, 5)]
    assert_matches_cpu(function, *inputs, dtypes=[torch.float32], formats=[wanted])
    assert cast == ranks


@pytest.mark.parametrize(
    ("change", "fragment"),
    [
        (lambda x: x + 1, "torch.float32, format None, output: result error: 4 of 4"),
        (lambda x: x + (x.dtype == torch.bfloat16), "torch.bfloat16, format None, output"),
        (lambda x: x.cpu(), "not on the npu"),
        (lambda x: x.half(), "dtype error"),
        (lambda x: x[:2], "shape error"),
        (lambda x: (x, x), "outputs"),
        (lambda x: x.detach(), "outputs that require grad"),
        (lambda x: 2 * x - x.detach(), r"gradient of inputs\[0\]: result error"),
    ],
)
def test_faults_are_named(change, fragment):
    with pytest.raises(AssertionError, match=fragment):
        assert_matches_cpu(on_npu(change), torch.randn(4, requires_grad=True))


def test_gradients_can_be_left_out():
    x = torch.randn(4, requires_grad=True)
    assert assert_matches_cpu(on_npu(torch.detach), x, gradients=False) is None


def test_inputs_and_generators_are_left_alone():
    def function(x, counts, unused):
        torch.rand(2, device=x.device)
        return x.mul_(2), counts.add_(1)

    x, counts = torch.ones(3, dtype=torch.float64, requires_grad=True), torch.zeros(3).long()
    before = torch.get_rng_state(), torch.npu.get_rng_state()
    assert_matches_cpu(function, x, counts, x, dtypes=[torch.float64, torch.half])
    assert (x.tolist(), x.grad, counts.tolist()) == ([1, 1, 1], None, [0, 0, 0])
    assert all(map(torch.equal, before, (torch.get_rng_state(), torch.npu.get_rng_state())))


@pytest.mark.parametrize(
    ("function", "options", "fragment"),
    [
        (torch.neg, {"dtypes": []}, "at least one"),
        (torch.neg, {"dtypes": [torch.int32]}, "torch.int32"),
        (torch.neg, {"formats": [999]}, "999"),
        (lambda x: None, {}, "nothing to compare"),
    ],
)
def test_checks_that_would_prove_nothing_are_refused(function, options, fragment):
    with pytest.raises(ValueError, match=fragment):
        assert_matches_cpu(function, torch.ones(2), **options)
