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
    is_single = not isinstance(callables, tuple)
    pairs = [(callables, sample_args)] if is_single else zip(callables, sample_args, strict=True)
    passes = [_Passes(function, args, allow_unused_input) for function, args in pairs]
    for each in passes:
        each.warm_up(num_warmup_iters)
    # In the order in which they will run, because graphs in one pool reuse each other's memory.
    for each in passes:
        each.capture_forward(pool)
    for each in reversed(passes):
        each.capture_backward(pool)
    graphed = tuple(each.graphed() for each in passes)
    return graphed[0] if is_single else graphed


class _Passes:
    """The two graphs of one callable, and the tensors that they read and write."""

    def __init__(self, function: Any, args: Any, allow_unused: bool) -> None:
        if not all(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(args)):
            raise TypeError("The sample_args of make_graphed_callables may hold only tensors.")
        self.module = module = function if isinstance(function, torch.nn.Module) else None
        if module is not None and (
            module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
        ):
            raise RuntimeError(
                "Register a module's hooks after make_graphed_callables, not before."
            )
        self.eager = function if module is None else module.forward
        self.args, self.allow_unused = args, allow_unused
        self.parameters = [] if module is None else [*module.parameters()]
        self.inputs = [*pytree.tree_leaves(args), *self.parameters]
        self.forward, self.backward = NPUGraph(), NPUGraph()

    def warm_up(self, rounds: int) -> None:
        for _ in range(rounds):
            outputs = pytree.tree_leaves(self.eager(*self.args))
            self._gradients(outputs, [torch.zeros_like(output) for output in outputs])
            outputs.clear()

    def capture_forward(self, pool: Pool | None) -> None:
        with graph(self.forward, pool):
            self.outputs, self.structure = pytree.tree_flatten(self.eager(*self.args))

    def capture_backward(self, pool: Pool | None) -> None:
        self.seeds = [torch.zeros_like(output) for output in self.outputs]
        with graph(self.backward, pool):
            self.grads = self._gradients(self.outputs, self.seeds)
        # A living autograd graph would tie the parameters' gradients to the capture's stream.
        self.outputs = [output.detach() for output in self.outputs]

    def graphed(self) -> Callable[..., Any]:
        def replay(*given: Any) -> Any:
            results = _Replay.apply(self, *pytree.tree_leaves(given), *self.parameters)
            return pytree.tree_unflatten(results, self.structure)

        if (module := self.module) is None:
            return replay
        training = module.training
        module.forward = lambda *args: (replay if module.training == training else self.eager)(
            *args
        )
        return module

    def _gradients(self, outputs: list[Tensor], seeds: list[Tensor]) -> list[Tensor | None]:
        pairs = [pair for pair in zip(outputs, seeds, strict=True) if pair[0].requires_grad]
        if not pairs:
            return [None] * len(self.inputs)
        roots, weights = zip(*pairs, strict=True)
        wanted = [tensor for tensor in self.inputs if tensor.requires_grad]
        grads = iter(torch.autograd.grad(roots, wanted, weights, allow_unused=self.allow_unused))
        return [next(grads) if tensor.requires_grad else None for tensor in self.inputs]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: _Passes, *given: Tensor) -> tuple[Tensor, ...]:
        ctx.passes = passes
        _fill(passes.inputs, given)
        passes.forward.replay()
        return tuple(output.detach() for output in passes.outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        _fill(ctx.passes.seeds, given)
        ctx.passes.backward.replay()
        # Copies, because autograd may keep one as `.grad` and add the next replay's to it.
        return None, *(None if grad is None else grad.clone() for grad in ctx.passes.grads)


def _fill(buffers: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    if len(values) != len(buffers):
        raise TypeError("A graphed callable takes as many tensors as its sample_args held.")
    for buffer, value in zip(buffers, values, strict=True):
        if buffer.data_ptr() != value.data_ptr():
            buffer.data.copy_(value)
