import pytest
import torch

import chips
import torch_npu
from ops.harness import check, check_registration


def test_an_overflow_gives_inf_and_sets_no_flag():
    zeros = torch.zeros(8, dtype=torch.float64)
    status = check(torch_npu.npu_alloc_float_status, lambda _: zeros, torch.ones(2), opcheck=True)
    check(torch_npu.npu_clear_float_status, lambda _: zeros, status.cpu(), opcheck=True)
    assert (torch.full([2], 6e4).half().npu() * 2).isinf().all()
    check(torch_npu.npu_get_float_status, lambda _: zeros.int(), status.cpu(), opcheck=True)
    with pytest.raises(NotImplementedError, match="npu_get_float_status: mode=1"):
        torch_npu.npu_get_float_status(status, 1)


def test_prefetch_checks_its_range():
    x = torch.ones(4).npu()
    assert torch_npu.npu_prefetch(x, None, 1000, 15) is None
    check_registration(torch_npu.npu_prefetch, x, None, 8)
    with pytest.raises(RuntimeError, match=r"offset is 16, but .* 16 bytes"):
        torch_npu.npu_prefetch(x, None, 1, 16)
    with pytest.raises(RuntimeError, match="max_size is 0"):
        torch_npu.npu_prefetch(x, None, 0)


def test_matmul_checksum_finds_a_corrupted_element():
    a, b = torch.randn(2, 2, 64, 64).bfloat16().npu()
    c = a @ b
    assert not torch_npu.matmul_checksum(a, b, c)
    c[1, 3, 5] += 32
    assert torch_npu.matmul_checksum(a, b, c)
    with pytest.raises(TypeError, match="b must be an npu tensor"):
        torch_npu.matmul_checksum(a, b.cpu(), c)
    with chips.chip("Ascend310P3"), pytest.raises(RuntimeError, match="but not on Ascend310P3"):
        torch_npu.matmul_checksum(a, b, c)
