"""Arithmetic, casts and joins that come again and again with the same shapes, as in decoding.

Replaying a plan costs less than crossing the bridge and setting up ATen's loop, but making one
costs a hundred times that. So these wait for their patience to run out. Each result is one
correctly rounded operation, and takes its strides from ATen, so nothing but the speed changes.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_npu._chips.settings import settings
from torch_npu._core import native
from torch_npu._kernels.copy import same
from torch_npu._kernels.geometry import Operand, broadcast_shape, dense_strides, memory_order
from torch_npu._kernels.plan import FLOATS, Plan, Results
from torch_npu._kernels.tracing import Formula, Number, Value
from torch_npu._ops.planning import counted_launcher, plans

PATIENCE = 256
_LARGEST_TRIAL = 1 << 22  # elements
_MOST_PARTS = 8
_BITS = {2: torch.int16, 4: torch.int32}
_ON_CPU = settings().engine == "cpu"


def _often(*names: str) -> Any:
    return plans(*names if _ON_CPU else (), patience=PATIENCE)


def _span(x: Operand) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(x.sizes, x.strides, strict=True))


def _is_dense(x: Operand) -> bool:
    dense = x.view(x.sizes, dense_strides(x.sizes, memory_order(x.sizes, [x])))
    return x.strides_over(x.sizes) == dense.strides_over(x.sizes)


def _result(
    plan: Plan, function: Callable[..., torch.Tensor], arguments: Sequence[Any]
) -> Operand | None:
    """A new tensor like the one that ATen makes of these, which is asked by a trial on zeros."""
    tensors = [x for x in arguments if isinstance(x, Operand)]
    if sum(map(_span, tensors)) > _LARGEST_TRIAL:
        return None
    examples = [
        torch.zeros(_span(x), dtype=x.dtype, device="cpu").as_strided(x.sizes, x.strides)
        if isinstance(x, Operand)
        else x
        for x in arguments
    ]
    try:
        model = function(*examples)
    except (RuntimeError, IndexError):  # the call itself will raise it
        return None
    if plan.wants_contiguous and model.dim() and model.stride(-1) == 1:
        model = model.contiguous()
    return plan.empty_strided(model.shape, model.stride(), model.dtype)


def _map(
    plan: Plan, function: Callable[..., torch.Tensor], formula: Formula, x: Operand | Number,
    *others: Operand | Number, in_place: bool = False,
) -> Results:  # fmt: skip
    tensors = [y for y in (x, *others) if isinstance(y, Operand)]
    if not isinstance(x, Operand) or any(y.dtype not in FLOATS for y in tensors):
        return None
    if any(y.dtype != x.dtype and not (x.sizes and y.sizes) for y in tensors):
        return None  # ATen may round the one without dimensions first
    numbers = [y for y in others if not isinstance(y, Operand)]
    if any(type(y) not in (int, float) or not abs(y) < 1 << 24 for y in numbers):
        return None
    shape = broadcast_shape(*(y.sizes for y in tensors))
    if shape is None or math.prod(shape) > _LARGEST_TRIAL:
        return None
    if in_place:
        out = x if shape == x.sizes and _is_dense(x) else None
    else:
        out = _result(plan, function, (x, *others))
    if out:
        inputs = [y if isinstance(y, Operand) else plan.scalar(y, x.dtype) for y in (x, *others)]
        plan.map(formula, inputs, [out])
    return out


def _binary(name: str, function: Callable[[Any, Any], Any]) -> None:
    def planner(plan: Plan, x: Any, y: Any, alpha: Number = 1, *, in_place: bool) -> Results:
        is_plain = alpha == 1 and not isinstance(alpha, bool)
        return _map(plan, function, function, x, y, in_place=in_place) if is_plain else None

    _often(f"{name}.Tensor")(functools.partial(planner, in_place=False))
    _often(f"{name}_.Tensor")(functools.partial(planner, in_place=True))


def _square(x: Value) -> Value:
    return x * x


def _inverse_root(x: Value) -> Value:
    return x.like(1.0) / x.sqrt()


@_often("neg")
def _plan_negation(plan: Plan, x: Operand) -> Results:
    return _map(plan, torch.neg, operator.neg, x)


@_often("pow.Tensor_Scalar")
def _plan_square(plan: Plan, x: Operand, exponent: Number) -> Results:
    return _map(plan, torch.square, _square, x) if exponent == 2 else None


@_often("rsqrt")
def _plan_inverse_root(plan: Plan, x: Operand) -> Results:
    """In half precision, ATen rounds some elements twice."""
    return _map(plan, torch.rsqrt, _inverse_root, x) if x.dtype == torch.float32 else None


def _copy(plan: Plan, source: Operand, target: Operand) -> None:
    if source.dtype == target.dtype:  # a NaN keeps its bits
        bits = _BITS[source.dtype.itemsize]
        source, target = (dataclasses.replace(x, dtype=bits) for x in (source, target))
    plan.map(same, [source], [target])


@_often("cat")
def _plan_join(plan: Plan, *arguments: Any) -> Results:
    *parts, dim = arguments
    if not 0 < len(parts) <= _MOST_PARTS or any(x.dtype != parts[0].dtype for x in parts):
        return None
    if parts[0].dtype not in FLOATS or any(math.prod(x.sizes) > _LARGEST_TRIAL for x in parts):
        return None
    if not (out := _result(plan, lambda *tensors: torch.cat(tensors, dim), parts)):
        return None
    start = 0
    for part in parts:
        _copy(plan, part, out.view(part.sizes, out.strides, start * out.strides[dim]))
        start += part.sizes[dim]
    return out


def _plan_cast(plan: Plan, target: Operand, source: Operand) -> Results:
    """A transposition is left to ATen, which takes it in blocks."""
    if not (target.dtype in FLOATS and source.dtype in FLOATS and target.sizes == source.sizes):
        return None
    keeps_rows = not target.sizes or target.strides[-1] == source.strides[-1] == 1
    if not (keeps_rows and _is_dense(target)):
        return None
    _copy(plan, source, target)
    return ()


for _name, _function in (
    ("add", operator.add), ("sub", operator.sub), ("mul", operator.mul), ("div", operator.truediv),
):  # fmt: skip
    _binary(_name, _function)


def register() -> None:
    if _ON_CPU:
        native.set_cast_launcher(counted_launcher("copy_", _plan_cast, patience=PATIENCE))
