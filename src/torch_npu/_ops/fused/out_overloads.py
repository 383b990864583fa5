"""The `.out` overloads of operators that return one tensor."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from torch_npu._ops.fused import checks
from torch_npu._ops.fused.registry import operator

_F = TypeVar("_F", bound=Callable[..., Tensor])


def operator_with_out(schema: str, **options: Any) -> Callable[[_F], _F]:
    """Like `operator`, and also registers `NAME.out`, which takes a keyword `out`."""
    name, _, arguments = schema.removesuffix(") -> Tensor").partition("(")

    def register(function: _F) -> _F:
        def write(*values: Any) -> Tensor:
            *inputs, out = values
            result = function(*inputs)
            checks.require(
                out.dtype == result.dtype,
                f"out has dtype {out.dtype}, but the result has {result.dtype}.",
            )
            # The result may be a view of an input that `out` overlaps.
            result = result.clone()
            return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)

        operator(schema, **options)(function)
        operator(f"{name}.out({arguments}, *, Tensor(a!) out) -> Tensor(a!)", **options)(write)
        return function

    return register
