"""The vendor's operators that we lack. Their names exist, as they do on every chip, and raise."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn


@functools.cache
def vendor_operators() -> dict[str, list[str]]:
    """Every public operator's name in `torch_npu`, by the hardware that it needs."""
    text = Path(__file__).with_name("vendor_operators.txt").read_text()
    _, *parts = re.split(r"\[(.+)\]", text)
    return {title: names.split() for title, names in zip(parts[::2], parts[1::2], strict=True)}


def stand_in(name: str) -> Callable[..., NoReturn] | None:
    """None if the vendor has no such operator either."""
    if not any(name in names for names in vendor_operators().values()):
        return None

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"torch_npu.{name} is not implemented in torch-npu-emulator.")

    return refuse
