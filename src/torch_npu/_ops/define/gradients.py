"""Gradients of fused operators: through a backward operator, or by recomputation."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu import _versions
from torch_npu._ops.define.overload import Operator
from torch_npu._ops.library import never_traced


class Call(SimpleNamespace):
    """A forward call, as a backward function sees it: each argument under its schema name.

    `results` is a list, with None for those that were not saved.
    """

    results: list[Any]


class Gradient(NamedTuple):
    """How to differentiate an operator.

    `backward(call, *grads)` gets a `Call` and a gradient for each of `outputs`, all on the npu. It
    returns gradients by argument name. Autograd casts them and sums broadcast dimensions. Without
    a `backward`, the operator's function runs again, on the npu tensors, under autograd.
    """

    backward: Callable[..., dict[str, Any]] | None = None
    outputs: Sequence[int] = (0,)  # the differentiable results
    saved_results: Sequence[int] = ()
    # Arguments that are not saved; `call` has meta tensors instead. Or a function that picks them.
    shape_only: Sequence[str] | Callable[[Call], Sequence[str]] = ()


RECOMPUTED = Gradient()


def named(names: str, grads: Sequence[Any]) -> dict[str, Any]:
    """A backward operator's results as gradients: `named("x gamma", results)`."""
    return dict(zip(names.split(), grads, strict=True))


def through(
    backward: str,
    gives: str,
    *,
    outputs: Sequence[int] = (0,),
    shape_only: Sequence[str] = (),
    renamed: Mapping[str, str] | None = None,
    check: Callable[[Call], None] | None = None,
    **saved: int,
) -> Gradient:
    """The gradient that the operator `backward` computes, for the arguments named in `gives`.

    Its arguments are matched by name: with the forward call's, or with the results that `saved`
    numbers, as in `rstd=1`. The first ones that are left take the incoming gradients. `renamed`
    maps its names to the forward call's, where they differ. `check` may refuse the forward call.
    """

    def run(call: Call, *grads: Any) -> dict[str, Any]:
        if check:
            check(call)
        overload = getattr(torch.ops.npu, backward).default
        known = vars(call) | {name: call.results[i] for name, i in saved.items()}
        known |= {name: known[forward] for name, forward in (renamed or {}).items()}
        names = [argument.name for argument in overload._schema.arguments]
        given = dict(zip((name for name in names if name not in known), grads, strict=False))
        found = overload(**given, **{name: known[name] for name in names if name in known})
        return named(gives, [found] if isinstance(found, Tensor) else found)

    return Gradient(run, outputs, list(saved.values()), shape_only)


_Lengths = list[int | None]  # of each value that is a list


def _flatten(values: Iterable[Any]) -> tuple[list[Any], _Lengths]:
    """A schema's lists do not nest. PyTorch's pytrees would cost more than most kernels."""
    leaves: list[Any] = []
    lengths: _Lengths = []
    for value in values:
        if isinstance(value, (list, tuple)):
            leaves += value
            lengths.append(len(value))
        else:
            leaves.append(value)
            lengths.append(None)
    return leaves, lengths


def _unflatten(leaves: Iterable[Any], lengths: _Lengths) -> list[Any]:
    source = iter(leaves)
    return [next(source) if n is None else list(itertools.islice(source, n)) for n in lengths]


def _by_name(op: Operator, leaves: Iterable[Any], lengths: _Lengths) -> dict[str, Any]:
    return dict(zip(op.defaults, _unflatten(leaves, lengths), strict=True))


def autograd_kernel(op: Operator, gradient: Gradient, /, *args: Any, **kwargs: Any) -> Any:
    """Run the operator, and record it if there will be a backward pass."""
    if not (torch.is_grad_enabled() and _versions.any_requires_grad(*args, **kwargs)):
        with torch._C._AutoDispatchBelowAutograd():
            return op.overload(*args, **kwargs)
    leaves, lengths = _flatten(op.bind(args, kwargs).values())
    record = SimpleNamespace(op=op, gradient=gradient, arguments=lengths)
    results = _unflatten(_function_class(op.name).apply(record, *leaves), record.results)
    return results[0] if len(results) == 1 else tuple(results)


never_traced(autograd_kernel)


