"""Task groups: parts of a graph whose operators can be given other arguments between replays."""

import weakref

import torch

from torch_npu._chips import rules
from torch_npu._core import native
from torch_npu.npu._graph import NPUGraph, begun
from torch_npu.npu.streams import _checked


class _NPUTaskGroupHandle:
    """Names a group for `graph_task_update_begin`, for as long as its graph lasts."""

    def __init__(self, graph: NPUGraph, stream: torch.Stream) -> None:
        self._graph, self._stream = weakref.ref(graph), stream


def graph_task_group_begin(stream: torch.Stream) -> None:
    """The operators that are captured from here to `graph_task_group_end` form a group."""
    _checked(stream)
    rules.require(begun.graph, "graph_task_group_begin needs a stream that is capturing.")
    rules.require(begun.group_stream is None, "graph_task_group_begin: groups cannot be nested.")
    native.begin_group()
    begun.group_stream = stream


def graph_task_group_end(stream: torch.Stream) -> _NPUTaskGroupHandle:
    _checked(stream)
    if begun.graph is None or begun.group_stream is None or begun.group_stream != stream:
        rules.refuse("graph_task_group_end needs a graph_task_group_begin on the same stream.")
    begun.group_stream = None
    handle = _NPUTaskGroupHandle(begun.graph, stream)
    begun.graph._groups[handle] = native.end_group()
    return handle


def graph_task_update_begin(stream: torch.Stream, handle: _NPUTaskGroupHandle) -> None:
    """Up to `graph_task_update_end`, operators on `stream` do not run, but replace the group's."""
    _checked(stream)
    if not isinstance(handle, _NPUTaskGroupHandle):
        raise TypeError(f"handle must come from graph_task_group_end, not be {handle!r}.")
    rules.require(not begun.update, "graph_task_update_begin: the last update has not ended.")
    rules.require(not begun.graph, "graph_task_update_begin cannot be called during a capture.")
    graph = handle._graph()
    if graph is None or handle not in graph._groups:
        rules.refuse("graph_task_update_begin: the handle's graph has been reset or deleted.")
    rules.limit(
        stream != handle._stream,
        "graph_task_update_begin needs another stream than the one that captured the group.",
    )
    native.begin_update(stream)
    begun.update = stream, graph._groups[handle]


def graph_task_update_end(stream: torch.Stream) -> None:
    _checked(stream)
    if begun.update is None or begun.update[0] != stream:
        rules.refuse("graph_task_update_end needs a graph_task_update_begin on the same stream.")
    (_, group), begun.update = begun.update, None
    rules.require(
        native.end_update(group),
        "graph_task_update_end: no operator was launched on the update's stream. "
        "Make it current, with torch.npu.stream.",
    )
