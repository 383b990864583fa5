"""Graph capture. A replay runs the recorded operators on the same buffers, and no Python."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from torch_npu._chips import rules
from torch_npu.npu import _capture, streams
from torch_npu.npu._devices import synchronize

__all__ = [
    "NPUGraph",
    "graph",
    "graph_pool_handle",
    "is_current_stream_capturing",
    "make_graphed_callables",
]

Pool = tuple[int, int]

_pool_ids = itertools.count(1)
_ERROR_MODES = ("global", "thread_local", "relaxed")
_UPDATABLE = (
    "npu::npu_fused_infer_attention_score",
    "npu::npu_fused_infer_attention_score_v2",
    "atb::_npu_paged_attention",
    "atb::npu_multi_head_latent_attention",
)


def is_current_stream_capturing() -> bool:
    return _capture.current.recorder is not None


def graph_pool_handle() -> Pool:
    """A token for the `pool` arguments. Each graph keeps its own buffers all the same."""
    return 0, next(_pool_ids)


class NPUGraph:
    """A recording of npu operators, with the buffers that they read and write."""

    def __init__(self) -> None:
        self.auto_dispatch_capture = False
        self._steps: list[_capture.Step] | None = None
        self._stream: torch.Stream | None = None  # only during the capture
        self._contexts = contextlib.ExitStack()

    def capture_begin(self, pool: Pool | None = None, capture_error_mode: str = "global") -> None:
        if capture_error_mode not in _ERROR_MODES:
            raise RuntimeError(
                f"Unknown capture error mode {capture_error_mode!r}: choose from {_ERROR_MODES}."
            )
        if self._steps is not None:
            rules.refuse("This NPUGraph already owns a captured graph. Reset it first.")
        if is_current_stream_capturing():
            rules.refuse("This thread is already capturing an NPUGraph.")
        if streams.current_stream() == streams.default_stream():
            rules.refuse("NPU graphs must be captured on a non-default stream.")
        self._stream, self._pool = streams.current_stream(), pool or graph_pool_handle()
        if "torch._dynamo" in sys.modules:  # a compiled kernel is no operator, and would be missed
            self._contexts.enter_context(torch.compiler.set_stance("force_eager"))
        _capture.current.recorder = self._contexts.enter_context(_capture.Recorder())

    def capture_end(self) -> None:
        stream = self._stream
        recorder = self._stop_recording()
        if recorder.failed:
            raise RuntimeError("The capture failed, because the host waited for the device in it.")
        if streams.current_stream() != stream:
            rules.refuse("Capture must end on the same stream that it began on.")
        self._steps = recorder.steps

    def replay(self) -> None:
        steps = self._captured("replay")
        with torch.inference_mode(), torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
            for step in steps:
                step.run()

    def update(self, cpu_update_input: Sequence[Mapping[str, Any]]) -> None:
        """Change host arguments of the attention operators: one dict for all, or one for each."""
        if not self.auto_dispatch_capture:
            rules.refuse("update needs a graph captured with auto_dispatch_capture=True.")
        steps = [s for s in self._captured("update") if s.operator._schema.name in _UPDATABLE]
        if len(cpu_update_input) not in (1, len(steps)):
            raise RuntimeError(
                f"The graph has {len(steps)} operators to update, but cpu_update_input has "
                f"{len(cpu_update_input)} items."
            )
        for step, changes in zip(steps, itertools.cycle(cpu_update_input)):
            names = {argument.name for argument in step.operator._schema.arguments}
            step.arguments.update({name: changes[name] for name in names & changes.keys()})

    def reset(self) -> None:
        """Forget the recording, and free its buffers."""
        self._steps = None

    def pool(self) -> Pool:
        self._captured("pool")
        return self._pool

    def _captured(self, method: str) -> list[_capture.Step]:
        if self._steps is None:
            rules.refuse(f"Called NPUGraph.{method} without a preceding successful capture.")
        return self._steps

    def _stop_recording(self) -> _capture.Recorder:
        recorder = _capture.current.recorder
        if recorder is None or self._stream is None:
            raise RuntimeError("capture_end() was called before capture_begin().")
        _capture.current.recorder = self._stream = None
        self._contexts.close()
        recorder.undo()
        return recorder


class graph:
    """Captures the npu work of a `with` block, on a side stream."""

    def __init__(
        self,
        npu_graph: NPUGraph,
        pool: Pool | None = None,
        stream: torch.Stream | None = None,
        auto_dispatch_capture: bool = False,
        capture_error_mode: str = "global",
    ) -> None:
        self.npu_graph, self.pool, self.capture_error_mode = npu_graph, pool, capture_error_mode
        self.capture_stream = streams.Stream() if stream is None else stream
        npu_graph.auto_dispatch_capture = auto_dispatch_capture

    def __enter__(self) -> None:
        synchronize()
        with contextlib.ExitStack() as contexts:
            contexts.enter_context(streams.stream(self.capture_stream))
            self.npu_graph.capture_begin(self.pool, self.capture_error_mode)
            self._contexts = contexts.pop_all()

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._contexts:
            if error_type is None:
                self.npu_graph.capture_end()
            else:
                self.npu_graph._stop_recording()
        synchronize()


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
