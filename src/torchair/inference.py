"""Compiling for inference."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_npu._chips import rules
from torch_npu._chips.hardware_only import hardware_only
from torchair.configs._options import Section
from torchair.npu_fx_compiler import Decompositions, get_npu_backend

__all__ = ["cache_compile", "readable_cache", "set_dim_gears"]

readable_cache = hardware_only(
    "torchair.inference.readable_cache", "It reads a cache that the chip's compiler wrote."
)


def cache_compile(
    func: Callable[..., Any],
    *,
    config: Section | None = None,
    backend: Any = None,
    dynamic: bool = True,
    cache_dir: str | None = None,
    global_rank: int | None = None,
    tp_rank: int | None = None,
    pp_rank: int | None = None,
    ge_cache: bool = False,
    custom_decompositions: Decompositions | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles `func` as one graph.

    Inductor keeps its own cache. So `cache_dir`, the ranks and `ge_cache`, which say where the
    vendor's goes and what it holds, do nothing.
    """
    if backend is None:
        backend = get_npu_backend(
            compiler_config=config, custom_decompositions=custom_decompositions
        )
    elif custom_decompositions:
        raise ValueError("With a backend, give custom_decompositions to get_npu_backend.")
    elif config and repr(getattr(backend, "keywords", {}).get("compiler_config")) != repr(config):
        raise ValueError("config differs from the one that backend was made with.")
    chosen = dict(options) if options else None
    return torch.compile(func, backend=backend, dynamic=dynamic, fullgraph=True, options=chosen)


def set_dim_gears(t: torch.Tensor, dim_gears: Mapping[int, Sequence[int]]) -> None:
    """Names the sizes that each of these dimensions will take. One dynamic graph serves them."""
    import torch._dynamo

    for dim, sizes in dim_gears.items():
        if not 0 <= dim < t.dim():
            raise ValueError(f"dim_gears names dimension {dim}, but the tensor has {t.dim()}.")
        message = f"The gears of dimension {dim} are {sizes}, but each must be at least 2."
        rules.limit(min(sizes, default=0) > 1, message, op="set_dim_gears")
        message = f"Dimension {dim} has size {t.shape[dim]}, which is none of its gears {sizes}."
        rules.limit(t.shape[dim] in sizes, message, op="set_dim_gears")
        torch._dynamo.maybe_mark_dynamic(t, dim)
