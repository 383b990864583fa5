"""Matrix products fused with an all-to-all, for sequence and expert parallelism."""

import functools

import torch
from torch import Tensor

from torch_npu._ops.define import A3, Record, checks, operator
from torch_npu._ops.define.forms import Refuses
from torch_npu._ops.npu import row_groups
from torch_npu._ops.npu.parallel import groups
from torch_npu._ops.npu.quant import integers


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return integers.float_product(x, weight, bias).to(x.dtype)


def _exchange(group: str, x: Tensor, received: list[int], sent: list[int]) -> Tensor:
    if checks.has_values(x):
        return groups.all_to_all(group, x, received, sent)
    return x.new_empty(sum(received), *x.shape[1:])


def _check_group(*, hcom: str, world_size: int) -> None:
    groups.check_group(hcom, world_size)
    checks.limit_choice("world_size", world_size, [2, 4, 8, 16])


_dense = functools.partial(operator, chips=A3, check_on_npu=_check_group, no_effect="comm_mode")
_DENSE = (
    "Tensor x1, Tensor x2, str hcom, int world_size, Tensor? bias=None, int[]? all2all_axes=None"
)


class _Dense(Record):
    x1: Tensor
    x2: Tensor
    hcom: str
    world_size: int
    bias: Tensor | None
    all2all_axes: list[int] | None
    all2all_out_flag: bool = False


def _check_dense(call: _Dense, axes: list[int], parts_of_k: int) -> None:
    checks.require_rank("x1", call.x1, 2)
    checks.require_shape("x2", call.x2, (call.x1.shape[1] * parts_of_k, None))
    checks.require_shape("bias", call.bias, call.x2.shape[1:])
    checks.require_choice("all2all_axes", list(call.all2all_axes or axes), [axes])
    checks.limit_same_dtype(checks.HALVES, x1=call.x1, x2=call.x2)
    is_bfloat16 = call.x1.dtype == torch.bfloat16
    checks.limit_dtype([torch.float32 if is_bfloat16 else call.x1.dtype], bias=call.bias)


def _share(what: str, size: int, ranks: int) -> int:
    checks.require(size % ranks == 0, f"{what}, {size}, must divide among {ranks} ranks.")
    return size // ranks


@_dense(
    f"npu_all_to_all_matmul({_DENSE}, bool all2all_out_flag=True, str? comm_mode=None) "
    "-> (Tensor, Tensor)"
)
def all_to_all_matmul(call: _Dense) -> tuple[Tensor, Tensor | None]:
    """Trades each rank's columns for a share of the rows, and multiplies those.

        whole = every rank's x1, side by side
        y = this rank's share of whole's rows @ x2 + bias

    Args:
        x1: (m, h) in float16 or bfloat16, where `world_size` divides m.
        x2: (h * world_size, n), in the dtype of `x1`.
        hcom, world_size: the group's name, from `get_hccl_comm_name`, and size: 2, 4, 8 or 16.
        bias: (n,), in float16, or in float32 beside bfloat16.
        all2all_axes: None or [-2, -1].
        all2all_out_flag: whether to return the exchanged rows.

    Returns:
        y, of shape (m / world_size, n), and those rows or None.

    Evidence: op-plugin's torch_npu-npu_all_to_all_matmul.md and AlltoAllMatmulKernelNpuOpApi.cpp.
    """
    ranks, x = call.world_size, call.x1
    _check_dense(call, [-2, -1], ranks)
    rows = _share("x1's rows", x.shape[0], ranks)
    arrived = _exchange(call.hcom, x, [rows] * ranks, [rows] * ranks)
    joined = arrived.view(ranks, rows, x.shape[1]).transpose(0, 1).flatten(1)
    return _product(joined, call.x2, call.bias), joined if call.all2all_out_flag else None


