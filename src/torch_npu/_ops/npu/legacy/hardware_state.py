"""Operators about the chip itself: its overflow flags, its cache and faults in its arithmetic."""

import torch
from torch import Tensor

from torch_npu._chips import rules
from torch_npu._ops.define import A2_A3, ALL_CHIPS, checks, operator, wrapper

_STATUS_WORDS = 8
_DEBUG_MODE = "mode=1, the overflow flags for debugging"


def _check_mode(mode: int) -> None:
    checks.require_choice("mode", mode, (0, 1))
    if mode == 1:
        checks.absent(f"{_DEBUG_MODE},")


@operator("npu_alloc_float_status(Tensor self) -> Tensor", ALL_CHIPS)
def new_status(like: Tensor) -> Tensor:
    """Makes the tensor that the overflow flags are read through.

        status = zeros(8)

    Args:
        self: any tensor on the device.

    Returns:
        status, in float32.

    Evidence: op-plugin's torch_npu-npu_alloc_float_status.md (beta).
    """
    return like.new_zeros(_STATUS_WORDS, dtype=torch.float32)


@operator(
    "npu_clear_float_status(Tensor self, int mode=0) -> Tensor", ALL_CHIPS, missing=_DEBUG_MODE
)
def clear_status(status: Tensor, mode: int) -> Tensor:
    """Clears the overflow flags, which are never set here.

        status = zeros(8)

    Args:
        self: from `npu_alloc_float_status`.
        mode: 0.

    Returns:
        status, in the dtype of `self`.

    Evidence: op-plugin's torch_npu-npu_clear_float_status.md (beta).
    """
    _check_mode(mode)
    return status.new_zeros(_STATUS_WORDS)


@operator(
    "npu_get_float_status(Tensor self, int mode=0) -> Tensor",
    ALL_CHIPS,
    missing=f"saturating arithmetic, which sets the flags; {_DEBUG_MODE}",
)
def read_status(status: Tensor, mode: int) -> Tensor:
    """Reads the overflow flags.

        flags = zeros(8)

    Args:
        self: from `npu_alloc_float_status`.
        mode: 0.

    Returns:
        flags, in int32.

    Differences: a chip in saturating mode sets the flags. Here an overflow always gives inf, as it
    does by default on an Atlas A2.

    Evidence: op-plugin's torch_npu-npu_get_float_status.md (beta).
    """
    _check_mode(mode)
    return status.new_zeros(_STATUS_WORDS, dtype=torch.int32)


@operator(
    "npu_prefetch(Tensor self, Tensor? dependency, int max_size, int offset=0) -> ()",
    A2_A3,
    no_effect="dependency",
)
def prefetch(x: Tensor, size: int, offset: int) -> None:
    """Asks the chip to load part of a tensor into its L2 cache.

        load at most max_size bytes of self, from byte offset

    Args:
        self: the tensor, usually a weight.
        max_size: positive.
        offset: within the tensor.

    Returns:
        Nothing.

    Differences: there is no such cache here, so only the arguments are checked.

    Evidence: op-plugin's torch_npu-npu_prefetch.md.
    """
    checks.require(size > 0, f"max_size is {size}, but it must be greater than zero.")
    checks.require(
        0 <= offset < x.numel() * x.itemsize,
        f"offset is {offset}, but it must lie within the tensor's {x.numel() * x.itemsize} bytes.",
    )


@wrapper("matmul_checksum")
def matmul_checksum(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Whether a matrix product looks corrupted. It exists on Atlas A2 and Atlas A3.

        any(abs(sum(c, -1) - a @ sum(b, -1)) > what rounding explains)

    Args:
        a, b, c: npu tensors, where `c` should be `a @ b`.

    Returns:
        A bool tensor with no dimensions.

    Differences: the threshold is our own, and the vendor documents only bfloat16.

    Evidence: op-plugin's torch_npu-matmul_checksum.md.
    """
    rules.limit_chips(A2_A3, "matmul_checksum")
    for name, tensor in ("a", a), ("b", b), ("c", c):
        if not isinstance(tensor, Tensor) or tensor.device.type != "npu":
            raise TypeError(f"matmul_checksum: {name} must be an npu tensor.")
    with torch.autocast("npu", enabled=False):
        a, b, product = a.float(), b.float(), c.float()
        expected = (a @ b.sum(-1, keepdim=True))[..., 0]
        magnitude = (a.abs() @ b.abs().sum(-1, keepdim=True))[..., 0]
    slack = product.abs().sum(-1) * torch.finfo(c.dtype).eps + magnitude * 2**-20
    return ((product.sum(-1) - expected).abs() > slack).any()
