"""The operators that mark scopes and order streams in a graph. A custom pass may insert them.

A graph runs in the order of its nodes, which satisfies every wait.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from torch_npu import npu
from torch_npu._chips import rules

NAMESPACES = ("air", "npugraph_ex")
STREAM, LEVEL = "_user_stream_label", "_deterministic_level"
CUBE_CORES, VECTOR_CORES = "_op_aicore_num", "_op_vectorcore_num"

_libraries = {name: torch.library.Library(name, "FRAGMENT") for name in NAMESPACES}
_open = threading.local()


def define(
    namespace: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any] | None = None
) -> Any:
    """With no `fake`, the operator has no result, and stays in a graph all the same."""
    library = _libraries[namespace]
    name = library.define(schema)
    library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{namespace}::{name}", fake or _nothing, lib=library)
    operator = getattr(getattr(torch.ops, namespace), name)
    if fake is None:
        torch.fx.node.has_side_effect(operator)
        torch.fx.node.has_side_effect(operator.default)
    return operator


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _enter(keys: Sequence[str], values: Sequence[str]) -> None:
    given, outer_level = dict(zip(keys, values, strict=True)), None
    if CUBE_CORES in given or VECTOR_CORES in given:
        chip = npu.get_device_properties(npu.current_device())
        for key, most in (CUBE_CORES, chip.cube_core_num), (VECTOR_CORES, chip.vector_core_num):
            message = f"{key[1:]} is {given.get(key)}, but {chip.name} has {most} such cores."
            rules.limit(0 <= int(given.get(key, 0)) <= most, message, op="limit_core_num")
    if LEVEL in given:
        outer_level = npu.deterministic._get_deterministic_level()
        npu.set_deterministic_level(int(given[LEVEL]))
    vars(_open).setdefault("levels", []).append(outer_level)


def _exit() -> None:
    if not (levels := vars(_open).get("levels")):
        raise RuntimeError("scope_exit has no scope_enter before it.")
    if (outer_level := levels.pop()) is not None:
        npu.set_deterministic_level(outer_level)


def _record() -> Tensor:
    return torch.empty(0, device="npu")


for _namespace in NAMESPACES:
    define(_namespace, "scope_enter(str[] keys, str[] values) -> ()", _enter)
    define(_namespace, "scope_exit() -> ()", _exit)
    define(_namespace, "record() -> Tensor", _record, _record)
    define(_namespace, "wait(Tensor[] tensors) -> ()", _nothing)


def _name(node: torch.fx.Node) -> str | None:
    """The name of the node's operator, if that is in one of our namespaces."""
    packet = getattr(node.target, "overloadpacket", node.target)
    namespace, _, name = getattr(packet, "_qualified_op_name", "").partition("::")
    return name if namespace in NAMESPACES else None


def are_in(graph: GraphModule) -> bool:
    return any(_name(node) in ("scope_enter", "record", "wait") for node in graph.graph.nodes)


def label_streams(graph: GraphModule) -> None:
    """A pattern's `extra_check` reads `meta["stream_label"]`, which is None on the main stream."""
    streams: list[str | None] = [None]
    for node in graph.graph.nodes:
        if _name(node) == "scope_enter":
            streams.append(dict(zip(*node.args, strict=True)).get(STREAM, streams[-1]))
        elif _name(node) == "scope_exit" and len(streams) > 1:
            streams.pop()
        node.meta["stream_label"] = streams[-1]
