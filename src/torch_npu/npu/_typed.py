"""The legacy typed tensors and storages, such as `torch.npu.FloatTensor`."""

from typing import Any

import torch
from torch.storage import _LegacyStorage


class _TensorType(type):
    """Like `torch.FloatTensor`, a type with no instances of its own: it makes plain tensors."""

    dtype: torch.dtype
    layout = torch.strided
    is_npu, is_cuda, is_sparse = True, False, False

    def __call__(cls, *args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.empty(0, dtype=cls.dtype, device="npu").new(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return (
            isinstance(instance, torch.Tensor)
            and instance.device.type == "npu"
            and (instance.dtype, instance.layout) == (cls.dtype, cls.layout)
        )

    @property
    def __name__(cls) -> str:  # type: ignore[override]
        return cls.__qualname__


def _typed(kind: str, dtype: torch.dtype) -> tuple[Any, Any]:
    # `Tensor.type` reads the name that the type was created with, and storages read the module.
    common = {"__module__": "torch.npu", "dtype": dtype}
    tensor = _TensorType(f"torch.npu.{kind}Tensor", (), common | {"__qualname__": f"{kind}Tensor"})
    return tensor, type(f"{kind}Storage", (_LegacyStorage,), common | {"_dtype": dtype})


BFloat16Tensor, BFloat16Storage = _typed("BFloat16", torch.bfloat16)
BoolTensor, BoolStorage = _typed("Bool", torch.bool)
ByteTensor, ByteStorage = _typed("Byte", torch.uint8)
CharTensor, CharStorage = _typed("Char", torch.int8)
DoubleTensor, DoubleStorage = _typed("Double", torch.float64)
FloatTensor, FloatStorage = _typed("Float", torch.float32)
HalfTensor, HalfStorage = _typed("Half", torch.float16)
IntTensor, IntStorage = _typed("Int", torch.int32)
LongTensor, LongStorage = _typed("Long", torch.int64)
ShortTensor, ShortStorage = _typed("Short", torch.int16)
