"""A random change of colour, as one affine map of each pixel."""

import math
import random
from typing import Any

import numpy as np
from torch import nn

_RGB_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_WHITE = 255


class FusedColorJitter(nn.Module):
    """Takes a PIL image, or an (h, w, c) array of values up to 255, and returns the same kind."""

    def __init__(
        self, brightness: float = 0, contrast: float = 0, saturation: float = 0, hue: float = 0
    ) -> None:
        super().__init__()
        if min(brightness, contrast, saturation, hue) < 0:
            raise ValueError("brightness, contrast, saturation and hue must not be negative.")
        self.brightness, self.contrast, self.saturation = brightness, contrast, saturation
        self.hue = hue

    def forward(self, img: Any) -> Any:
        if not isinstance(img, np.ndarray):
            from PIL import Image

            return Image.fromarray(self.forward(np.asarray(img.convert("RGB"))))
        if img.ndim != 3 or img.shape[2] not in (1, 3, 4):
            raise ValueError(f"The image is {img.shape}, but it must be (h, w, 1, 3 or 4).")
        angle = math.radians(random.uniform(-self.hue, self.hue) * _WHITE)
        saturation, contrast, brightness = (
            random.uniform(max(1 - spread, 0), 1 + spread)
            for spread in (self.saturation, self.contrast, self.brightness)
        )
        cos, sin = saturation * math.cos(angle), saturation * math.sin(angle)
        turn = np.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]])
        matrix = np.linalg.solve(_RGB_TO_YIQ, turn @ _RGB_TO_YIQ)
        pixels = np.broadcast_to(img[..., :3], (*img.shape[:2], 3)) @ matrix.T
        pixels = ((pixels * contrast + (1 - contrast) * _WHITE / 2) * brightness).clip(0, _WHITE)
        return (pixels if img.dtype.kind == "f" else pixels.round()).astype(img.dtype)
