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
    # Step through whichever dimension is nearest on either side, so that both reuse what is cached.
    nearest = [min(pair) for pair in zip(target.strides[:-1], source.strides[:-1], strict=True)]
    plan.map(
        _same, [source], [target], walk=target.view(target.sizes, [*(2 * s for s in nearest), 1])
    )
    return ()
