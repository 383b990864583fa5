"""Sends ATen's operators over the bridge to the engine's kernels.

The core's fallback is not enough: an operator with both an engine kernel and a composite would
take the slow composite. So every operator with an engine kernel is registered by name.

A route is a set of keywords for `native.bridge`:

- `host_arguments`: positions of tensors that may stay on the CPU.
- `widens_float16`, `widens_bfloat16`: compute in float32 and round once. Without these, that
  happens only where the engine has no half-precision kernel.
- `rows_argument`: the position of a matrix; with a single row, the call is not widened.
- `float32_results`: positions of results that are not rounded back.
- `inherits_format`: False if results never take an input's private format.
- `python_kernel`: run the kernel under `PYTHON_KERNEL_KEY` instead of the engine's.
- `launcher`: try our own kernel first.
"""

from collections import defaultdict
from typing import Any

import torch

from torch_npu._chips.settings import settings
from torch_npu._core import native
from torch_npu._ops.library import DEVICE_KEY

# Composites that would ask the device for a kernel of its own, or pick a slow one.
_COMPOSITES = ["convolution", "_convolution", "convolution_backward", "constant_pad_nd"]
_INDEXING = ["index.Tensor", "index.Tensor_out", "_index_put_impl_"]
_MATRIX_PRODUCTS = ["mm", "bmm", "addmm", "baddbmm"]

_routes: defaultdict[str, dict[str, Any]] = defaultdict(dict)


def route(name: str, **choices: Any) -> None:
    """Bridge the ATen operator `name` or `name.overload`. Calls for one operator add up."""
    _routes[f"aten::{name}"].update(choices)


def register() -> None:
    """Call this last: it leaves alone what has a device kernel by now."""
    for name in _COMPOSITES:
        route(name)
    for name in _INDEXING:
        route(name, host_arguments=[1])
    for name in _MATRIX_PRODUCTS:
        route(name, inherits_format=False)

    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    names = {name for name in registered(settings().engine.upper()) if name.startswith("aten::")}
    for name in (names - set(registered(DEVICE_KEY))) | set(_routes):
        native.bridge(name, DEVICE_KEY, **_routes.get(name, {}))
