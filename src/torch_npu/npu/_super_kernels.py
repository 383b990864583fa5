"""Hints for fusing a graph's kernels into one. They are checked, and change no result."""

from typing import Any, get_args, get_origin

import torch

from torch_npu.npu._effects import effect

_NAMES = list[str]
_OPTIONS: dict[str, Any] = {
    "optimize_options": {
        "aggressive_opt_strategies": {
            f"{what}_breaker_bypass": int for what in ("event", "task", "value")
        },
        "auto_op_parallel": int,
        "constant_codegen": int,
        "dcci_after_kernel_end": _NAMES,
        "dcci_before_kernel_start": _NAMES,
        "dcci_disable_on_kernel": _NAMES,
        "early_start": int,
        "opt_extend": str,
        "preload_code": int,
        "split_mode": int,
        "stream_fusion": int,
        "ubuf_lock_ignore_kernel": _NAMES,
    },
    "debug_options": {
        "debug_cross_core_sync_check": int,
        "debug_extend": str,
        "debug_op_exec_trace": int,
        "debug_per_op_max_core_num": int,
        "debug_sync_all": int,
    },
}


def check_options(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            _check(name, value, _OPTIONS[name])


def _check(name: str, value: Any, expected: Any) -> None:
    kind = dict if isinstance(expected, dict) else get_origin(expected) or expected
    if not isinstance(value, kind):
        raise RuntimeError(f"{name} must be {kind.__name__}, got {type(value).__name__}.")
    if kind is list:
        for position, item in enumerate(value):
            _check(f"{name}[{position}]", item, *get_args(expected))
    elif kind is dict:
        for key, item in value.items():
            if key not in expected:
                raise RuntimeError(f"Invalid {name} key {key!r}: choose from {list(expected)}.")
            _check(f"{name}[{key!r}]", item, expected[key])


@effect("super_kernel_scope_begin(str? scope_name=None) -> ()")
@effect("super_kernel_scope_end(str? scope_name=None) -> ()")
def _mark_scope(scope_name: str | None = None) -> None:
    if scope_name is not None and not scope_name.strip():
        raise RuntimeError("scope_name should be None or a non-empty string.")


def super_kernel_scope_begin(scope_name: str | None = None) -> None:
    """The kernels up to `super_kernel_scope_end` may be fused."""
    torch.ops.npu.super_kernel_scope_begin(scope_name)


def super_kernel_scope_end(scope_name: str | None = None) -> None:
    torch.ops.npu.super_kernel_scope_end(scope_name)
