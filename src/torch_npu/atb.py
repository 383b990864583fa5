"""Operators of the Ascend Transformer Boost library. The others are in `torch_npu` itself."""

from torch_npu._ops.define import registry as _registry

_operators = {
    op.name: op.packet
    for op in _registry.OPERATORS.values()
    if op.namespace == "atb" and not op.exported_as
}
globals().update(_operators)
__all__ = [name for name in _operators if not name.startswith("_")]
