"""Functions and modules that replay one graph in the forward pass, and one in the backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from torch_npu.npu._graph import NPUGraph, Pool, graph


def make_graphed_callables(
    callables: Any,
    sample_args: Any,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: Pool | None = None,
) -> Any:
    """Make functions or modules replay a graph in the forward pass, and one in the backward."""
    if torch.is_autocast_enabled("npu") and torch.is_autocast_cache_enabled():
        raise RuntimeError("make_graphed_callables needs autocast with cache_enabled=False.")
    options = num_warmup_iters, allow_unused_input, pool
    if not isinstance(callables, tuple):
        return _graphed(callables, sample_args, *options)
    pairs = zip(callables, sample_args, strict=True)
    return tuple(_graphed(function, args, *options) for function, args in pairs)


def _graphed(function: Any, args: Any, warmups: int, allow_unused: bool, pool: Pool | None) -> Any:
    if not all(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(args)):
        raise TypeError("The sample_args of make_graphed_callables may hold only tensors.")
    if not isinstance(function, torch.nn.Module):
        return _capture_passes(function, args, [], warmups, allow_unused, pool)
    if function._forward_hooks or function._forward_pre_hooks or function._backward_hooks:
        raise RuntimeError("Register a module's hooks after make_graphed_callables, not before.")
    eager, training = function.forward, function.training
    replay = _capture_passes(eager, args, [*function.parameters()], warmups, allow_unused, pool)
    function.forward = lambda *args: (replay if function.training == training else eager)(*args)
    return function


def _capture_passes(
    function: Callable[..., Any],
    args: Any,
    parameters: Sequence[Tensor],
    warmups: int,
    allow_unused: bool,
    pool: Pool | None,
) -> Callable[..., Any]:
    inputs = [*pytree.tree_leaves(args), *parameters]

    def gradients(outputs: list[Tensor], seeds: list[Tensor]) -> list[Tensor | None]:
        pairs = [pair for pair in zip(outputs, seeds, strict=True) if pair[0].requires_grad]
        if not pairs:
            return [None] * len(inputs)
        roots, weights = zip(*pairs, strict=True)
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        grads = iter(torch.autograd.grad(roots, wanted, weights, allow_unused=allow_unused))
        return [next(grads) if tensor.requires_grad else None for tensor in inputs]

    for _ in range(warmups):
        outputs = pytree.tree_leaves(function(*args))
        gradients(outputs, [torch.zeros_like(output) for output in outputs])
        outputs.clear()
    forward_graph, backward_graph = NPUGraph(), NPUGraph()
    with graph(forward_graph, pool):
        outputs, structure = pytree.tree_flatten(function(*args))
    seeds = [torch.zeros_like(output) for output in outputs]
    with graph(backward_graph, pool):
        grads = gradients(outputs, seeds)
    # A living autograd graph would tie the parameters' gradients to the capture's stream.
    outputs = [output.detach() for output in outputs]

    class Replay(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *given: Tensor) -> tuple[Tensor, ...]:
            _fill(inputs, given)
            forward_graph.replay()
            return tuple(output.detach() for output in outputs)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
            _fill(seeds, given)
            backward_graph.replay()
            # Copies, because autograd may keep one as `.grad` and add the next replay's to it.
            return tuple(None if grad is None else grad.clone() for grad in grads)

    def replay(*given: Any) -> Any:
        results = Replay.apply(*pytree.tree_leaves(given), *parameters)
        return pytree.tree_unflatten(results, structure)

    return replay


def _fill(buffers: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    if len(values) != len(buffers):
        raise TypeError("A graphed callable takes as many tensors as its sample_args held.")
    for buffer, value in zip(buffers, values, strict=True):
        if buffer.data_ptr() != value.data_ptr():
            buffer.data.copy_(value)
