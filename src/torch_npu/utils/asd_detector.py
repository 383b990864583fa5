"""The first version of the vendor's detection of silent faults.

CANN has since taken that job over, and with the release that we emulate, the vendor's two functions
return at once too.
"""

from torch import Tensor


def set_asd_loss_scale(loss_scale: float = 1.0) -> None:
    """Has no effect."""


def register_asd_hook(x: Tensor | None, weight: Tensor) -> None:
    """Has no effect."""
