"""Runs a call again with other garbage, to see which of its results would change."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from torch_npu._core import native
from torch_npu.emulator.check._operators import Operator, on_npu, tensors_in
from torch_npu.emulator.check._shadows import (
    LARGEST_FOLLOWED,
    Shadow,
    chosen,
    on_host,
    view,
    without_repeats,
)

Outputs = list[Any]  # on the host: the arguments that a call may change, and then its results
Garbage = Callable[[Shadow, Tensor], Tensor]  # gives the values of a spoilt tensor
Spoilt = dict[int, Shadow]  # by the id of a tensor among the arguments
# A slope and an offset: large, unequal numbers of either sign, and then zeros and ones.
_PROBES = ((1, 0), (-1, 0), (0, 0), (0, 1))


class Trial(NamedTuple):
    usual: Outputs  # with the garbage that the program has
    others: list[Outputs]


def run(op: Operator, values: list[Any], spoilt: Spoilt) -> Trial | None:
    """None if the call cannot be repeated, or if it writes to a large tensor."""
    if not op.can_repeat(values) or any(map(_is_large, op.changeable(values))):
        return None
    for runner in (_on_the_host, _in_place):
        if (usual := _attempt(runner, op, values, spoilt, _as_seen)) is not None:
            break
    else:
        return None
    others = [_attempt(runner, op, values, spoilt, _twin)]
    # NaN is never above or below anything, and one wrong integer may well be on the right side.
    decides = others[0] is None or not all(map(_is_inexact, usual))
    if decides and runner is _on_the_host and op.is_aten and not op.sizes_follow_integers:
        others += (_attempt(runner, op, values, spoilt, _probe(*line)) for line in _PROBES)
    return Trial(usual, [other for other in others if other and len(other) == len(usual)])


def _is_large(tensor: Tensor) -> bool:
    """Such as a server's cache, of which a copy may be more than the host holds."""
    return without_repeats(tensor).nbytes > LARGEST_FOLLOWED


def _as_seen(shadow: Shadow, tensor: Tensor) -> Tensor:
    return view(shadow.seen, tensor)


def _twin(shadow: Shadow, tensor: Tensor) -> Tensor:
    twin = view(shadow.twin, tensor)
    return twin.view(torch.uint8) != 0 if twin.dtype == torch.bool else twin


def _probe(slope: int, offset: int) -> Garbage:
    def garbage(shadow: Shadow, tensor: Tensor) -> Tensor:
        ramp = torch.arange(tensor.numel(), device="cpu").view(tensor.shape) % 23 + 100
        scale = 256 if tensor.is_floating_point() else 1
        numbers = (ramp * (slope * scale) + offset).to(tensor.dtype)
        return chosen(shadow.spoilt(tensor), numbers, view(shadow.seen, tensor))

    return garbage


def _is_inexact(output: Any) -> bool:
    if isinstance(output, Tensor):
        return output.is_floating_point() or output.is_complex()
    return not isinstance(output, int)


def _attempt(
    runner: Callable[..., Outputs],
    op: Operator,
    values: list[Any],
    spoilt: Spoilt,
    garbage: Garbage,
) -> Outputs | None:
    try:
        with warnings.catch_warnings(), _same_random_numbers(op, values):
            warnings.simplefilter("ignore")
            return runner(op, values, spoilt, garbage)
    except Exception:  # such as garbage for an index, or an operator that the CPU lacks
        return None


@contextlib.contextmanager
def _same_random_numbers(op: Operator, values: list[Any]) -> Iterator[None]:
    """Every attempt draws the same, and the program's own draws stay as they would have been."""
    generators = []
    if op.is_random or not op.is_aten:  # a formula over random operators has no tag
        devices = {-1, *(tensor.get_device() for tensor in tensors_in(values))}
        generators = [torch.default_generator, *map(native.default_generator, devices)]
    states = [generator.get_state() for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def _on_the_host(op: Operator, values: list[Any], spoilt: Spoilt, garbage: Garbage) -> Outputs:
    def stand_in(value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, Tensor):
            return value
        if shadow := spoilt.get(id(value)):
            return garbage(shadow, value).clone()
        return on_host(value) if _is_large(value) else on_host(value).clone()

    return _call(op, op.fused.run if op.fused else op.overload, pytree.tree_map(stand_in, values))


def _in_place(op: Operator, values: list[Any], spoilt: Spoilt, garbage: Garbage) -> Outputs:
    """For operators that need npu tensors. Copies on the device would count against its memory."""
    changed = [*op.changeable(values), *(t for t in tensors_in(values) if id(t) in spoilt)]
    saved = [(part, on_host(part).clone()) for part in map(without_repeats, changed)]
    try:
        for tensor in tensors_in(values):
            if shadow := spoilt.get(id(tensor)):
                part = without_repeats(tensor)
                part.copy_(garbage(shadow, part))
        aliases = pytree.tree_map_only(Tensor, torch.ops.aten.alias.default, values)
        outputs = _call(op, op.overload, aliases)
        return [on_host(x).clone() if isinstance(x, Tensor) and on_npu(x) else x for x in outputs]
    finally:
        for part, contents in saved:
            part.copy_(contents)


def _call(op: Operator, function: Callable[..., Any], values: list[Any]) -> Outputs:
    named = {a.name: v for a, v in zip(op.arguments, values, strict=True) if a.kwarg_only}
    results = function(*values[: len(values) - len(named)], **named)
    return op.changeable(values) + (pytree.tree_leaves(results) if op.has_results else [])
