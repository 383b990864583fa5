"""The process groups that fused operators name, and collectives on engine tensors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_npu._core import native
from torch_npu._ops.define import checks

GROUPS: dict[str, Any] = {}  # hccl backends, by what their `get_hccl_comm_name` returned


def check_group(name: str, size: int | None = None, rank: int | None = None) -> None:
    """Call this from `check_on_npu`, which also makes the tensors' device the current one."""
    checks.require(
        name in GROUPS,
        f"no process group is named {name!r}. Get the name with "
        "group._get_backend(torch.device('npu')).get_hccl_comm_name(rank).",
    )
    group = GROUPS[name]
    checks.require(
        size in (None, group.size()), f"the world size is given as {size}, but is {group.size()}."
    )
    checks.require(
        rank in (None, group.rank()), f"the rank is given as {rank}, but is {group.rank()}."
    )


def all_reduce(name: str, x: Tensor) -> Tensor:
    """The sum over ranks. It may overwrite `x`."""
    x = x.contiguous()
    if checks.has_values(x):
        GROUPS[name].allreduce([_on_npu(x)]).wait()
    return x


def all_gather(name: str, x: Tensor, size: int) -> Tensor:
    gathered = x.new_empty(size * x.shape[0], *x.shape[1:])
    if checks.has_values(x):
        GROUPS[name]._allgather_base(_on_npu(gathered), _on_npu(x)).wait()
    return gathered


def reduce_scatter(name: str, x: Tensor, size: int) -> Tensor:
    part = x.new_empty(x.shape[0] // size, *x.shape[1:])
    if checks.has_values(x):
        GROUPS[name]._reduce_scatter_base(_on_npu(part), _on_npu(x)).wait()
    return part


def all_to_all(name: str, x: Tensor, received: Sequence[int], sent: Sequence[int]) -> Tensor:
    """`received` and `sent` count rows, by rank."""
    result = x.new_empty(sum(received), *x.shape[1:])
    GROUPS[name].alltoall_base(_on_npu(result), _on_npu(x), received, sent).wait()
    return result


def _on_npu(x: Tensor) -> Tensor:
    return native.adopt(x.contiguous(), -1)
