"""Options. Most tune the vendor's compiler: those are checked and kept, and change nothing."""

import enum
import os
from collections.abc import Collection

import torch

from torch_npu._chips.quirks import Quirk
from torch_npu._chips.settings import settings
from torch_npu._core import native
from torch_npu.npu._diagnosis import finalize_dump, init_dump, set_dump
from torch_npu.npu._limits import (
    get_device_limit,
    get_stream_limit,
    reset_stream_limit,
    set_device_limit,
    set_stream_limit,
)
from torch_npu.npu._state import _lazy_init

__all__ = [
    "finalize_dump",
    "get_device_limit",
    "get_mm_bmm_format_nd",
    "get_stream_limit",
    "init_dump",
    "is_jit_compile_false",
    "reset_stream_limit",
    "set_aoe",
    "set_compile_mode",
    "set_device_limit",
    "set_dump",
    "set_mm_bmm_format_nd",
    "set_option",
    "set_stream_limit",
]

_SWITCH = ("enable", "disable")
# The values that each option accepts, or None for any text.
_ACCEPTED: dict[str, Collection[str] | None] = {
    "ACL_AICORE_NUM": [str(count) for count in range(1, 33)],
    "ACL_DEBUG_DIR": None,
    "ACL_OPTYPELIST_FOR_IMPLMODE": None,
    "ACL_OP_COMPILER_CACHE_DIR": None,
    "ACL_OP_COMPILER_CACHE_MODE": (*_SWITCH, "force"),
    "ACL_OP_DEBUG_LEVEL": ("0", "1", "2", "3", "4"),
    "ACL_OP_DEBUG_OPTION": None,
    "ACL_OP_SELECT_IMPL_MODE": ("high_performance", "high_precision"),
    "ACL_PRECISION_MODE": ("allow_fp32_to_fp16", "must_keep_origin_dtype"),
    "ALLOW_CONV_HF32": None,
    "ALLOW_INTERNAL_FORMAT": None,
    "ALLOW_MATMUL_HF32": None,
    "CUBE_MATH_TYPE": ("0", "1", "2", "3", "4"),
    "FORCE_ACLNN_OP_LIST": None,
    "MM_BMM_ND_ENABLE": None,
    "NPU_FUZZY_COMPILE_BLACKLIST": None,
    "STRONG_CONSISTENCY": None,
    "TORCH_NPU_USE_COMPATIBLE_IMPL": None,
    "autotune": None,
    "autotunegraphdumppath": None,
    "bmmv2_enable": None,
    "jitCompile": None,
}
_options: dict[str, str] = {}


def set_option(option: dict[str, object]) -> None:
    """Set options by the vendor's names. Nothing changes unless all of them are valid."""
    if not isinstance(option, dict):
        raise TypeError(f"npu option must be a dict, but got {type(option).__name__}.")
    given = {name: str(value) for name, value in option.items()}
    for name, value in given.items():
        if name not in _ACCEPTED:
            raise RuntimeError(f"invalid npu option name:{name}. Known: {', '.join(_ACCEPTED)}.")
        if (accepted := _ACCEPTED[name]) is not None and value not in accepted:
            raise ValueError(f"value of {name} should be in {list(accepted)} but got {value}")
    if switch := given.pop("ALLOW_INTERNAL_FORMAT", None):
        native.chip.allow_internal_format = switch != "disable"
    _options.update(given)
    _apply_complex_rule()


def _apply_complex_rule() -> None:
    """The kernels that are compiled on demand know no complex numbers."""
    lacked = _jit_compile() and Quirk.NO_COMPLEX_WHEN_COMPILING.holds
    for dtype in (torch.complex32, torch.complex64, torch.complex128):
        native.chip.set_lacked(dtype, lacked)


def _switch(name: str, on: object) -> None:
    set_option({name: "enable" if on else "disable"})


def _is_on(name: str, default: bool) -> bool:
    return {"enable": True, "disable": False}.get(_options.get(name, ""), default)


def set_compile_mode(jit_compile: bool = False) -> None:
    """Choose between the kernels that the chip compiles on demand and its prebuilt ones."""
    _switch("jitCompile", jit_compile)


def _jit_compile() -> bool:
    return _is_on("jitCompile", settings().chip.jit_compile)


def is_jit_compile_false() -> bool:
    _lazy_init()
    return not _jit_compile()


def set_mm_bmm_format_nd(is_nd: bool = True) -> None:
    """With False, Linear weights become FRACTAL_NZ when they move to npu."""
    _switch("MM_BMM_ND_ENABLE", is_nd)


def get_mm_bmm_format_nd() -> bool:
    return _is_on("MM_BMM_ND_ENABLE", True)


def set_aoe(dump_path: str) -> None:
    """Name the folder for the auto-tuner's graphs. It is created, and stays empty."""
    os.makedirs(dump_path, exist_ok=True)
    set_option({"autotune": "enable", "autotunegraphdumppath": dump_path})


def use_compatible_impl(is_enable: bool) -> None:
    set_option({"TORCH_NPU_USE_COMPATIBLE_IMPL": int(bool(is_enable))})


def are_compatible_impl_enabled() -> bool:
    name = "TORCH_NPU_USE_COMPATIBLE_IMPL"
    return _options.get(name, os.environ.get(name)) == "1"


class _CubeMathType(enum.IntEnum):
    KEEP_DTYPE = 0
    ALLOW_FP32_DOWN_PRECISION = 1
    USE_FP16 = 2
    USE_HF32 = 3
    FORCE_GRP_ACC_FOR_FP32 = 4
    USE_FP32_ADD = 4


class _Config:
    """`torch.npu.config`."""

    @property
    def allow_internal_format(self) -> bool:
        """Whether ordinary results inherit a private storage format."""
        return native.chip.allow_internal_format

    @allow_internal_format.setter
    def allow_internal_format(self, allowed: bool) -> None:
        native.chip.allow_internal_format = bool(allowed)


class _CubeOptions:
    """`torch.npu.conv`, and the base of `torch.npu.matmul`."""

    def __init__(self, hf32_option: str, hf32_default: bool) -> None:
        self._hf32_option, self._hf32_default = hf32_option, hf32_default

    @property
    def allow_hf32(self) -> bool:
        return _is_on(self._hf32_option, self._hf32_default)

    @allow_hf32.setter
    def allow_hf32(self, allowed: bool) -> None:
        if not isinstance(allowed, bool):
            raise TypeError(f"allow_hf32 must be a bool, but got {type(allowed).__name__}")
        _switch(self._hf32_option, allowed)


class _MatmulOptions(_CubeOptions):
    @property
    def cube_math_type(self) -> _CubeMathType | None:
        value = _options.get("CUBE_MATH_TYPE")
        return None if value is None else _CubeMathType(int(value))

    @cube_math_type.setter
    def cube_math_type(self, value: _CubeMathType) -> None:
        if not isinstance(value, _CubeMathType):
            raise TypeError(f"cube_math_type must be a CubeMathType, but got {type(value)}")
        set_option({"CUBE_MATH_TYPE": value.value})


config = _Config()
conv = _CubeOptions("ALLOW_CONV_HF32", hf32_default=True)
matmul = _MatmulOptions("ALLOW_MATMUL_HF32", hf32_default=False)
