"""Input pairs, skips and small helpers."""

import unittest

import numpy as np
import pytest
import torch

import torch_npu
from torch_npu.testing import common_utils as utils
from torch_npu.testing import testcase


def runs(decorator):
    try:
        return decorator(lambda self: True)(None)
    except unittest.SkipTest:
        return False


@pytest.mark.parametrize(("requested", "expected"), [(-1, 0), (3, 3), (29, 29)])
def test_common_tensor_draws_from_numpy(requested, expected):
    shape = (2, 3, 4, 5)
    np.random.seed(1)
    cpu, npu = utils.create_common_tensor([np.float16, requested, shape], -2, 2)
    drawn = np.random.RandomState(1).uniform(-2, 2, shape).astype(np.float16)
    assert np.array_equal(cpu.numpy(), drawn)
    assert torch.equal(npu.cpu(), cpu)
    assert torch_npu.get_npu_format(npu) == expected


@pytest.mark.parametrize(
    ("asked", "given"),
    [(torch.bool, torch.bool), (torch.half, torch.half), (torch.float64, torch.int32)],
)
def test_dtype_tensor(asked, given):
    cpu, other = utils.create_dtype_tensor((500,), asked, no_zero=True, device="cpu")
    assert cpu.dtype == other.dtype == given
    assert cpu.all()
    assert cpu.float().abs().max() <= 5


def test_broadcast_cases():
    results = utils.test_2args_broadcast(torch.add)
    assert [cpu.shape for cpu, _ in results] == [(2, 3, 4, 5)] * 2
    assert all(np.array_equal(cpu, npu) for cpu, npu in results)


def test_set_up_class_selects_the_device(monkeypatch):
    class Suite(testcase.TestCase):
        pass

    monkeypatch.setenv("SET_NPU_DEVICE", "1")
    before = torch.npu.current_device()
    try:
        Suite.setUpClass()
        assert (Suite.npu_device, torch.npu.current_device()) == ("npu:1", 1)
    finally:
        torch.npu.set_device(before)


@pytest.mark.parametrize(
    ("chip", "family"),
    [
        ("Ascend910B3", "Ascend910B"),
        ("Ascend910_9391", "Ascend910_93"),
        ("Ascend950PR_9599", "Ascend950"),
        ("Ascend310P3", "Ascend310P"),
    ],
)
def test_supported_devices(chip, family, monkeypatch):
    monkeypatch.setattr(torch_npu.npu, "get_device_name", lambda index: chip)
    assert runs(utils.SupportedDevices(["Ascend910A", family]))
    assert not runs(utils.SupportedDevices(["Ascend910A", chip]))


def test_a_whole_class_can_be_skipped():
    @utils.SupportedDevices(["NoSuchChip"])
    class Suite(testcase.TestCase):
        pass

    with pytest.raises(unittest.SkipTest, match="NoSuchChip"):
        Suite.setUpClass()


def test_cann_versions_are_ordered(monkeypatch):
    order = ["8.3.T9", "8.3.RC1.alpha002", "8.3.RC1", "8.3.0", "8.10.0", "9.0.0-beta.1", "9.0.0"]
    for have, version in enumerate(order):
        monkeypatch.setattr(torch_npu.npu.utils, "get_cann_version", lambda module, v=version: v)
        verdicts = [runs(utils.SkipIfNotGteCANNVersion(needed)) for needed in order]
        assert verdicts == [need <= have for need in range(len(order))]
    with pytest.raises(ValueError, match="not a CANN version"):
        runs(utils.SkipIfNotGteCANNVersion("new"))


def test_build_dependent_skips():
    assert runs(utils.SkipIfNoLapack()) == torch._C.has_lapack
    assert not runs(utils.SkipIfNotRegistered()("MyOp"))


def test_freeze_rng_state():
    with utils.freeze_rng_state():
        inside = torch.rand(3)
    assert torch.equal(torch.rand(3), inside)


def test_iteration_helpers():
    indices = [list(utils.iter_indices(torch.empty(shape))) for shape in [(), (2,), (1, 2)]]
    assert indices == [[], [0, 1], [(0, 0), (0, 1)]]
    assert utils.is_iterable(torch.ones(1))
    assert not utils.is_iterable(torch.ones(()))


def test_operators_in_a_profile():
    with torch.autograd.profiler.profile() as profile:
        torch.ones(2).sin()
    assert utils.check_operators_in_prof(["aten::sin"], profile, ["aten::cos"])
    assert not utils.check_operators_in_prof(["aten::cos"], profile)
    assert not utils.check_operators_in_prof(["aten::sin"], profile, ["aten::ones"])


def test_cycles_per_ms():
    assert 0 < utils.get_cycles_per_ms() < float("inf")
