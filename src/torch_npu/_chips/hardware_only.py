"""The vendor's names that only hardware can serve. They exist, and raise when they are called."""

from typing import Any, NoReturn

REASONS: dict[str, str] = {}  # by full name; docs/differences.md lists them


def hardware_only(name: str, reason: str) -> Any:
    """Makes the function, method or class that stands for `name`.

    Args:
        name: in full, as a program writes it: "torch_npu.npu.stress_detect". If its last part
            starts with a capital, the result is a class.
        reason: what it needs of the hardware, as a sentence: "It stresses the chip's cores."
    """
    REASONS[name] = reason
    module, _, short = name.rpartition(".")

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"{name} needs Ascend hardware. {reason}")

    made: Any = type(short, (), {"__init__": refuse}) if short.lstrip("_")[0].isupper() else refuse
    made.__name__ = made.__qualname__ = short
    made.__module__ = module
    made.__doc__ = f"Needs Ascend hardware, so it raises NotImplementedError. {reason}"
    made._hardware_only = reason
    return made
