"""The functions that the vendor adds to torch.distributed."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from torch_npu.distributed import _backend

__all__ = ["is_hccl_available", "reinit_process_group"]


def is_hccl_available() -> bool:
    return "hccl" in dist.Backend.backend_list


def reinit_process_group(
    group: dist.ProcessGroup | None = None, rebuild_link: bool = True
) -> dist.ProcessGroup | None:
    """Connect a group afresh after a fault. Each of its ranks must call this.

    Without `rebuild_link`, do that for every hccl group and return None.
    """
    if not rebuild_link:
        for backend in _backend.open_backends():
            backend._reconnect()
        return None
    group = group or c10d._get_default_group()
    if "hccl" in dist.get_backend_config(group):
        _hccl(group)._reconnect()
    return group


def _all_gather_into_tensor_uneven(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Gather `output_split_sizes[i]` rows from rank i. Without sizes, the shares are equal."""
    options = c10d.AllgatherOptions()
    sizes = output_split_sizes
    return _call("all_gather_into_tensor_uneven", group, async_op, output, input, sizes, options)


def _reduce_scatter_tensor_uneven(
    output: Tensor,
    input: Tensor,
    input_split_sizes: Sequence[int] | None = None,
    op: Any = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Reduce `input`, and leave `input_split_sizes[i]` of its rows on rank i."""
    options = dist.ReduceScatterOptions()
    options.reduceOp = op
    sizes = input_split_sizes
    return _call("reduce_scatter_tensor_uneven", group, async_op, output, input, sizes, options)


def _call(name: str, group: dist.ProcessGroup | None, async_op: bool, *args: Any) -> Any:
    if c10d._rank_not_in_group(group):
        return c10d._warn_not_in_group(name)
    args[-1].asyncOp = async_op
    work = getattr(_hccl(group or c10d._get_default_group()), name)(*args)
    if async_op:
        return work
    work.wait()
    return None


def _hccl(group: dist.ProcessGroup) -> Any:
    return group._get_backend(torch.device("npu"))