@functools.cache
def _function_class(name: str) -> Any:
    """A subclass for each operator, so that a `grad_fn` says where it came from."""
    return type(name.title().replace("_", ""), (_Recorded,), {})


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, record: Any, *leaves: Any) -> tuple[Any, ...]:
        op, gradient = record.op, record.gradient
        arguments = _by_name(op, leaves, record.arguments)
        with torch._C._AutoDispatchBelowAutograd():
            results = _as_list(op, op.overload(**arguments))
        flat_results, record.results = _flatten(results)

        ctx.mark_dirty(*itertools.compress(results, op.returns_alias))
        constant, _ = _flatten(r for i, r in enumerate(results) if i not in gradient.outputs)
        ctx.mark_non_differentiable(*filter(torch.is_tensor, constant))
        # Zeros are made for the differentiable results only, which may be far smaller.
        ctx.set_materialize_grads(False)
        ctx.blanks = [_blank(result) for result in flat_results]

        unsaved = gradient.shape_only
        for name in unsaved(Call(**arguments)) if callable(unsaved) else unsaved:
            items, lengths = _flatten([arguments[name]])
            (arguments[name],) = _unflatten(map(_without_values, items), lengths)
        kept = [r if i in gradient.saved_results else None for i, r in enumerate(results)]
        saved, ctx.saved_lengths = _flatten([*arguments.values(), *kept])
        ctx.is_saved = [isinstance(value, Tensor) and not value.is_meta for value in saved]
        ctx.save_for_backward(*itertools.compress(saved, ctx.is_saved))
        ctx.constants = [value for i, value in enumerate(saved) if not ctx.is_saved[i]]
        ctx.record = record
        return tuple(flat_results)

    @staticmethod
    def backward(ctx: Any, *flat_grads: Any) -> tuple[Any, ...]:
        op, gradient = ctx.record.op, ctx.record.gradient
        sources = iter(ctx.constants), iter(ctx.saved_tensors)
        saved = _unflatten((next(sources[i]) for i in ctx.is_saved), ctx.saved_lengths)
        arguments, results = dict(zip(op.defaults, saved, strict=False)), saved[len(op.defaults) :]
        makers = _unflatten(zip(flat_grads, ctx.blanks, strict=True), ctx.record.results)
        grads = [_given_or_zeros(makers[i]) for i in gradient.outputs]
        needs = ctx.needs_input_grad[1:]
        if gradient.backward is None:
            return None, *_recompute(op, gradient, arguments, needs, grads)

        found = op.naming_refusals(gradient.backward, Call(**arguments, results=results), *grads)
        flat, _ = _flatten(
            [None] * length if length is not None and found.get(name) is None else found.get(name)
            for name, length in zip(arguments, ctx.record.arguments, strict=True)
        )
        return None, *(grad if need else None for grad, need in zip(flat, needs, strict=True))


def _given_or_zeros(pair: Any) -> Any:
    """From a gradient and its blank, or a list of such pairs."""
    if isinstance(pair, list):
        return [_given_or_zeros(item) for item in pair]
    grad, blank = pair
    return blank() if grad is None else grad


def _recompute(
    op: Operator,
    gradient: Gradient,
    arguments: dict[str, Any],
    needs: Sequence[bool],
    grads: list[Any],
) -> list[Tensor | None]:
    leaves, lengths = _flatten(arguments.values())
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch._C._DisableAutocast():
        # A tensor that was passed twice needs a gradient for each use.
        inputs = {
            i: leaf.view_as(leaf) if create_graph else leaf.detach().requires_grad_()
            for i, leaf in enumerate(leaves)
            if needs[i]
        }
        leaves = [inputs.get(i, leaf) for i, leaf in enumerate(leaves)]
        results = _as_list(op, op.call(op.function, _by_name(op, leaves, lengths)))
        outputs, _ = _flatten(results[i] for i in gradient.outputs)
        pairs = zip(outputs, _flatten(grads)[0], strict=True)
        live = [(out, grad) for out, grad in pairs if out is not None and out.requires_grad]
        if not live:
            return [None] * len(leaves)
        outputs, seeds = map(list, zip(*live, strict=True))
        found = torch.autograd.grad(
            outputs, list(inputs.values()), seeds, create_graph=create_graph, allow_unused=True
        )
    by_position = dict(zip(inputs, found, strict=True))
    return [by_position.get(i) for i in range(len(leaves))]


def _as_list(op: Operator, results: Any) -> list[Any]:
    return [results] if len(op.returns_alias) == 1 else list(results)


def _blank(result: Any) -> Callable[[], Tensor | None]:
    if not isinstance(result, Tensor):
        return lambda: None
    return functools.partial(torch.zeros, result.shape, dtype=result.dtype, device=result.device)


def _without_values(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty(value.shape, dtype=value.dtype, device="meta")
