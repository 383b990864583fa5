"""Test inputs made in CPU and npu pairs, and the harness's small helpers."""

import contextlib
import functools
import itertools
import os
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

import torch_npu
from torch_npu.testing._baseline import (
    PERF_BASELINE_FILE,
    PERF_TEST_ENABLE,
    Baseline,
    PerfBaseline,
    dump_baseline,
)
from torch_npu.testing._skips import (
    SkipIfNoLapack,
    SkipIfNotGteCANNVersion,
    SkipIfNotRegistered,
    SupportedDevices,
)

__all__ = [
    "PERF_BASELINE_FILE",
    "PERF_TEST_ENABLE",
    "Baseline",
    "PerfBaseline",
    "SkipIfNoLapack",
    "SkipIfNotGteCANNVersion",
    "SkipIfNotRegistered",
    "SupportedDevices",
    "check_operators_in_prof",
    "create_common_tensor",
    "create_dtype_tensor",
    "dump_baseline",
    "freeze_rng_state",
    "get_cycles_per_ms",
    "get_npu_device",
    "is_iterable",
    "iter_indices",
    "set_npu_device",
    "test_2args_broadcast",
]

_Device = str | torch.device | None
_Pair = tuple[torch.Tensor, torch.Tensor]
_NO_CAST = -1
_UNIFORM_DTYPES = {torch.float16: np.float16, torch.float32: np.float32}


def get_npu_device() -> str:
    """The device that tests run on; ``SET_NPU_DEVICE`` holds its index."""
    return "npu:" + os.getenv("SET_NPU_DEVICE", "0")


def set_npu_device() -> str:
    """Make the tests' device current, and return it."""
    device = get_npu_device()
    torch_npu.npu.set_device(device)
    return device


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: _Device = None
) -> _Pair:
    """Uniform values on the CPU and the npu, for ``item`` = (NumPy dtype, format or -1, shape)."""
    dtype, npu_format, shape = item[:3]
    return _pair(np.random.uniform(minValue, maxValue, shape).astype(dtype), npu_format, device)


def create_dtype_tensor(
    shape: Sequence[int],
    dtype: torch.dtype,
    npu_format: int = _NO_CAST,
    min_value: Any = -5,
    max_value: Any = 5,
    no_zero: bool = False,
    device: _Device = None,
) -> _Pair:
    """Random values on the CPU and the npu.

    As on Ascend, any dtype but bool, float16 and float32 gives int32, and only the two floating
    types are cast to ``npu_format``.
    """
    values: np.ndarray
    if dtype in _UNIFORM_DTYPES:
        values = np.random.uniform(min_value, max_value, shape).astype(_UNIFORM_DTYPES[dtype])
    else:
        low, high, kind = (0, 1, "bool") if dtype == torch.bool else (min_value, max_value, "int32")
        values = np.random.randint(low, high + 1, shape).astype(kind)
        npu_format = _NO_CAST
    if no_zero:
        values[values == 0] = 1
    return _pair(values, npu_format, device)


def _pair(values: np.ndarray, npu_format: int, device: _Device) -> _Pair:
    moved = torch.from_numpy(values).to(get_npu_device() if device is None else device)
    if npu_format != _NO_CAST:
        moved = torch_npu.npu_format_cast(moved, npu_format)
    return torch.from_numpy(values), moved


def test_2args_broadcast(fn: Callable[..., torch.Tensor]) -> list[list[np.ndarray]]:
    """[CPU result, npu result] of a binary function, for two kinds of broadcast."""
    results = []
    for shapes in ([(2, 3, 4, 5), (1, 1, 1)], [(2, 3, 4, 5), (4, 5)]):
        pairs = [create_common_tensor((np.float32, _NO_CAST, shape), 0, 1) for shape in shapes]
        results.append([fn(*operands).cpu().numpy() for operands in zip(*pairs, strict=True)])
    return results


# Otherwise pytest collects it from every module that imports it.
test_2args_broadcast.__test__ = False  # type: ignore[attr-defined]


@contextlib.contextmanager
def freeze_rng_state() -> Iterator[None]:
    """Put the CPU generator back on exit. As on Ascend, the npu generators move on."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield


def iter_indices(tensor: torch.Tensor) -> Iterable[int | tuple[int, ...]]:
    """Every index of a tensor: integers at rank 1, tuples above it, and none at rank 0."""
    if tensor.ndim > 1:
        return itertools.product(*map(range, tensor.shape))
    return range(len(tensor) if tensor.ndim else 0)


def is_iterable(obj: Any) -> bool:
    with contextlib.suppress(TypeError):
        iter(obj)
        return True
    return False


def check_operators_in_prof(
    expected_operators: Iterable[str], prof: Any, unexpected_operators: Iterable[str] | None = None
) -> bool:
    """Whether a profile is not empty, and has every expected operator and no unexpected one."""
    seen = Counter(event.key.replace("cached_", "") for event in prof.key_averages())
    if not seen or any(name in seen for name in unexpected_operators or ()):
        return False
    return Counter(expected_operators) <= seen


@functools.cache
def get_cycles_per_ms() -> float:
    """How many cycles of ``torch.npu._sleep`` last a millisecond."""
    cycles = 1_000_000
    marks = [torch_npu.npu.Event(enable_timing=True) for _ in range(10)]
    for mark in marks:
        torch_npu.npu._sleep(cycles)
        mark.record()
    marks[-1].synchronize()
    return cycles / statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks))