@_dense(f"npu_matmul_all_to_all({_DENSE}, str? comm_mode=None) -> Tensor")
def matmul_all_to_all(call: _Dense) -> Tensor:
    """Multiplies, and trades each rank's rows for a share of the columns.

        whole = every rank's x1 @ x2 + bias, one below the other
        y = this rank's share of whole's columns

    Args:
        x1: (m, k) in float16 or bfloat16.
        x2: (k, n), in the dtype of `x1`, where `world_size` divides n.
        hcom, world_size: the group's name, from `get_hccl_comm_name`, and size: 2, 4, 8 or 16.
        bias: (n,), in float16, or in float32 beside bfloat16.
        all2all_axes: None or [-1, -2].

    Returns:
        y, of shape (m * world_size, n / world_size).

    Evidence: op-plugin's torch_npu-npu_matmul_all_to_all.md and MatmulAlltoAllKernelNpuOpApi.cpp.
    """
    _check_dense(call, [-1, -2], 1)
    ranks, rows = call.world_size, call.x1.shape[0]
    columns = _share("x2's columns", call.x2.shape[1], ranks)
    shares = _product(call.x1, call.x2, call.bias).view(rows, ranks, columns).transpose(0, 1)
    return _exchange(call.hcom, shares.flatten(0, 1), [rows] * ranks, [rows] * ranks)


def _check_expert_group(*, hcom: str, ep_world_size: int) -> None:
    groups.check_group(hcom, ep_world_size)
    checks.limit_choice("ep_world_size", ep_world_size, [8, 16, 32, 64, 128])


_grouped = functools.partial(
    operator,
    chips=A3,
    check_on_npu=_check_expert_group,
    no_effect="comm_mode",
    form=Refuses(absent="send_counts_tensor recv_counts_tensor"),
    missing="counts in tensors, which the vendor reserves",
)
_GROUPED = (
    "Tensor gmm_x, Tensor gmm_weight, str hcom, int ep_world_size, int[] send_counts, "
    "int[] recv_counts, *, Tensor? send_counts_tensor=None, Tensor? recv_counts_tensor=None, "
    "Tensor? mm_x=None, Tensor? mm_weight=None, bool trans_gmm_weight=False, "
    "bool trans_mm_weight=False"
)


class _Grouped(Record):
    gmm_x: Tensor
    gmm_weight: Tensor
    hcom: str
    ep_world_size: int
    send_counts: list[int]
    recv_counts: list[int]
    mm_x: Tensor | None
    mm_weight: Tensor | None
    trans_gmm_weight: bool
    trans_mm_weight: bool
    permute_out_flag: bool = False


def _expert_weights(call: _Grouped) -> Tensor:
    """Checks the call, and returns (experts, h, n)."""
    x, sent = call.gmm_x, sum(call.send_counts)
    checks.require_rank("gmm_x", x, 2)
    checks.require_rank("gmm_weight", call.gmm_weight, 3)
    checks.limit_same_dtype(checks.HALVES, gmm_x=x, gmm_weight=call.gmm_weight)
    weights = call.gmm_weight.mT if call.trans_gmm_weight else call.gmm_weight
    checks.require_shape("gmm_weight, after any transposition,", weights, (None, x.shape[1], None))
    blocks = weights.shape[0] * call.ep_world_size
    for name, counts in ("send_counts", call.send_counts), ("recv_counts", call.recv_counts):
        checks.require(
            len(counts) == blocks and min(counts, default=-1) >= 0,
            f"{name} must hold {blocks} counts of 0 or more: one for each rank and local expert.",
        )
    checks.require(sent == x.shape[0], f"send_counts adds up to {sent}, not to gmm_x's rows.")
    return weights


def _trade(call: _Grouped, rows: Tensor) -> Tensor:
    experts = call.gmm_weight.shape[0]
    received, sent = (
        [sum(counts[start : start + experts]) for start in range(0, len(counts), experts)]
        for counts in (call.recv_counts, call.send_counts)
    )
    return _exchange(call.hcom, rows, received, sent)


def _by_expert(call: _Grouped, counts: list[int]) -> Tensor:
    """The order that regroups rows which lie rank by rank."""
    table = torch.tensor(counts, device=call.gmm_x.device).view(call.ep_world_size, -1)
    return row_groups.by_expert("the counts", table, sum(counts))


