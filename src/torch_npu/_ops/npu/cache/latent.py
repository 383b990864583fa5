"""The caches of multi-head latent attention, which hold one head for each token."""

from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.npu.cache import pages

HEAD_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128)  # that kernels for latent attention take
CACHE_MODES = (None, "krope_ctkv", "int8_nzcache", "nzcache")  # ATB's


def latent_pages(name: str, cache: Tensor, mode: str | None, size: int) -> Tensor:
    """The pages of a cache with one head."""
    if mode in (None, "krope_ctkv"):
        checks.require_shape(name, cache, (None, None, 1, size))
        return cache
    checks.require_shape(name, cache, (None, size // pages.lanes(cache), None, pages.lanes(cache)))
    return pages.tokens_first(cache)
