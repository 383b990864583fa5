from unittest import mock

import pytest
import torch

from torch_npu.npu import _limits


def test_options_and_their_shortcuts_are_one_state():
    assert torch.npu.get_mm_bmm_format_nd()
    assert (torch.npu.conv.allow_hf32, torch.npu.matmul.allow_hf32) == (True, False)
    torch.npu.set_option(
        {
            "jitCompile": "enable",
            "ALLOW_INTERNAL_FORMAT": "enable",
            "ALLOW_MATMUL_HF32": "enable",
            "MM_BMM_ND_ENABLE": "disable",
            "CUBE_MATH_TYPE": 2,
        }
    )
    assert torch.npu.config.allow_internal_format
    assert torch.npu.matmul.allow_hf32
    assert torch.npu.matmul.cube_math_type is torch.npu.CubeMathType.USE_FP16
    assert not torch.npu.is_jit_compile_false()
    assert not torch.npu.get_mm_bmm_format_nd()
    with torch.npu.aclnn.flags(allow_hf32=False):
        assert torch.npu.conv.allow_hf32 is torch.npu.aclnn.allow_hf32 is False
    assert torch.npu.conv.allow_hf32


@pytest.mark.parametrize(
    ("option", "error", "complaint"),
    [
        ({"JIT": "enable"}, RuntimeError, "invalid npu option name:JIT"),
        ({"ACL_OP_DEBUG_LEVEL": 5}, ValueError, "ACL_OP_DEBUG_LEVEL.*got 5"),
    ],
)
def test_a_bad_option_changes_nothing(option, error, complaint):
    with pytest.raises(error, match=complaint):
        torch.npu.set_option({"jitCompile": "enable", **option})
    assert torch.npu.is_jit_compile_false()


def test_a_stream_inherits_its_devices_core_limits():
    stream = torch.npu.Stream()
    with mock.patch.dict(_limits._device_limits):
        with pytest.raises(ValueError, match="cube_core_num must be from 0 to 24"):
            torch.npu.set_device_limit(0, cube_num=25)
        torch.npu.set_device_limit(0, cube_num=12)
        torch.npu.set_stream_limit(stream, vector_num=8)
        assert torch.npu.get_stream_limit(stream) == {"cube_core_num": 12, "vector_core_num": 8}
        torch.npu.reset_stream_limit(stream)
        assert torch.npu.get_stream_limit(stream) == {"cube_core_num": 12, "vector_core_num": 48}
        with pytest.raises(RuntimeError, match="only once"):
            torch.npu.set_device_limit(1, cube_num=1)


def test_a_deterministic_region_covers_both_passes():
    seen = []
    x = torch.ones(1, device="npu", requires_grad=True)
    inside = torch.npu.enable_deterministic_with_backward(x) * 2
    seen.append(torch.are_deterministic_algorithms_enabled())
    inside.register_hook(lambda _: seen.append(torch.are_deterministic_algorithms_enabled()))
    outside = torch.npu.disable_deterministic_with_backward(inside)
    seen.append(torch.are_deterministic_algorithms_enabled())
    outside.backward()
    assert [*seen, torch.are_deterministic_algorithms_enabled()] == [True, False, True, False]
    assert x.grad.item() == 2


def test_the_extension_module_reads_and_sets_options():
    from torch_npu import _C

    assert _C._npu_getOption("ALLOW_MATMUL_HF32") is None
    _C._npu_setOption({"ALLOW_MATMUL_HF32": "enable", "ALLOW_INTERNAL_FORMAT": "enable"})
    assert _C._npu_getOption("ALLOW_MATMUL_HF32") == b"enable"
    assert _C._npu_getOption("ALLOW_INTERNAL_FORMAT") == b"enable"


def test_the_fft_plan_cache_keeps_a_valid_limit():
    cache = torch.npu.backends.fft_plan_cache
    cache.max_size = 20
    with pytest.warns(UserWarning, match="from 1 to 99"):
        cache.max_size = 100
    with pytest.raises(RuntimeError, match="read-only"):
        cache.size = 1
    assert cache.max_size == 20


def test_the_libraries_of_cuda_are_declined_with_a_warning():
    with pytest.warns(UserWarning, match="blas handle"):
        assert torch.npu.current_blas_handle() is None
    with pytest.warns(UserWarning, match="no libraries to choose"):
        assert torch.npu.preferred_linalg_library("magma") == torch._C._LinalgBackend.Default
