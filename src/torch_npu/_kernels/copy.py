"""The strided copy that packs and unpacks private formats."""

from torch_npu._kernels.geometry import Operand
from torch_npu._kernels.plan import Plan
from torch_npu._kernels.tracing import Value


def _same(element: Value) -> Value:
    return element


def plan_copy(plan: Plan, target: Operand, source: Operand) -> tuple[()] | None:
    """The last dimension holds a block's lanes, which are neighbours on the packed side."""
    if target.dtype.is_complex:
        return None
    plan.map(_same, [source], [target], walk=target if target.strides[-1] == 1 else source)
    return ()
