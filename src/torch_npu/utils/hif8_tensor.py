"""Tensors stored in HiFloat8, the 8-bit type whose precision tapers away from 1.

A byte holds a sign, a prefix that gives the exponent's width, the exponent as a sign and a
magnitude whose leading 1 is left out, and a mantissa in the remaining bits. The prefix 0000 stands
for the powers of two from 2**-22 to 2**-16 instead. There is one zero, and its negative is NaN.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from torch_npu._chips import rules

_EXPONENT_WIDTHS = {"11": 4, "10": 3, "01": 2, "001": 1, "0001": 0}
_SIGN, _INFINITY = 0x80, 0x6F
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_aten = torch.ops.aten


def _magnitude(code: int) -> float:
    bits = f"{code:07b}"
    for prefix, width in _EXPONENT_WIDTHS.items():
        if bits.startswith(prefix):
            exponent, mantissa = bits[len(prefix) :][:width], bits[len(prefix) + width :]
            power = int("1" + exponent[1:], 2) * (-1) ** int(exponent[0]) if width else 0
            return math.ldexp(int("1" + mantissa, 2), power - len(mantissa))
    return 2.0 ** (code - 23) if code else 0.0


@functools.cache
def _tables() -> tuple[Tensor, Tensor, Tensor]:
    """Each byte's value, the codes by rising magnitude, and the midpoints between those."""
    sizes = torch.tensor(list(map(_magnitude, range(_SIGN))), dtype=torch.float32, device="cpu")
    rising, codes = sizes.sort()
    sizes[_INFINITY] = math.inf
    values = torch.cat([sizes, -sizes])
    values[_SIGN] = math.nan
    return values, codes.to(torch.uint8), (rising[:-1] + rising[1:]) / 2


def _limit_chip() -> None:
    """Evidence: Ascend/pytorch's CopyKernelOpApi.cpp, on the dtypes that aclnnCast refuses."""
    rules.limit(False, "A cast to or from hifloat8 needs an Ascend 950.", op="HiFloat8Tensor")


def _encode(tensor: Tensor) -> Tensor:
    """To the nearest value, with ties away from zero."""
    _limit_chip()
    _, codes, midpoints = _tables()
    x = tensor.cpu().float().contiguous()
    code = codes[torch.bucketize(x.abs(), midpoints, right=True)]
    code = torch.where((x < 0) & (code != 0), code | _SIGN, code)
    return code.masked_fill(x.isnan(), _SIGN).to(tensor.device)


def _decode(data: Tensor, dtype: torch.dtype) -> Tensor:
    _limit_chip()
    return _tables()[0][data.cpu().view(torch.uint8).long()].to(data.device, dtype)


class _Cast(torch.autograd.Function):
    """Into HiFloat8 without a dtype, and out of it with one. Gradients pass straight through."""

    @staticmethod
    def forward(ctx: Any, tensor: Any, dtype: torch.dtype | None) -> Tensor:
        if dtype:
            return _decode(tensor._data, dtype)
        nominal = tensor.dtype if tensor.dtype in _FLOATS else torch.float32
        return HiFloat8Tensor(data=_encode(tensor), dtype=nominal)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class HiFloat8Tensor(Tensor):
    """Holds a byte for each element, and acts as a tensor of `dtype`.

    Views and clones stay in HiFloat8, and so does whatever is written into one. Every other
    operator returns a plain tensor.
    """

    _data: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, *, data: Tensor, dtype: torch.dtype = torch.float32) -> "HiFloat8Tensor":
        if data.itemsize != 1 or data.requires_grad:
            raise ValueError(f"data is {data.dtype}, but must be 8-bit and need no gradient.")
        data = data if data.device.type == "npu" else data.to("npu")
        self = Tensor._make_wrapper_subclass(
            cls, data.shape, data.stride(), data.storage_offset(), dtype=dtype, device=data.device
        )
        self._data = data
        return self

    @classmethod
    def make_like(cls, tensor: Tensor, *, data: Tensor, **kwargs: Any) -> "HiFloat8Tensor":
        return cls(data=data, **{"dtype": tensor.dtype} | kwargs)

    @classmethod
    def to_hifloat8(cls, tensor: Tensor) -> "HiFloat8Tensor":
        return _Cast.apply(tensor if tensor.device.type == "npu" else tensor.to("npu"), None)

    def from_hifloat8(self, dtype: torch.dtype | None = None) -> Tensor:
        return _Cast.apply(self, dtype or self.dtype)

    def to_dtype(self, dtype: torch.dtype) -> "HiFloat8Tensor":
        """The same bytes, acting as another dtype."""
        return self.make_like(self, data=self._data, dtype=dtype)

    def float(self) -> Tensor:
        return self.from_hifloat8(torch.float32)

    def half(self) -> Tensor:
        return self.from_hifloat8(torch.float16)

    def bfloat16(self) -> Tensor:
        return self.from_hifloat8(torch.bfloat16)

    def cpu(self) -> Tensor:  # type: ignore[override]
        return self.from_hifloat8().cpu()

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, tensor: Tensor) -> None:
        with torch.no_grad():
            self.copy_(tensor)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"HiFloat8Tensor(data={_decode(self._data, self.dtype)})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return functools.partial(HiFloat8Tensor, data=self._data, dtype=self.dtype), ()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        moves_bytes = func.is_view or func in (_aten.clone.default, _aten._unsafe_view.default)
        if moves_bytes and func is not _aten.view.dtype:
            moved = func(args[0]._data, *args[1:], **kwargs)
            return pytree.tree_map_only(Tensor, lambda x: cls.make_like(args[0], data=x), moved)
        plain, keywords = pytree.tree_map_only(
            cls, lambda x: _decode(x._data, x.dtype), (args, kwargs)
        )
        result = func(*plain, **keywords)
        for i, argument in enumerate(func._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                pair = (args[i], plain[i]) if i < len(args) else (
                    kwargs.get(argument.name), keywords.get(argument.name)
                )  # fmt: skip
                for target, written in zip(*map(pytree.tree_leaves, pair), strict=True):
                    if isinstance(target, cls):
                        target._data.copy_(_encode(written))
                        result = target if result is written else result
        return result
