"""Sends ATen's operators over the bridge to the engine's kernels.

The core's fallback is not enough: an operator with both an engine kernel and a composite would
take the slow composite. So every operator with an engine kernel is registered by name.

A route is a set of keywords for `native.bridge`. Arguments and results go by position.

- `host_arguments`: tensors that may stay on the CPU.
- `host_scalars`: tensors that may stay there if they have no dimensions. By default, these are
  all the inputs of a pointwise operator, and none of any other.
- `mixed_devices`: a dispatch key, whose kernel gets the calls that would be refused for that.
- `also_written`: tensors that the kernel changes although its schema does not say so.
- `widens_float16`, `widens_bfloat16`: compute in float32 and round once. Without these, that
  happens only where the engine has no half-precision kernel.
- `rows_argument`: the left matrix of a product. A row or two times a transposed matrix is not
  widened.
- `flag_argument`: a bool; the call is widened only if it is true.
- `widens_for_scalars`: widen only for an `alpha`, or a number that half precision cannot hold.
- `float32_arguments`, `float32_results`: tensors that are float32 in a half-precision call.
- `for_parts`: a dispatch key, whose kernel replaces the widening where the first tensor is far
  larger than the others.
- `blocked_arguments`: a private format is not unpacked until the kernel asks, as `_kernels.weights`
  does.
- `reads_requires_grad`: the kernel looks at that flag, so its aliases must have it.
- `inherits_format`: False if results never take an input's private format.
- `python_kernel`: run the kernel under `PYTHON_KERNEL_KEY` instead of the engine's.
- `python_on_npu`: that kernel gets the npu tensors, and no private format is unpacked for a plan.
- `python_retry`: run that kernel only after the engine's has raised.
- `absent_on_chip`, `falls_back`: the vendor has no sparse kernel, or no kernel at all.
  `_ops/chip.py` says what follows.
- `launcher`: try our own kernel first.
- `smallest_planned`: but only if some tensor has this many elements.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torch_npu._chips.settings import settings
from torch_npu._core import native
from torch_npu._ops.library import DEVICE_KEY, PYTHON_KERNEL_KEY, aten

WIDENS = {"widens_float16": True, "widens_bfloat16": True}

_routes: defaultdict[str, dict[str, Any]] = defaultdict(dict)
_optional_routes: defaultdict[str, dict[str, Any]] = defaultdict(dict)
_family_routes: defaultdict[str, dict[str, Any]] = defaultdict(dict)


def route(name: str, **choices: Any) -> None:
    """Bridge the ATen operator `name` or `name.overload`. Calls for one operator add up."""
    _routes[name].update(choices)


def route_if_bridged(name: str, **choices: Any) -> None:
    """Make choices for one overload on dense tensors, without bridging it for their sake."""
    _optional_routes[name].update(choices)


def route_families(names: str, **choices: Any) -> None:
    """Make choices for whichever overloads and in-place forms of these operators are bridged."""
    for name in names.split():
        _family_routes[name].update(choices)


def route_positions(choice: str, families_by_positions: Mapping[Any, str]) -> None:
    for positions, names in families_by_positions.items():
        route_families(names, **{choice: positions})


def family(name: str) -> str:
    base = name.partition(".")[0]
    return base if base.endswith("__") else base.removesuffix("_")


def exists(name: str) -> bool:
    """Whether this version of PyTorch has the operator."""
    return torch._C._dispatch_has_kernel(f"aten::{name}")


def operators_with_kernel(key: str) -> set[str]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return {name[6:] for name in names if name.startswith("aten::")}


@functools.cache
def engine_operators() -> set[str]:
    return operators_with_kernel(settings().engine.upper())


def replace(name: str, kernel: Callable[..., Any]) -> None:
    """Run `kernel` on engine tensors, instead of the engine's kernel."""
    aten.impl(name, kernel, PYTHON_KERNEL_KEY)
    route(name, python_kernel=True)


def supply(name: str, kernel: Callable[..., Any]) -> None:
    """Run `kernel` on engine tensors, if the engine has no kernel for the operator."""
    if name not in engine_operators() and exists(name):
        replace(name, kernel)
        route(name, widens_float16=False, widens_bfloat16=False)  # whatever its family does


def retry(name: str, kernel: Callable[..., Any]) -> None:
    """Run `kernel` on engine tensors, for the calls that the engine's kernel refuses."""
    aten.impl(name, kernel, PYTHON_KERNEL_KEY)
    route(name, python_retry=True)


def bridge_at(key: str, name: str, **choices: Any) -> None:
    native.bridge(f"aten::{name}", key, **_family_routes.get(family(name), {}) | choices)


def register() -> None:
    """Call this last: it leaves alone what has a device kernel by now."""
    for name in (engine_operators() - operators_with_kernel(DEVICE_KEY)) | set(_routes):
        bridge_at(DEVICE_KEY, name, **_optional_routes.get(name, {}) | _routes.get(name, {}))
