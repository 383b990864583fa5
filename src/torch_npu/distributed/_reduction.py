"""Every reduce operation and dtype, out of the few that both transports have."""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from torch_npu._chips.rules import limit, require
from torch_npu.distributed._transport import Transport

_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
_SUMS = ("SUM", "AVG", "PREMUL_SUM")
_CARRIED = {torch.int8, torch.int32, torch.int64}
_CARRIED |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


class Reduction:
    def __init__(
        self, op: Any, dtype: torch.dtype, size: int, chip_dtypes: Collection[torch.dtype]
    ) -> None:
        self.name: str = op.op.name
        self._size = size
        self._factor = op.__getstate__()[1] if self.name == "PREMUL_SUM" else None
        self._op = ReduceOp.SUM if self.name in _SUMS else op
        limit(self.name not in _BITWISE, f"Cannot use ReduceOp.{self.name} with HCCL.")
        limit(dtype in chip_dtypes, f"Unsupported data type for an HCCL reduction: {dtype}.")
        if self.name == "PREMUL_SUM":
            require(dtype.is_floating_point, f"PREMUL_SUM needs a floating dtype, not {dtype}.")
        elif dtype.is_complex:
            require(self.name in _SUMS, f"ReduceOp.{self.name} cannot take {dtype}.")
        elif dtype.is_floating_point:
            require(self.name not in _BITWISE, f"ReduceOp.{self.name} cannot take {dtype}.")

    def everywhere(self, transport: Transport, data: Tensor) -> None:
        """Reduce `data` in place, on every rank."""
        if not data.numel():
            return
        data = _real(data)
        terms = self._terms(data)
        if self.name in _BITWISE:  # NCCL has none of these
            gathered = terms.new_empty(self._size * len(terms))
            transport.all_gather(gathered, terms)
            terms = functools.reduce(_BITWISE[self.name], gathered.chunk(self._size))
        else:
            transport.all_reduce(terms, self._op)
        self._finish(data, terms)

    def scatter(self, transport: Transport, data: Tensor, counts: list[int], rank: int) -> Tensor:
        """Return this rank's part of the reduced `data`, whose parts have `counts` elements."""
        if len(set(counts)) > 1 or not data.numel() or self.name in _BITWISE:
            self.everywhere(transport, data := data.clone())
            return data.split(counts)[rank]
        part, terms = data.new_empty(counts[rank]), self._terms(_real(data))
        result = _real(part)
        total = result if result.dtype == terms.dtype else terms.new_empty(len(result))
        transport.reduce_scatter(total, terms, self._op)
        self._finish(result, total)
        return part

    def _terms(self, data: Tensor) -> Tensor:
        if data.dtype not in _CARRIED:
            integers = torch.int32 if data.itemsize < 4 else torch.int64
            data = data.to(torch.float32 if data.is_floating_point() else integers)
        return data if self._factor is None else data * float(self._factor)

    def _finish(self, result: Tensor, total: Tensor) -> None:
        if self.name == "AVG":
            total.div_(self._size, rounding_mode=None if total.is_floating_point() else "trunc")
        if total is not result:
            result.copy_(total)


def _real(data: Tensor) -> Tensor:
    return data.view(data.dtype.to_real()) if data.is_complex() else data
