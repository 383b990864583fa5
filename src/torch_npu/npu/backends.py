"""`torch.npu.backends`."""

import warnings

from torch_npu.npu._backends import *  # noqa: F403

_LARGEST_CACHE = 99


class _FFTPlanCache:
    """The engine's transforms keep no plans here, so the limit binds nothing."""

    __slots__ = ("_max_size",)

    def __init__(self) -> None:
        self._max_size = 10

    @property
    def size(self) -> int:
        return 0

    @size.setter
    def size(self, _: int) -> None:
        raise RuntimeError("The size of the FFT plan cache is read-only. Set its max_size.")

    @property
    def max_size(self) -> int:
        return self._max_size

    @max_size.setter
    def max_size(self, plans: int) -> None:
        if 1 <= plans <= _LARGEST_CACHE:
            self._max_size = plans
        else:  # the vendor passes over it too
            warnings.warn(f"max_size stays: it must be from 1 to {_LARGEST_CACHE}.", stacklevel=2)

    def clear(self) -> None:
        """It is empty already."""


fft_plan_cache = _FFTPlanCache()
