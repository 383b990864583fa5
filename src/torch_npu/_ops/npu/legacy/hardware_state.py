"""Operators about the chip itself: its overflow flags, its cache and faults in its arithmetic."""

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.registry import operator, wrapper

_STATUS_WORDS = 8
_DEBUG_MODE = "mode=1, the overflow flags for debugging"


def _check_mode(mode: int) -> None:
    checks.require_choice("mode", mode, (0, 1))
    if mode == 1:
        checks.absent(f"{_DEBUG_MODE},")


@operator("npu_alloc_float_status(Tensor self) -> Tensor")
def new_status(like: Tensor) -> Tensor:
    return like.new_zeros(_STATUS_WORDS, dtype=torch.float32)


@operator("npu_clear_float_status(Tensor self, int mode=0) -> Tensor", missing=_DEBUG_MODE)
def clear_status(status: Tensor, mode: int) -> Tensor:
    _check_mode(mode)
    return status.new_zeros(_STATUS_WORDS)


@operator(
    "npu_get_float_status(Tensor self, int mode=0) -> Tensor",
    missing=f"saturating arithmetic, which sets the flags; {_DEBUG_MODE}",
)
def read_status(status: Tensor, mode: int) -> Tensor:
    """Only saturating arithmetic sets the flags. Here an overflow gives inf, as on an Atlas A2."""
    _check_mode(mode)
    return status.new_zeros(_STATUS_WORDS, dtype=torch.int32)


@operator("npu_prefetch(Tensor self, Tensor? dependency, int max_size, int offset=0) -> ()")
def prefetch(x: Tensor, _dependency: Tensor | None, size: int, offset: int) -> None:
    """A hint for the chip's L2 cache, so only its arguments matter."""
    checks.require(size > 0, f"max_size is {size}, but it must be greater than zero.")
    checks.require(
        0 <= offset < x.numel() * x.itemsize,
        f"offset is {offset}, but it must lie within the tensor's {x.numel() * x.itemsize} bytes.",
    )


@wrapper("matmul_checksum")
def matmul_checksum(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Whether some row sum of `c` is further from that of `a @ b` than rounding explains."""
    for name, tensor in ("a", a), ("b", b), ("c", c):
        if not isinstance(tensor, Tensor) or tensor.device.type != "npu":
            raise TypeError(f"matmul_checksum: {name} must be an npu tensor.")
    with torch.autocast("npu", enabled=False):
        a, b, product = a.float(), b.float(), c.float()
        expected = (a @ b.sum(-1, keepdim=True))[..., 0]
        magnitude = (a.abs() @ b.abs().sum(-1, keepdim=True))[..., 0]
    slack = product.abs().sum(-1) * torch.finfo(c.dtype).eps + magnitude * 2**-20
    return ((product.sum(-1) - expected).abs() > slack).any()