def _expert_products(rows: Tensor, weights: Tensor, counts: list[int]) -> Tensor:
    experts = weights.shape[0]
    parts = rows.split([sum(counts[expert::experts]) for expert in range(experts)])
    return torch.cat([_product(*pair) for pair in zip(parts, weights, strict=True)])


def _shared_product(call: _Grouped) -> Tensor | None:
    checks.require_together(mm_x=call.mm_x, mm_weight=call.mm_weight)
    if call.mm_x is None or call.mm_weight is None:
        return None
    checks.require_rank("mm_x", call.mm_x, 2)
    checks.require_rank("mm_weight", call.mm_weight, 2)
    checks.limit_same_dtype(checks.HALVES, mm_x=call.mm_x, mm_weight=call.mm_weight)
    weight = call.mm_weight.T if call.trans_mm_weight else call.mm_weight
    checks.require_shape("mm_weight, after any transposition,", weight, (call.mm_x.shape[1], None))
    return _product(call.mm_x, weight)


@_grouped(
    f"npu_alltoallv_gmm({_GROUPED}, bool permute_out_flag=False, str? comm_mode=None) "
    "-> (Tensor, Tensor, Tensor)"
)
def alltoallv_gmm(call: _Grouped) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Sends rows to the ranks that hold their experts, which multiply them.

        rows = what arrives, by expert and then by sender
        gmm_y = each row @ gmm_weight[its expert]
        mm_y = mm_x @ mm_weight

    Args:
        gmm_x: (rows, h) in float16 or bfloat16, by the rank and then the expert that they go to.
        gmm_weight: (local experts, h, n), in the dtype of `gmm_x`.
        hcom, ep_world_size: the group's name, from `get_hccl_comm_name`, and size: a power of two
            from 8 to 128.
        send_counts, recv_counts: the rows that leave and arrive, by rank and then by expert.
        mm_x, mm_weight: the two matrices of a shared expert, or neither.
        trans_gmm_weight, trans_mm_weight: whether that weight's last two dimensions are swapped.
        permute_out_flag: whether to return `rows`.

    Returns:
        gmm_y; mm_y or None; `rows` or None.

    Differences: the limits on sizes are not enforced. The order of the counts is a guess.

    Evidence: op-plugin's torch_npu-npu_alltoallv_gmm.md and AllToAllvGmmNpuOpApi.cpp.
    """
    weights, shared = _expert_weights(call), _shared_product(call)
    rows = _trade(call, call.gmm_x)
    if checks.has_values(rows):
        rows = rows[_by_expert(call, call.recv_counts)]
    products = _expert_products(rows, weights, call.recv_counts)
    return products, shared, rows if call.permute_out_flag else None


@_grouped(f"npu_gmm_alltoallv({_GROUPED}, str? comm_mode=None) -> (Tensor, Tensor)")
def gmm_alltoallv(call: _Grouped) -> tuple[Tensor, Tensor | None]:
    """Multiplies each expert's rows, and sends them back the way that `npu_alltoallv_gmm` came.

        y = what arrives of each row @ gmm_weight[its expert], by sender and then by expert
        mm_y = mm_x @ mm_weight

    Args:
        gmm_x: (rows, h) in float16 or bfloat16, by expert and then by the rank that they go to.
        gmm_weight, hcom, ep_world_size, send_counts, recv_counts: as in `npu_alltoallv_gmm`.
        mm_x, mm_weight, trans_gmm_weight, trans_mm_weight: likewise.

    Returns:
        y, and mm_y or None.

    Differences: the limits on sizes are not enforced. The order of the counts is a guess.

    Evidence: op-plugin's torch_npu-npu_gmm_alltoallv.md and GmmAllToAllvNpuOpApi.cpp.
    """
    weights, shared = _expert_weights(call), _shared_product(call)
    products = _expert_products(call.gmm_x, weights, call.send_counts)
    if checks.has_values(products):
        products = products[row_groups.inverse(_by_expert(call, call.send_counts)).long()]
    return _trade(call, products), shared
