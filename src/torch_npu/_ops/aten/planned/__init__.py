"""The ATen operators that run on our own kernels. Each module holds formulas and their planners."""

from torch_npu._ops.aten.planned import (  # noqa: F401
    affine_grid,
    attention,
    batch_norm,
    binary_cross_entropy,
    convolution,
    frequent,
    index_add,
    log_softmax,
    matmul,
    max_pool,
    mean,
    prelu,
    silu,
    threshold,
)


def register() -> None:
    """Importing the modules has routed their operators; this adds what else they need."""
    affine_grid.register()
    frequent.register()
