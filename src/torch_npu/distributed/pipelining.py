"""Splits a module into the stages of a pipeline."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.distributed import pipelining
from torch.distributed.pipelining import _IR, SplitPoint
from torch.overrides import TorchFunctionMode

__all__ = ["pipeline"]

_SPLIT = torch.ops.pippy._pipe_split
_stage_name = getattr(_IR, "get_submod_name", "submod_{}".format)


def pipeline(
    module: nn.Module,
    mb_args: tuple[Any, ...],
    mb_kwargs: dict[str, Any] | None = None,
    split_spec: dict[str, SplitPoint] | None = None,
    split_policy: Callable[[fx.GraphModule], fx.GraphModule] | None = None,
    mode: str | None = None,
    atomic_units: list[str] | None = None,
) -> pipelining.Pipe:
    """PyTorch's `pipeline`, or with `mode="fx"` the same through symbolic tracing.

    That keeps whole the submodules named in `atomic_units`, so they may hold any Python.
    """
    if mode not in (None, "export", "fx"):
        raise ValueError(f"mode is {mode!r}, but it must be None, 'export' or 'fx'.")
    if mode != "fx":
        if atomic_units is not None:
            raise ValueError("atomic_units needs mode='fx'.")
        return pipelining.pipeline(module, mb_args, mb_kwargs, split_spec, split_policy)
    if split_spec is not None and split_policy is not None:
        raise ValueError("Give split_spec or split_policy, but not both.")
    tracer = _Tracer(split_spec or {}, atomic_units or [])
    for name in (*tracer.splits, *tracer.atoms):
        module.get_submodule(name)  # raises for a wrong name
    with _ExplicitSplits(tracer):
        traced = fx.GraphModule(module, tracer.trace(module))
    if unseen := set(tracer.splits) - tracer.called:
        raise ValueError(f"{sorted(unseen)} never run, or lie inside a module that is kept whole.")
    traced = split_policy(traced) if split_policy else traced
    whole = _split(traced, _examples(traced, mb_args, mb_kwargs or {}))
    return pipelining.Pipe(whole, len(list(whole.children())), False, None)


class _Tracer(fx.Tracer):
    def __init__(self, splits: dict[str, SplitPoint], atoms: list[str]) -> None:
        super().__init__()
        self.splits, self.atoms, self.called = splits, atoms, set[str]()

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        name = module_qualified_name
        return name in self.atoms or super().is_leaf_module(m, name)

    def call_module(self, m: nn.Module, *call: Any, **keywords: Any) -> Any:
        self.called.add(name := self.path_of_module(m))
        if self.splits.get(name) == SplitPoint.BEGINNING:
            self.mark_split()
        result = super().call_module(m, *call, **keywords)
        if self.splits.get(name) == SplitPoint.END:
            self.mark_split()
        return result

    def mark_split(self) -> None:
        self.create_node("call_function", _SPLIT.default, (), {})


class _ExplicitSplits(TorchFunctionMode):
    """`pipe_split()` takes no tensor, so the tracer alone would miss it."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.tracer.mark_split() if func is _SPLIT else func(*args, **kwargs or {})


@torch.no_grad()
def _examples(traced: fx.GraphModule, args: Any, kwargs: dict[str, Any]) -> dict[fx.Node, Any]:
    """Each node's value, with tensors as meta tensors. The run leaves buffers as they were."""
    inputs = [node for node in traced.graph.nodes if node.op == "placeholder"]
    given = {node: kwargs[node.target] for node in inputs if node.target in kwargs}
    saved = [(buffer, buffer.clone()) for buffer in traced.buffers()]
    runner = fx.Interpreter(traced, garbage_collect_values=False)
    runner.run(*args, initial_env=given)
    for buffer, values in saved:
        buffer.copy_(values)
    return {
        node: torch.empty_like(value, device="meta") if isinstance(value, Tensor) else value
        for node, value in runner.env.items()
    }


def _split(traced: fx.GraphModule, examples: dict[fx.Node, Any]) -> fx.GraphModule:
    """A module that calls one child for each stage. Parameters keep their names in the children."""
    parts: dict[int, list[fx.Node]] = collections.defaultdict(list)
    top, number = fx.Graph(), 0
    outer: dict[fx.Node, fx.Node] = {}
    for node in traced.graph.nodes:
        if node.op == "placeholder":
            outer[node] = top.node_copy(node)
        elif node.target in (_SPLIT, _SPLIT.default, pipelining.pipe_split):
            number += 1
        elif node.op not in ("get_attr", "output"):
            parts[number].append(node)
    stages = {}
    for index, nodes in enumerate(parts.values()):
        graph, inputs, outputs = _stage(nodes, examples)
        stages[name := _stage_name(index)] = fx.GraphModule(traced, graph)
        call = top.call_module(name, tuple(outer[node] for node in inputs))
        for i, node in enumerate(outputs):
            outer[node] = call if len(outputs) == 1 else fx.Proxy(call)[i].node  # type: ignore[index]
            outer[node].meta["val"] = examples[node]
    top.node_copy(traced.graph.output_node(), outer.__getitem__)
    return fx.GraphModule(stages, top)


def _stage(
    nodes: list[fx.Node], examples: dict[fx.Node, Any]
) -> tuple[fx.Graph, list[fx.Node], list[fx.Node]]:
    """The graph of these nodes, and the nodes that it takes and gives."""
    graph, members = fx.Graph(), set(nodes)
    used = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in members)
    order = {node: i for i, node in enumerate(nodes[0].graph.nodes)}
    inputs = sorted((node for node in used if node.op != "get_attr"), key=order.__getitem__)
    inner = {}
    for node in inputs:
        if node.op != "placeholder" and not isinstance(examples[node], Tensor):
            raise ValueError(f"{node.name} crosses from one stage to another, but is no tensor.")
        inner[node] = graph.placeholder(node.name)
        inner[node].meta["val"] = examples[node]
    for node in (*(node for node in used if node.op == "get_attr"), *nodes):
        inner[node] = graph.node_copy(node, inner.__getitem__)
    outputs = [node for node in nodes if not members.issuperset(node.users)]
    results = tuple(inner[node] for node in outputs)
    for node in outputs:
        inner[node].meta["val"] = examples[node]
    graph.output(results[0] if len(results) == 1 else results)
    return graph, inputs, outputs
