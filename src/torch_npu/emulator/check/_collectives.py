"""Where a collective puts this rank's own data. Other ranks' data counts as clean."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torch_npu.emulator.check._operators import tensors_in

_ALL = slice(None)
_IN_PLACE = ("allreduce_", "allreduce_coalesced_", "reduce_", "send", "barrier")


class Move(NamedTuple):
    """The slices count elements in logical order."""

    source: Tensor
    target: Tensor
    taken: slice = _ALL
    put: slice = _ALL


def flow(name: str, names: Sequence[str], values: Sequence[Any]) -> tuple[list[Tensor], list[Move]]:
    """The tensors that the call overwrites, and what goes into them."""
    given = dict(zip(names, values, strict=True))
    rank, size = given.get("process_group") or (0, 1)
    is_root = given.get("root_rank") == rank
    if name in _IN_PLACE or (name == "broadcast_" and is_root):
        return [], []  # a sum is spoilt where one of its terms is
    overwritten = list(tensors_in(values[:1]))
    outputs, inputs = values[:2]  # for the calls that have both

    def share(tensor: Tensor, rows: Sequence[int] = ()) -> slice:
        rows = rows or [1] * size
        width = tensor.numel() // max(sum(rows), 1)
        return slice(sum(rows[:rank]) * width, sum(rows[: rank + 1]) * width)

    pairs = zip(tensors_in([inputs]), overwritten, strict=False)
    match name:
        case "_allgather_base_" | "allgather_into_tensor_coalesced_":
            moves = [Move(source, target, put=share(target)) for source, target in pairs]
        case "_reduce_scatter_base_" | "reduce_scatter_tensor_coalesced_":
            moves = [Move(source, target, taken=share(source)) for source, target in pairs]
        case "allgather_" | "gather_" if name == "allgather_" or is_root:
            moves = [Move(inputs[0], outputs[0][rank])]
        case "reduce_scatter_" | "scatter_" if name == "reduce_scatter_" or is_root:
            moves = [Move(inputs[0][rank], outputs[0])]
        case "alltoall_":
            moves = [Move(inputs[rank], outputs[rank])]
        case "alltoall_base_":
            taken = share(inputs, given["input_split_sizes"])
            moves = [Move(inputs, outputs, taken, share(outputs, given["output_split_sizes"]))]
        case _:
            moves = []
    return overwritten, moves
