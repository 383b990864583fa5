"""Wraps functions so that CUDA's names in their arguments become the npu's."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import torch

from torch_npu._chips.settings import settings

_CUDA_NAME = re.compile(r"cuda(:\d+)?")
_DEVICE_KEYWORDS = ("device", "device_type", "map_location", "device_id", "device_ids")
_ON_CUDA_ENGINE = settings().engine == "cuda"


def caller() -> str:
    """The module that called into `torch_npu.contrib`."""
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame.f_globals.get("__name__", "")


def is_engine_code() -> bool:
    """Whether the caller is the emulator itself, for which "cuda" means the real GPU."""
    if not _ON_CUDA_ENGINE or torch.compiler.is_compiling():
        return False
    return caller().startswith(("torch_npu._", "torch.cuda"))


def device(value: Any) -> Any:
    """`value` with npu for each CUDA device that it names. Anything else stays as it is."""
    if isinstance(value, str):
        return "npu" + value[4:] if _CUDA_NAME.fullmatch(value) else value
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    if type(value) is dict:
        return {device(key): device(item) for key, item in value.items()}
    return value


def backend(value: Any) -> Any:
    """Also for a backend of each device, as in "cpu:gloo,cuda:nccl"."""
    if not isinstance(value, str):
        return value
    return value.lower().replace("nccl", "hccl").replace("cuda:", "npu:")


def arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A bare index needs no change: it means the accelerator, which is the npu."""
    if is_engine_code():
        return args, kwargs
    for name in _DEVICE_KEYWORDS:
        if name in kwargs:
            given = kwargs[name]
            is_list = isinstance(given, list | tuple)
            kwargs[name] = [device(item) for item in given] if is_list else device(given)
    return [device(arg) for arg in args], kwargs


def taking_devices(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def translated(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = arguments(args, kwargs)
        return function(*args, **kwargs)

    return translated


def taking_backend(function: Callable[..., Any], position: int) -> Callable[..., Any]:
    @functools.wraps(function)
    def translated(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            args = (*args[:position], backend(args[position]), *args[position + 1 :])
        elif "backend" in kwargs:
            kwargs["backend"] = backend(kwargs["backend"])
        return function(*args, **kwargs)

    return taking_devices(translated)


def constructor_taking_devices(base: type) -> type:
    """A stand-in for a C class, whose constructor cannot be replaced. It makes plain instances."""

    class StandIn(type(base)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            args, kwargs = arguments(args, kwargs)
            return base(*args, **kwargs) if cls is stand_in else super().__call__(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return cls.__subclasscheck__(type(instance))

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, base) if cls is stand_in else super().__subclasscheck__(other)

    stand_in = StandIn(base.__name__, (base,), {"__module__": base.__module__})
    return stand_in
