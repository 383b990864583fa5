"""Operators that have no result and act on the runtime. A compiler must keep their calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.node import has_side_effect

from torch_npu._ops import library

Effect = Callable[..., None]


def effect(schema: str) -> Callable[[Effect], Effect]:
    """Define `npu::<schema>`. The function gets the caller's own tensors, on npu or the CPU."""

    def register(function: Effect) -> Effect:
        library.npu.define(schema)
        name = schema.partition("(")[0]
        if "Tensor" in schema:
            for key in "CPU", library.DEVICE_KEY:
                library.npu.impl(name, function, key)
            library.npu.impl(name, _nothing, "Meta")
        else:
            library.npu.impl(name, function, "CompositeExplicitAutograd")
        packet, _, overload = name.partition(".")
        has_side_effect(getattr(getattr(torch.ops.npu, packet), overload or "default"))
        return function

    return register


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass
