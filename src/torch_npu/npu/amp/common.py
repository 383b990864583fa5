"""What the vendor's mixed-precision code asks before it starts."""

from torch_npu.npu._state import is_available


def amp_definitely_not_available() -> bool:
    return not is_available()
