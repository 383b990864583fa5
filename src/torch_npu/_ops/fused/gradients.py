"""Gradients of fused operators: through a backward operator, or by recomputation."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

if TYPE_CHECKING:
    from torch_npu._ops.fused.registry import Operator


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


def differentiate(op: "Operator", arguments: dict[str, Any]) -> Any:
    """Run the operator and record it for the backward pass."""
    leaves, structure = pytree.tree_flatten(arguments)
    record = SimpleNamespace(op=op, arguments=structure)
    results = _function_class(op.name).apply(record, *leaves)
    results = pytree.tree_unflatten(results, record.results)
    return results[0] if len(results) == 1 else tuple(results)


@functools.cache
def _function_class(name: str) -> Any:
    """A subclass for each operator, so that a `grad_fn` says where it came from."""
    return type(name.title().replace("_", ""), (_Recorded,), {})


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, record: Any, *leaves: Any) -> tuple[Any, ...]:
        op, gradient = record.op, record.op.gradient
        arguments = pytree.tree_unflatten(leaves, record.arguments)
        with torch._C._AutoDispatchBelowAutograd():
            results = _as_list(op, op.overload(**arguments))
        flat_results, record.results = pytree.tree_flatten(results)

        ctx.mark_dirty(*(r for r, alias in zip(results, op.returns_alias, strict=True) if alias))
        constant = [r for i, r in enumerate(results) if i not in gradient.outputs]
        ctx.mark_non_differentiable(*filter(torch.is_tensor, pytree.tree_leaves(constant)))
        # Zeros are made for the differentiable results only, which may be far smaller.
        ctx.set_materialize_grads(False)
        ctx.blanks = [_blank(result) for result in flat_results]

        unsaved = gradient.shape_only
        for name in unsaved(Call(**arguments)) if callable(unsaved) else unsaved:
            arguments[name] = pytree.tree_map_only(Tensor, _without_values, arguments[name])
        kept = [r if i in gradient.saved_results else None for i, r in enumerate(results)]
        saved, ctx.saved_structure = pytree.tree_flatten((arguments, kept))
        ctx.save_for_backward(*(value for value in saved if _must_save(value)))
        ctx.constants = {i: value for i, value in enumerate(saved) if not _must_save(value)}
        ctx.record = record
        return tuple(flat_results)

    @staticmethod
    def backward(ctx: Any, *flat_grads: Any) -> tuple[Any, ...]:
        op, gradient = ctx.record.op, ctx.record.op.gradient
        tensors = iter(ctx.saved_tensors)
        saved = [
            ctx.constants[i] if i in ctx.constants else next(tensors)
            for i in range(ctx.saved_structure.num_leaves)
        ]
        arguments, results = pytree.tree_unflatten(saved, ctx.saved_structure)
        given = pytree.tree_unflatten(flat_grads, ctx.record.results)
        blanks = pytree.tree_unflatten(ctx.blanks, ctx.record.results)
        grads = [
            pytree.tree_map(
                lambda grad, blank: blank() if grad is None else grad, given[i], blanks[i]
            )
            for i in gradient.outputs
        ]
        needs = ctx.needs_input_grad[1:]
        if gradient.backward is None:
            return None, *_recompute(op, arguments, needs, grads)

        found = op.naming_refusals(gradient.backward, Call(**arguments, results=results), *grads)
        flat: list[Any] = []
        for name, value in arguments.items():
            count = len(pytree.tree_leaves(value))
            flat += [None] * count if found.get(name) is None else pytree.tree_leaves(found[name])
        return None, *(grad if need else None for grad, need in zip(flat, needs, strict=True))


def _recompute(
    op: "Operator", arguments: dict[str, Any], needs: Sequence[bool], grads: list[Any]
) -> list[Tensor | None]:
    assert op.gradient is not None
    leaves, structure = pytree.tree_flatten(arguments)
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch._C._DisableAutocast():
        # A tensor that was passed twice needs a gradient for each use.
        inputs = {
            i: leaf.view_as(leaf) if create_graph else leaf.detach().requires_grad_()
            for i, leaf in enumerate(leaves)
            if needs[i]
        }
        leaves = [inputs.get(i, leaf) for i, leaf in enumerate(leaves)]
        results = _as_list(op, op.call(op.function, pytree.tree_unflatten(leaves, structure)))
        outputs = pytree.tree_leaves([results[i] for i in op.gradient.outputs])
        pairs = zip(outputs, pytree.tree_leaves(grads), strict=True)
        live = [(out, grad) for out, grad in pairs if out is not None and out.requires_grad]
        if not live:
            return [None] * len(leaves)
        outputs, seeds = map(list, zip(*live, strict=True))
        found = torch.autograd.grad(
            outputs, list(inputs.values()), seeds, create_graph=create_graph, allow_unused=True
        )
    by_position = dict(zip(inputs, found, strict=True))
    return [by_position.get(i) for i in range(len(leaves))]


def _as_list(op: "Operator", results: Any) -> list[Any]:
    return [results] if len(op.returns_alias) == 1 else list(results)


def _blank(result: Any) -> Callable[[], Tensor | None]:
    if not isinstance(result, Tensor):
        return lambda: None
    return functools.partial(torch.zeros, result.shape, dtype=result.dtype, device=result.device)


def _without_values(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _must_save(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_meta
