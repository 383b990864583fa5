"""Hands a planner to the core, which calls it once for each kind of call."""

import warnings
from typing import Any

import torch

from torch_npu._build.cache import BuildError
from torch_npu._core import native
from torch_npu._kernels.blocked import BlockedPlan, Unsuited
from torch_npu._kernels.geometry import Operand
from torch_npu._kernels.plan import NO_SLOT, Plan, Planner


def launcher(
    planner: Planner, on_blocks: bool = False, reads_blocks: bool = False, patience: int = 0
) -> native.Launcher:
    """Wrap `planner(plan, *arguments)`, which gets an Operand for each tensor.

    It returns the operator's results, or None to leave the call to ATen. `on_blocks` promises that
    it only maps over its tensors and takes no views, so that private formats need no unpacking.
    With `reads_blocks`, it looks at `plan.blocking` and finds the blocks itself.

    With `patience`, a kind of call is left to ATen until it has come about that often. No program
    may be able to tell when that ends, so the plan must give ATen's very bits and strides.
    """

    def make_plan(
        device: torch.device, arguments: list[Any], blocking: native.Blocking | None,
        wants_contiguous: bool,
    ) -> Plan | None:  # fmt: skip
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            if not blocking or reads_blocks:
                plan = Plan(
                    device, len(arguments), blocking=blocking, wants_contiguous=wants_contiguous
                )
            elif on_blocks and all(arguments[slot].is_contiguous() for slot in blocking.slots):
                plan = BlockedPlan(device, len(arguments), blocking)
            else:
                return None
            if any(isinstance(a, torch.Tensor) and a.numel() == 0 for a in arguments):
                return None
            try:
                results = planner(plan, *(_operand(*item) for item in enumerate(arguments)))
            except Unsuited:
                return None
            except BuildError as error:  # as in an image with a read-only cache
                if not patience:  # or else little is lost
                    warnings.warn(f"{error}\nPyTorch's slower kernel runs instead.", stacklevel=1)
                return None
        if results is None:
            return None
        results = results if isinstance(results, tuple) else (results,)
        plan.results = [result.slot if result else NO_SLOT for result in results]
        return plan

    return native.Launcher(make_plan, patience)


def _operand(slot: int, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    start = value.storage_offset() * value.itemsize
    aligned = start % 16 == 0 and value.untyped_storage().data_ptr() % 16 == 0
    return Operand(slot, value.dtype, tuple(value.shape), value.stride(), aligned=aligned)
