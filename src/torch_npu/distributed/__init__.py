"""The `hccl` backend, and the vendor's additions to torch.distributed."""

import torch.distributed as _dist

from torch_npu.distributed import _backend
from torch_npu.distributed.distributed_c10d import (
    _all_gather_into_tensor_uneven as all_gather_into_tensor_uneven,
)
from torch_npu.distributed.distributed_c10d import (
    _reduce_scatter_tensor_uneven as reduce_scatter_tensor_uneven,
)
from torch_npu.distributed.distributed_c10d import is_hccl_available, reinit_process_group

__all__ = [
    "all_gather_into_tensor_uneven",
    "is_hccl_available",
    "reduce_scatter_tensor_uneven",
    "reinit_process_group",
]

_make_hccl_premul_sum = _dist._make_nccl_premul_sum


def is_available() -> bool:
    return _dist.is_available()


def _register() -> None:
    _dist.Backend.register_backend("hccl", _backend.create, extended_api=True, devices=["npu"])
    vars(_dist).update(
        is_hccl_available=is_hccl_available, reinit_process_group=reinit_process_group
    )
