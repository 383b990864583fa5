import pytest
import torch

import chips
from versions import needs_torch

pytestmark = pytest.mark.filterwarnings("ignore:.*do not support double")
REAL_CHIPS = ["Ascend910B", "Ascend910_93", "Ascend310P"]


@pytest.fixture(params=REAL_CHIPS)
def real_chip(request):
    with chips.chip(request.param):
        yield


@pytest.mark.parametrize(
    ("chip", "name", "soc_version", "modern"),
    [
        ("Ascend910B", "Ascend910B3", 223, True),
        (" 910b4-1 ", "Ascend910B4-1", 225, True),
        ("Ascend910_93", "Ascend910_9382", 253, True),
        ("Ascend310P", "Ascend310P3", 202, False),
        ("generic", "Ascend910B3", 223, True),
    ],
)
def test_identity_and_defaults(chip, name, soc_version, modern):
    with chips.chip(chip):
        assert (torch.npu.get_device_name(), torch.npu.get_soc_version()) == (name, soc_version)
        assert torch.npu.is_bf16_supported() == torch.npu.is_jit_compile_false() == modern
        assert torch.npu.config.allow_internal_format != modern
        assert (torch.bfloat16 in torch.npu.get_amp_supported_dtype()) == modern


@needs_torch("2.10", "a device's capability")
@pytest.mark.parametrize(
    ("chip", "modern"),
    [("Ascend910B", True), ("Ascend910_93", True), ("Ascend310P", False), ("generic", True)],
)
def test_the_accelerator_module_knows_the_dtypes(chip, modern):
    with chips.chip(chip):
        # The public wrapper caches its answer.
        dtypes = torch._C._accelerator_getDeviceCapability(0)["supported_dtypes"]
        assert (torch.bfloat16 in dtypes, torch.float16 in dtypes) == (modern, True)


def test_a_cast_to_double_alone_gives_a_float32_copy(real_chip):
    x = torch.ones(2, device="npu")
    for result in (x.double(), x.to(torch.float64), x.type(torch.float64), x.int().double()):
        assert result.dtype == torch.float32
        assert result.data_ptr() != x.data_ptr()


def test_other_routes_give_real_doubles(real_chip):
    x, wide = torch.ones(2, device="npu"), torch.tensor(0.1, dtype=torch.float64).npu()
    assert wide.item() == 0.1
    zeros = torch.zeros(1, dtype=torch.float64, device="npu")
    for result in (wide.double(), x.to("npu", torch.float64), x.to(wide), x.type_as(wide), zeros):
        assert result.dtype == torch.float64


CHANNELS_LAST = {
    "Only c10::MemoryFormat::Contiguous": lambda x: torch.empty(
        x.shape, device="npu", memory_format=torch.channels_last
    ),
    "Only contiguous_format or preserve_format": lambda x: x.to(memory_format=torch.channels_last),
    "only supported contiguous": lambda x: x.contiguous(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("complaint", CHANNELS_LAST)
def test_channels_last_is_refused(real_chip, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        CHANNELS_LAST[complaint](torch.ones(2, 3, 4, 5, device="npu"))


def test_dense_strides_survive_the_move(real_chip):
    x = torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    moved = x.npu()
    assert moved.stride() == x.stride()
    assert moved.contiguous(memory_format=torch.channels_last) is moved


def test_the_310p_has_no_bfloat16():
    with chips.chip("Ascend310P"):
        for make in (
            lambda: torch.ones(4).npu().bfloat16(),
            lambda: torch.ones(4).bfloat16().npu(),
            lambda: torch.zeros(4, dtype=torch.bfloat16, device="npu"),
            lambda: torch.ones(4).npu().sum(dtype=torch.bfloat16),
        ):
            with pytest.raises(RuntimeError, match="Ascend310P3 does not support bfloat16"):
                make()


def test_complex_numbers_need_the_prebuilt_kernels(real_chip):
    torch.npu.set_compile_mode(jit_compile=True)
    for make in (lambda: torch.tensor([1j]).npu(), lambda: torch.fft.fft(torch.ones(4).npu())):
        with pytest.raises(RuntimeError, match="do not support Complex dtype"):
            make()
    torch.npu.set_compile_mode(jit_compile=False)
    assert (torch.tensor([1j]).npu() ** 2).item() == -1


def test_the_310p_starts_without_complex_numbers():
    with chips.chip("Ascend310P"), pytest.raises(RuntimeError, match="jit_compile=False"):
        torch.tensor([1j]).npu()


def test_the_generic_chip_lifts_every_limit():
    with chips.chip("generic"):
        torch.npu.set_compile_mode(jit_compile=True)
        x = torch.ones(2, 3, 4, 5, device="npu")
        assert x.double().dtype == torch.float64
        assert x.cfloat().is_complex()
        for convert in CHANNELS_LAST.values():
            assert convert(x).stride() == (60, 1, 15, 3)


def test_only_scalars_may_stay_on_the_cpu():
    x = torch.ones(2, device="npu")
    assert (x + torch.tensor(2)).tolist() == (torch.tensor(2) + x).tolist() == [3, 3]
    for other in (torch.ones(2), torch.ones(2, device="npu:1")):
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            x + other
