import ctypes
import io

import pytest
import torch

import chips
import torch_npu
from emulator.check.planted import programs, stages
from emulator.check.planted.tensors import empty, half_filled
from emulator.check.watching import assert_clean, findings_of, garbage_found, only_finding
from torch_npu._chips.settings import settings

# The core passes on an error in the check itself as an unraisable one.
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
FAULTY, SOUND = stages.FAULTY | programs.FAULTY, stages.SOUND | programs.SOUND
PLANTED = ("tensors.py", "stages.py", "programs.py")


def ones(*shape):
    return torch.ones(*shape, device="npu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_the_first_read_is_blamed(dtype):
    def program(rows):
        x = empty(4, 3, dtype=dtype)
        for row in range(rows):
            x[row] = 1
        y = x * 2  # here
        y.sum().item()

    assert "uninitialised" in only_finding(program, "uninitialised", "aten::mul", 3).message
    assert_clean(program, 4)


def test_an_accumulator_that_was_never_cleared():
    def program(start):
        total = start(3)
        for _ in range(3):
            total += 1  # here
        total.cpu()

    only_finding(program, "uninitialised", "aten::add_", empty)
    assert_clean(program, lambda n: empty(n).zero_())


def test_a_buffer_that_to_empty_left_unset():
    def program(reset):
        norm = torch.nn.BatchNorm1d(3, device="meta").to_empty(device="npu").eval()
        torch.nn.init.ones_(norm.weight), torch.nn.init.zeros_(norm.bias)
        if reset:
            norm.reset_running_stats()
        norm(ones(2, 3)).tolist()  # here

    only_finding(program, "uninitialised", "aten::native_batch_norm", False)
    assert_clean(program, True)


def test_a_fused_operator_passes_it_on():
    def program(row):
        x = empty(2, 8)
        x[0] = 1
        y, _ = torch_npu.npu_rms_norm(x, ones(8))  # here
        y[row].cpu()

    only_finding(program, "uninitialised", "npu::npu_rms_norm", 1)
    assert_clean(program, 0)


def test_a_cache_is_judged_by_the_rows_that_are_picked():
    def program(row):
        cache = empty(8, 4)
        cache[torch.tensor([2, 5]).npu()] = ones(2, 4)
        picked = cache.index_select(0, torch.tensor([2, row]).npu())  # here
        picked.cpu()

    only_finding(program, "uninitialised", "aten::index_select", 6)
    assert_clean(program, 5)


def test_trials_make_no_copy_of_a_large_cache(monkeypatch):
    def program():
        cache, rows = torch.zeros(1 << 17, 1024, device="npu"), torch.tensor([2]).npu()
        cache.index_copy_(0, rows, empty(1, 1024))
        cache[2] = 1
        picked = cache.index_select(0, empty(1, dtype=torch.int64).remainder(2) + 1)
        picked.cpu()

    copied, clone = [], torch.Tensor.clone
    monkeypatch.setattr(torch.Tensor, "clone", lambda x: copied.append(x.nbytes) or clone(x))
    assert [finding.kind for finding in findings_of(program)] == ["uninitialised"]
    assert 0 < max(copied) < 1 << 20


def test_multiplying_by_zero_does_not_clear_a_nan():
    def program():
        (empty(3) * 0).cpu()  # here

    only_finding(program, "uninitialised", "aten::mul")


@pytest.mark.parametrize(
    "harmless",
    [
        lambda: torch.baddbmm(empty(1, 2, 2), ones(1, 2, 2), ones(1, 2, 2), beta=0),
        lambda: torch.where(ones(3) > 0, ones(3), empty(3)),
        lambda: empty(3).masked_fill_(ones(3) > 0, 1),
        lambda: torch.cat([ones(2), empty(2)]).exp()[:2],
        lambda: torch.add(ones(3), 1, out=empty(3)),
        lambda: empty(3).normal_(),
        lambda: empty(4)[::2].uniform_(),
        lambda: torch.zeros_like(empty(3)),
        lambda: empty(3).new_ones(2),
        lambda: empty(0),
        lambda: (empty(3) + 1, ones(1))[1],
        lambda: torch_npu.npu_format_cast(empty(16, 16), 29).fill_(1),
        lambda: torch.nn.Linear(3, 3, device="npu")(ones(3)),
    ],
)
def test_garbage_that_reaches_no_result(harmless):
    assert_clean(lambda: harmless().cpu())


def test_a_write_that_no_operator_declares():
    def program():
        x = empty(3)
        torch_npu._core.native.engine_alias(x).fill_(2)
        assert (x + 1).tolist() == [3, 3, 3]

    assert_clean(program)


def test_trials_leave_the_program_alone():
    norm = torch.nn.BatchNorm1d(2).npu()
    findings_of(lambda: norm(torch.cat([ones(2, 1), empty(2, 1)], 1)))
    assert norm.running_mean[0].item() == pytest.approx(0.1)


@pytest.mark.parametrize("name", FAULTY)
def test_a_planted_use_is_found(name):
    [finding] = garbage_found(FAULTY[name])
    assert finding.file.endswith((*PLANTED, "watching.py"))
    origin = finding.message.partition("left uninitialised")[0]
    assert any(f"{file}:" in origin for file in PLANTED)


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_program_raises_no_alarm(name):
    assert not garbage_found(SOUND[name])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_program_gives_the_same_without_a_check_and_with_nan_for_garbage(name):
    """So it is sound indeed, and trials change no result and no random number."""

    def run():
        torch.manual_seed(1)
        result = SOUND[name]()
        values = result.cpu().tolist() if isinstance(result, torch.Tensor) else result
        results.append([values, torch.rand(2).tolist(), torch.rand(2, device="npu").tolist()])

    results = []
    findings_of(run)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        run()
    finally:
        torch.use_deterministic_algorithms(False)
    assert results[0] == results[1]


def test_formats_that_a_310p_chooses_itself():
    def program(rows):
        images, weight = half_filled(4, 3, 4, 4, dtype=torch.half), ones(2, 3, 3, 3).half()
        return torch.conv2d(torch_npu.npu_format_cast(images, 3), weight).relu()[:rows]

    with chips.chip("Ascend310P3"):
        assert garbage_found(program, 3) and not garbage_found(program, 2)


def test_zeros_that_a_compiled_kernel_writes():
    """They are what the program's garbage is, so no comparison could show the write."""

    @torch.compile
    def work(x, out):
        out.copy_(x.long() * 0)
        return x < 0

    work(ones(4), empty(4, dtype=torch.int64))
    assert_clean(lambda: (work(ones(4), out := empty(4, dtype=torch.int64)).cpu(), out.cpu()))


@pytest.mark.skipif(settings().engine != "cpu", reason="the host writes through the address")
@pytest.mark.parametrize(
    "address",
    [
        lambda x: x.data_ptr(),
        lambda x: x.untyped_storage().data_ptr(),
        lambda x: capsule_address(torch.utils.dlpack.to_dlpack(x)),
        lambda x: capsule_address(x.__dlpack__()),
    ],
)
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool, torch.float32])
def test_zeros_written_through_an_address(address, dtype):
    def program():
        x = empty(4, dtype=dtype)
        ctypes.memset(address(x), 0, x.nbytes)
        return x

    assert not garbage_found(program)
    assert "data_ptr" not in vars(torch.Tensor)


def capsule_address(capsule):
    """A DLTensor starts with the address of its data."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    return ctypes.c_void_p.from_address(pointer).value


def test_taking_an_address_does_not_excuse_floats():
    assert garbage_found(lambda: (x := empty(4), x.data_ptr())[0])


def test_compiled_code_may_take_an_address():
    @torch.compile(backend="eager")
    def work(x):
        return x + (x.data_ptr() == x.view(-1).data_ptr())

    assert_clean(lambda: torch.testing.assert_close(work(ones(2)), ones(2) * 2))


def test_a_checkpoint_is_judged_by_the_views_in_it():
    def save(x):
        torch.save(x, io.BytesIO())

    def program(pick):
        x = empty(4, 3)
        x[1:3] = 1
        save(pick(x))

    assert not garbage_found(program, lambda x: {"a": x[1], "b": torch.nn.Parameter(x[2, ::2])})
    assert garbage_found(program, lambda x: [x[1], x[2:]])
    assert garbage_found(program, lambda x: x)
    assert garbage_found(lambda: (save((x := half_filled(2, 4))[0]), x)[1])
