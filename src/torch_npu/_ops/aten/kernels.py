"""Helpers for ATen kernels that are written in Python."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

HALF_TYPES = (torch.float16, torch.bfloat16)


def aten_operator(name: str) -> Any:
    """The overload called `name` or `name.overload`."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_TYPES else tensor


def in_float32(kernel: Callable[..., tuple[Tensor | None, ...]]) -> Callable[..., Any]:
    """Widen a kernel's tensors, which must have one dtype, and round its results once."""

    @functools.wraps(kernel)
    def run(*args: Any) -> tuple[Tensor | None, ...]:
        dtype, *others = {arg.dtype for arg in args if isinstance(arg, Tensor)}
        if others:
            raise RuntimeError(f"Expected tensors of one dtype, but got {dtype} and {others[0]}.")
        if dtype not in HALF_TYPES:
            return kernel(*args)
        results = kernel(*(arg.float() if isinstance(arg, Tensor) else arg for arg in args))
        return tuple(None if result is None else result.to(dtype) for result in results)

    return run


def with_out(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The `out=` form of a kernel."""

    def run(*args: Any, out: Tensor, **kwargs: Any) -> Tensor:
        result = kernel(*args, **kwargs)
        if out.dtype != result.dtype:
            raise RuntimeError(f"Expected out to have dtype {result.dtype}, but got {out.dtype}.")
        if out.shape != result.shape:
            out.resize_(result.shape)
        return out.copy_(result)

    return run
