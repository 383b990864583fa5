"""The graph engine's own graphs, which only the chip's compiler can build and run."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch_npu._chips.hardware_only import hardware_only

_Converter = TypeVar("_Converter", bound=Callable[..., Any])
_REASON = "It builds a graph for the chip's graph engine."

Cast, Clone, Const, DataType, Format, Tensor, TensorSpec, attr, custom_op = (
    hardware_only(f"torchair.ge.{name}", _REASON)
    for name in [
        "Cast",
        "Clone",
        "Const",
        "DataType",
        "Format",
        "Tensor",
        "TensorSpec",
        "attr",
        "custom_op",
    ]
)
dynamo_export = hardware_only("torchair.dynamo_export", _REASON)


def register_fx_node_ge_converter(aten_op: Any) -> Callable[[_Converter], _Converter]:
    """A decorator. The converter is never called, since a graph runs the operator's own kernel."""
    return lambda converter: converter
