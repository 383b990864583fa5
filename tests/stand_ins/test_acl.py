import pytest
import torch
from acl.rt import memcpy

import acl
import chips

TO_DEVICE, TO_HOST = 1, 2


def test_ray_finds_the_cards():
    assert acl.init() == 0
    assert acl.rt.get_device_count() == (torch.npu.device_count(), 0)
    assert acl.get_soc_name() == torch.npu.get_device_name()


def test_the_current_device_is_pytorchs():
    with torch.npu.device(0):
        assert acl.rt.set_device(1) == 0
        assert acl.rt.get_device() == (1, 0) and torch.npu.current_device() == 1
        assert acl.rt.set_device(99) != 0 and torch.npu.current_device() == 1


def test_memory_is_saved_and_restored_by_its_address():
    x, backup = torch.arange(6.0).npu(), torch.empty(6)
    assert memcpy(backup.data_ptr(), 24, x.data_ptr(), 24, TO_HOST) == 0
    assert acl.rt.memset(x.data_ptr(), 24, 0, 24) == 0 and not x.any()
    assert memcpy(x.data_ptr(), 24, backup.data_ptr(), 8, TO_DEVICE) == 0
    assert x.tolist() == [0, 1, 0, 0, 0, 0] and backup.tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(("room", "count", "kind"), [(4, 8, 1), (8, -1, 1), (8, 8, 9)])
def test_a_bad_copy_fails_and_writes_nothing(room, count, kind):
    x, source = torch.zeros(2).npu(), torch.ones(2)
    assert memcpy(x.data_ptr(), room, source.data_ptr(), count, kind) == 100000
    assert not x.any()


def test_raw_memory_counts_against_the_device():
    before = torch.npu.memory_allocated()
    address, status = acl.rt.malloc(1 << 20, 0)
    assert status == 0 and torch.npu.memory_allocated() > before + (1 << 20)
    assert acl.rt.get_mem_info(1) == (*torch.npu.mem_get_info(), 0)
    assert acl.rt.free_host(address) != 0
    assert acl.rt.free(address) == 0 and acl.rt.free(address) != 0
    assert torch.npu.memory_allocated() == before
    assert acl.rt.malloc(1 << 50, 0) == (0, 207001)


def test_what_is_missing_says_so():
    with pytest.raises(AttributeError, match="stand-in for acl has no 'media'"):
        _ = acl.media
    assert acl.rt.get_device_info(0, 601) == (2201, 0)
    with chips.chip("Ascend310P3"), pytest.raises(NotImplementedError, match="attribute 601"):
        acl.rt.get_device_info(0, 601)
