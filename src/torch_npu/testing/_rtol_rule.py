"""The pass rule of ``TestCase.assertRtolEqual``.

Verdicts must be those that a suite gets on Ascend, so the arithmetic is NumPy's, in the operands'
own dtype: float16 rounds and integers wrap.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch

from torch_npu.testing._mismatch import BLOCK, describe_mismatch

_DTYPES = (
    *("bool", "uint8", "uint16", "int8", "int16", "int32", "int64"),
    *("float16", "float32", "float64"),
)
_ARRAYS = (np.ndarray, np.generic)


@dataclass(frozen=True)
class RtolRule:
    prec: float
    prec16: float
    auto_trans_dtype: bool

    def complaint(self, x: Any, y: Any) -> str | None:
        """Why ``x`` and ``y`` fail the rule, or None if they pass."""
        if _is_sequence(x) and _is_sequence(y):
            for position, pair in enumerate(zip(x, y, strict=False)):
                if found := self.complaint(*pair):
                    return f"{found} (in item {position})"
            return None
        if _is_sequence(x) and isinstance(y, torch.Tensor):
            x = torch.as_tensor(x, dtype=y.dtype)
        elif _is_sequence(y) and isinstance(x, torch.Tensor):
            y = torch.as_tensor(y, dtype=x.dtype)
        elif isinstance(x, Number) and isinstance(y, Number):
            x, y = np.asarray(x), np.asarray(y)

        if isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor):
            x, y = x.detach().cpu(), y.detach().cpu()
            if self.auto_trans_dtype:
                x = x.to(y.dtype)
        elif not (isinstance(x, _ARRAYS) and isinstance(y, _ARRAYS)):
            return f"dtype error: cannot compare {type(x).__name__} with {type(y).__name__}"
        return self._compare(x, y)

    def _compare(self, x: Any, y: Any) -> str | None:
        """Compare two CPU tensors, or two arrays."""
        if x.shape != y.shape:
            return f"shape error: {tuple(x.shape)} against {tuple(y.shape)}"
        if x.dtype != y.dtype:
            return f"dtype error: {x.dtype} against {y.dtype}"
        if x.dtype is torch.bfloat16:
            return _result_error(
                describe_mismatch(
                    x, y, lambda a, b: ~torch.isclose(a, b, rtol=self.prec16, atol=self.prec16)
                )
            )
        if str(x.dtype).removeprefix("torch.") not in _DTYPES:
            return f"dtype error: required dtype in {[*_DTYPES, 'bfloat16']}, got {x.dtype}"
        if isinstance(x, torch.Tensor):
            x, y = x.numpy(force=True), y.numpy(force=True)
        x, y = np.asarray(x), np.asarray(y)
        if x.dtype == np.bool_:
            return _result_error(describe_mismatch(_tensor(x), _tensor(y), torch.ne))
        if x.dtype == np.float16:
            return _Bounds(self.prec16, floor=6e-8).complaint(x, y)
        return _Bounds(self.prec, floor=1e-9).complaint(x, y)


@dataclass(frozen=True)
class _Bounds:
    """One figure is the absolute bound, the relative bound and the share that may miss them."""

    tolerance: float
    floor: float  # keeps the relative error's denominator off zero

    def complaint(self, x: np.ndarray, y: np.ndarray) -> str | None:
        absolute = relative = 0
        blocks: Any = np.nditer(
            (x, y), flags=["external_loop", "buffered", "zerosize_ok"], buffersize=BLOCK
        )
        for a, b in blocks:
            unequal = np.flatnonzero(a != b)
            a, b = a[unequal], b[unequal]
            if (np.isnan(a) != np.isnan(b)).any():
                lone = describe_mismatch(_tensor(x), _tensor(y), lambda p, q: p.isnan() ^ q.isnan())
                return f"result error: NaN on one side only: {lone}"
            misses_absolute, misses_relative = self._misses(a, b)
            absolute += int(np.count_nonzero(misses_absolute))
            relative += int(np.count_nonzero(misses_relative))
        allowed = x.size * self.tolerance
        if absolute <= allowed or relative <= allowed:
            return None
        return (
            f"result error: {self._describe(_tensor(x), _tensor(y))}. {absolute} miss the absolute "
            f"and {relative} the relative bound of {self.tolerance}; {int(allowed)} may"
        )

    def _misses(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Masks for both bounds. A pair of NaNs misses the relative bound only."""
        with np.errstate(all="ignore"):
            gap = np.abs(b - a)
            share = gap / (np.maximum(np.abs(a), np.abs(b)) + self.floor)
            return gap > self.tolerance, ~(share <= self.tolerance) & (a != b)

    def _describe(self, x: torch.Tensor, y: torch.Tensor) -> str | None:
        """Describe the elements that miss both bounds or, if none does, the absolute one."""

        def masks(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(np.stack(self._misses(a.numpy(), b.numpy())))

        both = describe_mismatch(x, y, lambda a, b: masks(a, b).all(dim=0))
        return both or describe_mismatch(x, y, lambda a, b: masks(a, b)[0])


def _is_sequence(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _tensor(array: np.ndarray) -> torch.Tensor:
    # A copy, because from_numpy refuses negative strides and warns on read-only arrays.
    return torch.from_numpy(array.copy())


def _result_error(description: str | None) -> str | None:
    return description and f"result error: {description}"
