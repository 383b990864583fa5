"""The program's own fusions, applied by Inductor's pattern matcher."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

__all__ = ["register_replacement"]

_patterns: Any = None  # a PatternMatcherPass, once there is a pattern


def _trace(function: Callable[..., Any], args: Sequence[Any], **_: Any) -> GraphModule:
    """Inductor's `fwd_only` without its decompositions, which the graphs here do not get."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch.fx.experimental.proxy_tensor import make_fx

    with enable_python_dispatcher():
        graph = make_fx(function)(*args)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


def _return_true(match: Any) -> bool:
    return True


def register_replacement(
    search_fn: Callable[..., Any],
    replace_fn: Callable[..., Any],
    example_inputs: Iterable[Any],
    trace_fn: Callable[..., GraphModule] = _trace,
    extra_check: Callable[[Any], bool] = _return_true,
    search_fn_pattern: Any = None,
    scalar_workaround: dict[str, float | int] | None = None,
    skip_duplicates: bool = False,
) -> bool:
    """From now on, the backends put `replace_fn`'s operators wherever they find `search_fn`'s.

    `extra_check` gets each of Inductor's `Match`es, and can turn it down. The other arguments are
    those of `torch._inductor.pattern_matcher.register_replacement` too.
    """
    from torch._inductor import pattern_matcher

    global _patterns
    if _patterns is None:
        _patterns = pattern_matcher.PatternMatcherPass()
    trace: Any = _trace if trace_fn is pattern_matcher.fwd_only else trace_fn
    return pattern_matcher.register_replacement(
        search_fn,
        replace_fn,
        list(example_inputs),
        trace,
        _patterns,
        extra_check=extra_check,
        scalar_workaround=scalar_workaround,
        search_fn_pattern=search_fn_pattern,
        skip_duplicates=skip_duplicates,
    )


def _has_patterns() -> bool:
    return _patterns is not None


def _apply(graph: GraphModule, inputs: Sequence[Any]) -> int:
    """Returns the number of replacements."""
    from torch._inductor.pattern_matcher import stable_topological_sort
    from torch._inductor.virtualized import V

    values = [node.meta.get("val") for node in graph.graph.nodes]
    with V.set_fake_mode(torch._guards.detect_fake_mode([*inputs, *values])):
        count: int = _patterns.apply(graph)
    if count:  # a pattern with several results may now come after a reader of one
        stable_topological_sort(graph.graph)
    return count
