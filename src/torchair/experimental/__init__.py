"""What the vendor has not yet declared stable."""

from torchair.experimental import inference

__all__ = ["inference"]
