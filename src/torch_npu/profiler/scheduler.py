"""Which steps a profile records."""

import warnings
from dataclasses import asdict, dataclass

from torch.profiler import ProfilerAction
from torch.profiler.profiler import schedule

__all__ = ["ProfilerAction", "Schedule"]


@dataclass(eq=False)
class Schedule:
    """PyTorch's schedule, with the vendor's order of arguments. A bad one gives a warning."""

    wait: int
    active: int
    warmup: int = 0
    repeat: int = 0
    skip_first: int = 0
    skip_first_wait: int = 0

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            least = int(name == "active")
            if not isinstance(value, int) or (value < least and name != "skip_first_wait"):
                warnings.warn(f"Invalid parameter {name}: {value!r} becomes {least}.", stacklevel=3)
                setattr(self, name, least)
        self._action = schedule(**asdict(self))

    def __call__(self, step: int) -> ProfilerAction:
        if step < 0:
            raise ValueError(f"step is {step}, but it must not be negative.")
        return self._action(step)
