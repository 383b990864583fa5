"""An operator's argument checks, worded over the verbs of `_chips.rules`.

The operator's name goes before each message. A check passes over an optional tensor that is None.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_npu._chips import rules
from torch_npu._chips.rules import refuse as refuse
from torch_npu._chips.rules import relies_on as relies_on
from torch_npu._chips.rules import require
from torch_npu._chips.settings import settings

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
OLDER_FLOATS = (torch.float16, torch.float32)  # for operators that predate bfloat16
INDICES = (torch.int32, torch.int64)


class Absent(NotImplementedError):
    """A mode that the chip has and the emulator lacks."""


def absent(what: str) -> NoReturn:
    raise Absent(f"{what} is not implemented in the emulator.")


def require_choice(name: str, value: Any, allowed: Collection[Any]) -> None:
    if value not in allowed:
        refuse(f"{name} is {value!r}, but it must be {_either(allowed)}.")


def require_together(**arguments: object) -> None:
    """All are given, or none is."""
    if len({argument is None for argument in arguments.values()}) > 1:
        refuse(f"{' and '.join(arguments)} go together.")


def require_rank(name: str, tensor: Tensor | None, *ranks: int) -> None:
    if tensor is not None and tensor.dim() not in ranks:
        refuse(_wrong_rank(name, tensor, ranks) + ".")


def require_shape(name: str, tensor: Tensor | None, *shapes: Sequence[int | None]) -> None:
    """The tensor has one of the shapes. None stands for any size."""
    if tensor is None or any(has_shape(tensor, shape) for shape in shapes):
        return
    allowed = " or ".join(dict.fromkeys(str(tuple(s)).replace("None", "any") for s in shapes))
    refuse(f"{name} has shape {tuple(tensor.shape)}, but it must be {allowed}.")


def require_shapes(*shapes: Sequence[int | None], **tensors: Tensor | None) -> None:
    """`require_shape` for each, as in `require_shapes((n,), gamma=gamma, beta=beta)`."""
    for name, tensor in tensors.items():
        require_shape(name, tensor, *shapes)


def require_divides(name: str, value: int, total: int, what: str) -> None:
    """`what` describes the total, as in "the {} channels"."""
    if value <= 0 or total % value:
        refuse(f"{name} is {value}, but it must divide {what.format(total)}.")


def require_broadcast(name: str, tensor: Tensor | None, shape: Sequence[int]) -> None:
    """The tensor can be expanded to the shape."""
    if tensor is None:
        return
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or not all(size in (full, 1) for size, full in pairs):
        refuse(f"{name} has shape {tuple(tensor.shape)}, but it must broadcast to {tuple(shape)}.")


def require_dim(name: str, dim: int, tensor: Tensor) -> int:
    """Return the dimension, counted from the front."""
    rank = tensor.dim()
    require(-rank <= dim < rank, f"{name} is {dim}, but it must be from {-rank} to {rank - 1}.")
    return dim % rank


def require_indices(name: str, values: Tensor, start: int, stop: float) -> None:
    """Every value is at least `start` and less than `stop`. The chip would touch other memory."""
    require(not values.is_floating_point(), f"{name} must hold integers.")
    if has_values(values) and values.numel():
        for value in map(int, values.aminmax()):
            if not start <= value < stop:
                allowed = f"from {start} to {stop - 1}" if stop < math.inf else f"{start} or more"
                refuse(f"{name} holds {value}, but it must be {allowed}.")


def limit(condition: Any, message: str) -> None:
    """`message` has no full stop: the chip's name follows it."""
    if rules.binding() and not condition:
        rules.limit(False, f"{message} on {settings().chip.name}.")


def limit_choice(name: str, value: Any, allowed: Collection[Any]) -> None:
    if rules.binding() and value not in allowed:
        limit(False, f"{name} is {value!r}, but it must be {_either(allowed)}")


def limit_range(name: str, value: float, low: float, high: float) -> None:
    if rules.binding() and not low <= value <= high:
        limit(False, f"{name} is {value}, but it must be from {low} to {high}")


def limit_multiple(name: str, value: int, factor: int) -> None:
    if rules.binding() and value % factor != 0:
        limit(False, f"{name} is {value}, but it must be a multiple of {factor}")


def limit_rank(name: str, tensor: Tensor | None, *ranks: int) -> None:
    if tensor is not None and tensor.dim() not in ranks:
        limit(False, _wrong_rank(name, tensor, ranks))


def limit_dtype(allowed: Collection[torch.dtype], /, **tensors: Tensor | None) -> None:
    """As in `limit_dtype(FLOATS, x=x, gamma=gamma)`."""
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype not in allowed:
            limit(
                False, f"{name} has dtype {_show(tensor.dtype)}, but it must be {_either(allowed)}"
            )


def limit_same_dtype(allowed: Collection[torch.dtype], /, **tensors: Tensor | None) -> None:
    """All have the first one's dtype, which is among `allowed`."""
    (first, model), *others = ((n, t) for n, t in tensors.items() if t is not None)
    limit_dtype(allowed, **{first: model})
    for name, tensor in others:
        if tensor.dtype != model.dtype:
            wanted = f"{_show(model.dtype)}, like {first},"
            limit(False, f"{name} has dtype {_show(tensor.dtype)}, but it must be {wanted}")


def has_shape(tensor: Tensor, shape: Sequence[int | None]) -> bool:
    return tensor.dim() == len(shape) and all(
        wanted is None or size == wanted for size, wanted in zip(tensor.shape, shape, strict=True)
    )


def has_values(tensor: Tensor) -> bool:
    """False while shapes are inferred or a graph is traced. Guard checks of values with it."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta


def _wrong_rank(name: str, tensor: Tensor, ranks: Collection[int]) -> str:
    return f"{name} has shape {tuple(tensor.shape)}, but it must have {_either(ranks)} dimensions"


def _show(value: Any) -> str:
    return repr(value).removeprefix("torch.")


def _either(values: Collection[Any]) -> str:
    *most, last = dict.fromkeys(map(_show, values))
    return f"{', '.join(most)} or {last}" if most else last
