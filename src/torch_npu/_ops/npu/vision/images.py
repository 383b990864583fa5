"""Image preprocessing, for batches of shape (N, C, H, W)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, checks, operator, wide

_NORMALIZE = "float[]? mean, float[]? variance, int dtype=0"
_PIXELS = (torch.uint8, *checks.OLDER_FLOATS)
Floats = Sequence[float] | None


@operator("img_to_tensor(Tensor self) -> Tensor", ALL_CHIPS)
def to_unit_range(x: Tensor) -> Tensor:
    """Turns bytes into values from 0 to 1.

        y = self / 255

    Args:
        self: uint8.

    Returns:
        y, in float32.

    Evidence: op-plugin's ImgToTensorKernelNpu.cpp.
    """
    checks.limit_dtype([torch.uint8], self=x)
    return x.float() / 255


def _normalised(x: Tensor, mean: Floats, deviation: Floats, dtype: int) -> Tensor:
    """The vendor's `variance` is a standard deviation."""
    checks.require_shape("self", x, (None, 3, None, None))
    checks.require(
        len(mean or ()) == len(deviation or ()) == 3, "mean and variance need 3 entries."
    )
    checks.require_choice("dtype", dtype, (0, 1))
    x = wide(x)
    return (x - x.new_tensor(mean)[:, None, None]) / x.new_tensor(deviation)[:, None, None]


@operator(f"image_normalize(Tensor self, {_NORMALIZE}) -> Tensor", ALL_CHIPS)
def normalize(x: Tensor, mean: Floats, deviation: Floats, dtype: int) -> Tensor:
    """Standardises each channel of a batch of images.

        y = (self - mean) / variance

    Args:
        self: (batch, 3, height, width), in uint8, float16 or float32.
        mean, variance: 3 values each. Despite its name, `variance` is a standard deviation.
        dtype: 0 gives float32, and 1 float16.

    Returns:
        y.

    Differences: the vendor gives no formula, so this one is a guess from torchvision's.

    Evidence: op-plugin's ImageNormalizeKernelNpu.cpp.
    """
    checks.limit_dtype(_PIXELS, self=x)
    return _normalised(x, mean, deviation, dtype).to(torch.float16 if dtype else torch.float32)


@operator(f"image_normalize_(Tensor(a!) self, {_NORMALIZE}) -> Tensor(a!)", ALL_CHIPS)
def normalize_(x: Tensor, mean: Floats, deviation: Floats, dtype: int) -> Tensor:
    """`image_normalize` in place.

        self = (self - mean) / variance

    Args:
        self: (batch, 3, height, width), in float16 or float32.
        mean, variance: as for `image_normalize`.
        dtype: 0 or 1; `self` keeps its own.

    Returns:
        self.

    Evidence: op-plugin's ImageNormalizeKernelNpu.cpp.
    """
    checks.require(x.is_floating_point(), f"self has dtype {x.dtype}, but it must be floating.")
    checks.limit_dtype(checks.OLDER_FLOATS, self=x)
    return x.copy_(_normalised(x, mean, deviation, dtype))
