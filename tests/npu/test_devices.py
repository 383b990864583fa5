import importlib
import threading

import pytest
import torch

import torch_npu
from torch_npu.npu._state import parse_visible_devices


@pytest.mark.parametrize("second", [1, "npu:1", torch.device("npu", 1), torch.npu.device(1)])
def test_every_spelling_of_a_device_selects_it(second):
    with torch.npu.device(second):
        assert torch.npu.current_device() == torch.accelerator.current_device_index() == 1
        assert torch.ones(1).npu().device == torch.ones(1, device="npu").device
        assert torch.ones(1).npu().device.index == 1
    assert torch.npu.current_device() == 0


def test_a_device_context_is_reusable_and_survives_errors():
    context = torch.npu.device(1)
    with pytest.raises(KeyError), context, torch.npu.device(0), context:
        raise KeyError
    assert torch.npu.current_device() == 0


def test_device_of_follows_only_npu_tensors():
    with torch.npu.device_of(torch.ones(1, device="npu:1")), torch.npu.device_of(torch.ones(1)):
        assert torch.npu.current_device() == 1


def test_each_thread_has_its_own_current_device():
    seen = []

    def work():
        torch.npu.set_device(1)
        seen.append(torch.npu.current_device())

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert (seen, torch.npu.current_device()) == ([1], 0)


@pytest.mark.parametrize("index", [2, 64, 256])
def test_a_missing_device_is_refused(index):
    with pytest.raises(RuntimeError, match=f"no npu:{index}.*NPU_EMULATOR_DEVICES"):
        torch.npu.set_device(index)
    for query in (
        torch.npu.get_device_name,
        torch.npu.get_device_properties,
        torch.npu.mem_get_info,
        torch.npu.current_stream,
        torch.npu.get_rng_state,
    ):
        with pytest.raises(AssertionError, match="Invalid device id"):
            query(index)


def test_another_kind_of_device_is_refused():
    with pytest.raises(ValueError, match="Expected a npu device, but got: cpu"):
        torch.npu.synchronize("cpu")


def test_properties():
    first, second = map(torch.npu.get_device_properties, (0, 1))
    assert first.name == torch.npu.get_device_name() == "Ascend910B3"
    assert first.total_memory == torch.npu.mem_get_info()[1]
    assert first.multi_processor_count == first.vector_core_num
    assert (first.major, first.minor, first.warp_size) == (None, None, None)
    assert first.uuid != second.uuid
    assert "name='Ascend910B3', total_memory=62432MB" in repr(first)
    assert torch.npu.can_device_access_peer(0, 1)
    assert not torch.npu.can_device_access_peer(1, 1)


def test_capability_comes_only_from_the_environment(monkeypatch):
    for value, complaint in (("", "can supply one"), ("8.a", "is '8.a'")):
        monkeypatch.setenv("TORCH_NPU_DEVICE_CAPABILITY", value)
        with pytest.warns(UserWarning, match=complaint):
            assert torch.npu.get_device_capability() is None
    monkeypatch.setenv("TORCH_NPU_DEVICE_CAPABILITY", "8.10")
    assert torch.npu.get_device_capability() == (8, 10)


@pytest.mark.parametrize(
    ("text", "visible"),
    [
        (None, [0, 1, 2, 3]),
        ("", []),
        ("1,3", [1, 3]),
        ("1,", [1]),
        ("0,,2", [0]),
        (",0", []),
        ("1, 2", [1]),
        ("-1", []),
        ("npu0", []),
        ("0,32,1", [0]),
        ("4", []),
        ("0,0", []),
        ("2,1", []),
    ],
)
def test_visible_devices_follow_the_drivers_rules(text, visible):
    assert parse_visible_devices(text, installed=4) == visible


def test_cann_versions():
    utils = torch_npu.npu.utils
    assert torch.version.cann == torch_npu.utils.get_cann_version() == "9.1.0"
    assert utils.get_cann_version("CAN") == ""
    versions = ["8.3.RC1", "9.1.RC1", "9.1.0", "9.1.1", "10.0.T3", "latest"]
    assert [utils._is_gte_cann_version(v) for v in versions] == [True] * 3 + [False] * 3
    with pytest.raises(RuntimeError, match="less than"):
        utils._is_gte_cann_version("7.0.0")


def test_npu_is_the_accelerator():
    assert torch.accelerator.current_accelerator(check_available=True) == torch.device("npu")
    assert torch.accelerator.device_count() == torch.npu.device_count() == 2
    assert torch.get_device_module() is torch.npu is torch_npu.npu


@pytest.mark.parametrize("name", ["amp", "amp.grad_scaler", "memory", "random", "streams"])
def test_submodules_import_under_both_names(name):
    assert importlib.import_module(f"torch.npu.{name}").__name__ == f"torch_npu.npu.{name}"
