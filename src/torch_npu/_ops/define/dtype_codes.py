"""Dtypes as the vendor's schemas take them: an `int` that is PyTorch's number, or CANN's plus 256.

The second kind are public, as `torch_npu.int4` and so on.
"""

from collections.abc import Collection

import torch

from torch_npu._ops.define import checks

# Stands for signed 4-bit integers, as it does for the vendor. No tensor has this dtype.
INT4 = torch.quint4x2

_CANN_NUMBERS = {
    "float32": 0, "float16": 1, "int8": 2, "int32": 3, "uint8": 4, "int16": 6, "uint16": 7,
    "uint32": 8, "int64": 9, "uint64": 10, "float64": 11, "bool": 12, "string": 13,
    "complex64": 16, "complex128": 17, "bfloat16": 27, "int4": 29, "uint1": 30, "complex32": 33,
    "hifloat8": 34, "float8_e5m2": 35, "float8_e4m3fn": 36, "float8_e8m0fnu": 37,
    "float6_e3m2": 38, "float6_e2m3": 39, "float4_e2m1fn_x2": 40, "float4_e1m2fn_x2": 41,
}  # fmt: skip
CODES = {name: 256 + number for name, number in _CANN_NUMBERS.items()}

_TORCH_NAMES = {
    0: "uint8", 1: "int8", 2: "int16", 3: "int32", 4: "int64", 5: "float16", 6: "float32",
    7: "float64", 8: "complex32", 9: "complex64", 10: "complex128", 11: "bool", 12: "qint8",
    13: "quint8", 14: "qint32", 15: "bfloat16", 16: "quint4x2", 23: "float8_e5m2",
    24: "float8_e4m3fn", 27: "uint16", 28: "uint32", 29: "uint64", 44: "float8_e8m0fnu",
    45: "float4_e2m1fn_x2",
}  # fmt: skip
_NAMES = _TORCH_NAMES | {code: name for name, code in CODES.items()}
_SYNONYMS = {"qint8": "int8", "quint8": "uint8", "qint32": "int32", "int4": "quint4x2"}
_ASCEND_950_PREFIXES = ("hifloat8", "float8", "float6_", "float4")


def decode(
    argument: str,
    code: int | torch.dtype | None,
    allowed: Collection[torch.dtype],
    default: torch.dtype | None = None,
) -> torch.dtype:
    """The dtype that an argument names. None gives `default`, or else the first one allowed."""
    if code is None:
        return default or next(iter(allowed))
    name = _NAMES.get(code) if isinstance(code, int) else str(code).removeprefix("torch.")
    if name and name.startswith(_ASCEND_950_PREFIXES):
        checks.absent(f"{argument}={name}, which needs an Ascend 950,")
    dtype = getattr(torch, _SYNONYMS.get(name, name), name) if name else code
    checks.require_choice(argument, dtype, allowed)
    assert isinstance(dtype, torch.dtype)
    return dtype


def refuse_overrides(**arguments: object) -> None:
    """Arguments such as `x_dtype` say that bytes hold one of the Ascend 950's types."""
    for name, value in arguments.items():
        if value is not None:
            checks.absent(f"{name}, which is for the Ascend 950's types,")
