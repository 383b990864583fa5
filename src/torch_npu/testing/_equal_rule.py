"""The pass rule of ``TestCase.assertEqual``: one absolute tolerance, applied recursively."""

import math
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch

from torch_npu.testing._mismatch import describe_mismatch
from torch_npu.testing.common_utils import is_iterable


@dataclass(frozen=True)
class EqualRule:
    prec: float
    allow_inf: bool = False
    exact_dtype: bool = False

    def complaint(self, x: Any, y: Any) -> str | None:
        """Why ``x`` and ``y`` fail the rule, or None if they pass."""

        def both(kind: Any) -> bool:
            return isinstance(x, kind) and isinstance(y, kind)

        if isinstance(x, np.bool_) or isinstance(y, np.bool_):
            return _exactly(_scalar(x), _scalar(y))
        if isinstance(x, Number) or isinstance(y, Number):
            return self._numbers(_scalar(x), _scalar(y))
        if both(torch.Tensor):
            return self._tensors(x, y)
        if both(np.ndarray) and x.ndim and x.shape == y.shape and _is_numeric(x) and _is_numeric(y):
            return self._arrays(x, y)
        if both(OrderedDict):
            return _exactly(list(x), list(y)) or self._first((k, x[k], y[k]) for k in x)
        if both(dict):
            return _exactly(set(x), set(y)) or self._first((k, x[k], y[k]) for k in x)
        if both((str, bytes)) or both(set) or not (is_iterable(x) and is_iterable(y)):
            return _exactly(x, y)
        if len(x) != len(y):
            return f"length {len(x)} != {len(y)}"
        return self._first(zip(range(len(x)), x, y, strict=True))

    def _first(self, items: Iterable[tuple[object, Any, Any]]) -> str | None:
        for key, x, y in items:
            if found := self.complaint(x, y):
                return f"{found} (in item {key!r})"
        return None

    def _numbers(self, x: Any, y: Any) -> str | None:
        if not all(isinstance(value, (Number, np.ndarray)) for value in (x, y)):
            return f"{x!r} != {y!r}"
        if math.inf in (abs(x), abs(y)):
            return _exactly(x, y) if self.allow_inf else f"{x} and {y}: pass allow_inf=True for inf"
        return None if abs(x - y) <= self.prec else f"{x} != {y} within {self.prec}"

    def _arrays(self, x: np.ndarray, y: np.ndarray) -> str | None:
        """Arrays follow the rule for numbers; NumPy first clears the elements that plainly pass."""
        with np.errstate(all="ignore"):
            doubtful = np.argwhere(~(np.abs(x - y) <= self.prec))
            indices = (tuple(row.tolist()) for row in doubtful)
            return self._first((index, x[index], y[index]) for index in indices)

    def _tensors(self, x: torch.Tensor, y: torch.Tensor) -> str | None:
        if (x.is_sparse, x.is_quantized) != (y.is_sparse, y.is_quantized):
            return "only one of the tensors is sparse or quantized"
        if x.shape != y.shape:
            return f"shape error: {tuple(x.shape)} against {tuple(y.shape)}"
        if x.dtype != y.dtype and (self.exact_dtype or x.is_quantized):
            return f"dtype error: {x.dtype} against {y.dtype}"
        if x.is_sparse or x.is_quantized:
            return self.complaint(_parts(x), _parts(y))
        # y is rounded to x's dtype, but half precision on the CPU counts as float32.
        cpu_half = x.is_cpu and x.dtype in (torch.float16, torch.bfloat16)
        dtype = torch.float32 if cpu_half else x.dtype
        x, y = (t.detach().cpu().to_dense().to(dtype) for t in (x, y))
        found = describe_mismatch(x, y, self._misses)
        return found and f"result error: {found}, with a tolerance of {self.prec}"

    def _misses(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if a.dtype in (torch.bool, torch.uint16, torch.uint32, torch.uint64):
            a, b = a.long(), b.long()
        elif a.is_floating_point() and a.element_size() == 1:
            a, b = a.float(), b.float()
        # Suites written on Ascend pass with int8's difference signed, so it stays signed.
        gap = a - b if a.dtype == torch.int8 else (a - b).abs()
        passes = (gap <= self.prec) | (a.isnan() & b.isnan())
        if self.allow_inf:
            passes |= a.isinf() & b.isinf()
        return ~passes


def _exactly(x: Any, y: Any) -> str | None:
    return None if x == y else f"{x!r} != {y!r}"


def _scalar(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) else value


def _is_numeric(array: np.ndarray) -> bool:
    return array.dtype.kind in "iufc"


def _parts(tensor: torch.Tensor) -> dict[str, Any]:
    """The dense pieces that define a sparse or a quantized tensor."""
    tensor = tensor.detach().cpu()
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        return {"indices": tensor.indices(), "values": tensor.values()}
    parts: dict[str, Any] = {"scheme": tensor.qscheme(), "values": tensor.int_repr().int()}
    if tensor.qscheme() == torch.per_tensor_affine:
        return parts | {"scale": tensor.q_scale(), "zero point": tensor.q_zero_point()}
    return parts | {
        "scale": tensor.q_per_channel_scales(),
        "zero point": tensor.q_per_channel_zero_points(),
        "axis": tensor.q_per_channel_axis(),
    }
