"""The vendor's approximation in the place of the exact GELU."""

from typing import Any


def fast_gelu_pass(jit_mod: Any) -> None:
    """Rewrite the graph in place. The graphs of submodules stay as they are."""
    graph = jit_mod.graph
    for exact in graph.findAllNodes("aten::gelu"):
        x, approximate, *out = exact.inputs()
        if approximate.toIValue() == "none" and not out:
            fast = graph.create("npu::fast_gelu", [x]).insertBefore(exact)
            fast.output().setType(exact.output().type())
            exact.replaceAllUsesWith(fast)
            exact.destroy()
