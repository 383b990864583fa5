"""Moves tensors into one flat buffer, so that one call can work on them all."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._ops.formats import get_storage_size

__all__ = ["get_part_combined_tensor", "is_combined_tensor_valid", "npu_combine_tensors"]


@torch.no_grad()
def npu_combine_tensors(
    list_of_tensor: Sequence[Tensor], require_copy_value: bool = True
) -> Tensor | None:
    """The buffer, or None if it would be empty. Each tensor takes its `get_storage_size` of it.

    The tensors end in a base format. Without `require_copy_value`, they hold zeros.
    """
    for tensor in list_of_tensor:
        if tensor is None:
            raise RuntimeError("Tensors to combine must not have `None` among them.")
        for holds, demand in (
            (tensor.dtype == list_of_tensor[0].dtype, "have the same dtype"),
            (tensor.device.type == "npu", f"be on NPU, but one is on {tensor.device}"),
            (tensor.device == list_of_tensor[0].device, "be on one device"),
            (tensor.is_contiguous(), "be contiguous"),
        ):
            if not holds:
                raise RuntimeError(f"Tensors to combine must {demand}.")
    sizes = list(map(get_storage_size, list_of_tensor))
    if not sum(sizes):
        return None
    combined = list_of_tensor[0].new_zeros(sum(sizes))
    for tensor, share in zip(list_of_tensor, combined.split(sizes), strict=True):
        moved = _as_whole_storage(share)[: tensor.numel()].view(tensor.shape)
        tensor.data = moved.copy_(tensor) if require_copy_value else moved
    return combined


def get_part_combined_tensor(
    combined_tensor: Tensor | None, index: int, size: int
) -> Tensor | None:
    """`size` elements of the buffer from `index` on, which share its memory."""
    if combined_tensor is None or not size:
        return None
    if not 0 <= index < index + size <= combined_tensor.numel():
        raise RuntimeError(
            f"(index + size) ({index + size}) > torch_npu.get_storage_size(combined_tensor) "
            f"({combined_tensor.numel()}), or one of the two is negative."
        )
    return _as_whole_storage(combined_tensor.view(-1)[index : index + size])


def is_combined_tensor_valid(
    combined_tensor: Tensor | None, list_of_tensor: Sequence[Tensor | None]
) -> bool:
    """Whether every tensor is contiguous, and still starts inside the buffer."""
    start = 0 if combined_tensor is None else combined_tensor.data_ptr()
    size = 0 if combined_tensor is None else combined_tensor.nbytes
    return all(
        tensor is not None and tensor.is_contiguous() and 0 <= tensor.data_ptr() - start < size
        for tensor in list_of_tensor
    )


def _as_whole_storage(share: Tensor) -> Tensor:
    """The same memory in a storage of just its size, since callers add up `get_storage_size`."""
    start = int(share.storage_offset()) * share.itemsize
    return share.new_empty(0).set_(share.untyped_storage()[start : start + share.nbytes])
