"""The ATen operators that run on our own kernels. Each module holds formulas and their planners."""

from torch_npu._ops.families import (
    affine_grid,
    binary_cross_entropy,
    convolution,
    log_softmax,
    matmul,
    prelu,
    silu,
    threshold,
)

__all__ = [
    "affine_grid",
    "binary_cross_entropy",
    "convolution",
    "log_softmax",
    "matmul",
    "prelu",
    "silu",
    "threshold",
]


def register() -> None:
    """Importing the modules has routed their operators; this adds what else they need."""
    affine_grid.register()
