"""Graphs. A replay launches the captured kernels on the same addresses, and nothing above them."""

import contextlib
import itertools
import json
import os
import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_npu._chips import rules
from torch_npu._core import native
from torch_npu._ops import library
from torch_npu.npu import _waiting, streams  # noqa: F401  (it tells the core how to wait)
from torch_npu.npu._devices import synchronize
from torch_npu.npu._graph_handlers import HANDLERS, HandledCalls
from torch_npu.npu._super_kernels import check_options

Pool = tuple[int, int]

_ERROR_MODES = ("global", "thread_local", "relaxed")
# An overload whose schema hides its writes, as some `.out` do, is recorded as its twin.
_UPDATABLE = tuple(
    f"{recorded}::{name}"
    for namespace, name in (
        ("npu", "npu_fused_infer_attention_score"),
        ("npu", "npu_fused_infer_attention_score_v2"),
        ("atb", "_npu_paged_attention"),
        ("atb", "npu_multi_head_latent_attention"),
    )
    for recorded in (namespace, library.twins.ns)
)
_pool_ids = itertools.count(1)
_pools: weakref.WeakValueDictionary[Pool, native.GraphPool] = weakref.WeakValueDictionary()
graphs: "weakref.WeakSet[NPUGraph]" = weakref.WeakSet()


class _Thread(threading.local):
    """What a thread has begun and not ended."""

    def __init__(self) -> None:
        self.is_capturing = False  # Dynamo guards on this, and would on the whole graph
        self.graph: NPUGraph | None = None
        self.group_stream: torch.Stream | None = None
        self.update: tuple[torch.Stream, native.TaskGroup] | None = None


begun = _Thread()


def is_current_stream_capturing() -> bool:
    return begun.is_capturing


def graph_pool_handle() -> Pool:
    """A token for the `pool` arguments. A capture reuses what earlier ones in its pool freed."""
    return 0, next(_pool_ids)


class NPUGraph:
    """A recording of npu kernels, with the addresses that they read and write."""

    def __init__(self) -> None:
        self.auto_dispatch_capture = False
        self._graph: native.Graph | None = None
        self._memory: native.GraphPool | None = None
        self._groups: dict[object, native.TaskGroup] = {}  # by handle
        self._handled: HandledCalls | None = None
        graphs.add(self)

    def capture_begin(self, pool: Pool | None = None, capture_error_mode: str = "global") -> None:
        if capture_error_mode not in _ERROR_MODES:
            raise RuntimeError(
                f"Unknown capture error mode {capture_error_mode!r}: choose from {_ERROR_MODES}."
            )
        rules.require(
            self._memory is None, "This NPUGraph already owns a captured graph. Reset it first."
        )
        rules.require(not begun.is_capturing, "This thread is already capturing an NPUGraph.")
        rules.require(not begun.update, "A capture cannot begin inside a task update.")
        self._stream = streams.current_stream()
        if self._stream == streams.default_stream():
            rules.refuse("NPU graphs must be captured on a non-default stream.")
        self._pool = _checked_pool(pool)
        self._memory = _pools.setdefault(self._pool, native.GraphPool(self._pool))
        native.begin_capture(self._memory, _UPDATABLE if self.auto_dispatch_capture else ())
        begun.graph, begun.is_capturing = self, True
        if self.auto_dispatch_capture and HANDLERS:
            self._handled = HandledCalls().__enter__()

    def capture_end(self) -> None:
        in_group = begun.group_stream is not None
        captured = self._stop_recording()
        try:
            rules.require(not in_group, "The capture ended before graph_task_group_end.")
            if streams.current_stream() != self._stream:
                rules.refuse("Capture must end on the same stream that it began on.")
        except RuntimeError:
            self.reset()
            raise
        self._graph = captured

    def replay(self) -> None:
        """Launch the kernels on the current stream. Those behind a wait run when it ends."""
        self._captured("replay").replay(streams.current_stream(self._stream.device))

    def update(self, cpu_update_input: Sequence[Mapping[str, Any]]) -> None:
        """Change host arguments of the attention operators: one dict for all, or one for each.

        A replay waits at each of those operators until this has been called for it.
        """
        if not self.auto_dispatch_capture:
            rules.refuse("update needs a graph captured with auto_dispatch_capture=True.")
        operators = self._captured("update").updatable
        if len(cpu_update_input) not in (1, len(operators)):
            raise RuntimeError(
                f"The graph has {len(operators)} operators to update, but cpu_update_input has "
                f"{len(cpu_update_input)} items."
            )
        for place, operator in enumerate(operators):
            changes = cpu_update_input[place % len(cpu_update_input)]
            if self._handled and place in self._handled:
                self._handled.update(place, operator.group, changes)
            else:
                operator.change(dict(changes))
        for operator in operators:
            operator.signal.set()

    def reset(self) -> None:
        """Forget the recording. Its pool is freed with the last graph in it."""
        rules.require(begun.graph is not self, "An NPUGraph cannot be reset during its capture.")
        self._graph, self._memory, self._groups, self._handled = None, None, {}, None

    def pool(self) -> Pool:
        self._captured("pool")
        return self._pool

    def register_generator_state(self, generator: torch.Generator) -> None:
        """Replays move a generator on whether or not it has been registered."""
        if not isinstance(generator, torch.Generator) or generator.device.type != "npu":
            raise TypeError(f"Expected an npu generator, but got {generator!r}.")

    def super_kernel_optimize(
        self,
        optimize_options: dict[str, Any] | None = None,
        debug_options: dict[str, Any] | None = None,
    ) -> None:
        """On a card, fuses the kernels of each super-kernel scope. No result changes."""
        check_options(optimize_options=optimize_options, debug_options=debug_options)
        self._captured("super_kernel_optimize")

    def debug_dump(self, debug_path: str | os.PathLike[str]) -> None:
        """Write the kernels, in order, as a Chrome trace in which each takes one tick.

        The vendor adds a copy that is aligned for viewing, `<name>.aligned.json`. Ours is the same.
        """
        if self._graph is None:
            message = "Called NPUGraph.debug_dump without a preceding successful capture."
            return warnings.warn(message, stacklevel=2)
        track = {"ph": "X", "pid": os.getpid(), "tid": self._stream.stream_id, "dur": 1}
        tasks = [{"name": name, "ts": i} | track for i, name in enumerate(self._graph.task_names())]
        for path in debug_path, os.fspath(debug_path).removesuffix(".json") + ".aligned.json":
            with open(path, "w") as file:
                json.dump(tasks, file, indent=1)

    def _captured(self, method: str) -> native.Graph:
        if self._graph is None:
            rules.refuse(f"Called NPUGraph.{method} without a preceding successful capture.")
        return self._graph

    def _stop_recording(self) -> native.Graph:
        if begun.graph is not self:
            raise RuntimeError("capture_end() was called before capture_begin().")
        begun.graph, begun.group_stream, begun.is_capturing = None, None, False
        if self._handled:
            self._handled.__exit__(None, None, None)
        return native.end_capture()


def _checked_pool(pool: object) -> Pool:
    match pool:
        case None | (0, 0):
            return graph_pool_handle()
        case (int(first), int(second)):
            return first, second
    raise TypeError(f"pool must come from graph_pool_handle() or NPUGraph.pool(), not be {pool!r}.")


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
                self.npu_graph.reset()
        synchronize()
