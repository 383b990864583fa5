"""Pooling of regions of interest.

Each pooling is separable: a region's result is `rows @ image @ columns.T`, for two small matrices
of weights. The backward operators apply the same matrices the other way.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, checks, operator, wide
from torch_npu._ops.define.gradients import Call, Gradient


class _Region(NamedTuple):
    number: int
    window: tuple[int, slice, slice, slice]  # the part of the batch that has any weight
    rows: Tensor
    columns: Tensor


def _regions(
    images: Tensor, starts: Tensor, lengths: Tensor, shape: Sequence[int], bins: Sequence[int],
    weigh: Callable[[Tensor, Tensor, int, int], Tensor],
) -> Iterator[_Region]:  # fmt: skip
    """Those that cover any pixel, cut down to what they cover. Starts and lengths are (x, y)."""
    for number, image in enumerate(images.tolist() if checks.has_values(images) else []):
        rows, columns = map(weigh, starts[number].flip(0), lengths[number].flip(0), bins, shape[2:])
        down, across = (matrix.any(0).nonzero().flatten().tolist() for matrix in (rows, columns))
        if down and across:
            checks.require(
                0 <= image < shape[0], f"rois names image {image:g}, but the batch has {shape[0]}."
            )
            y, x = slice(down[0], down[-1] + 1), slice(across[0], across[-1] + 1)
            yield _Region(number, (int(image), slice(None), y, x), rows[:, y], columns[:, x])


def _sampling_weights(start: Tensor, length: Tensor, bins: int, size: int, samples: int) -> Tensor:
    """(bins, size): the mean of linear interpolations at evenly spaced places in each bin."""
    samples = samples if samples > 0 else max(int((length / bins).ceil()), 0)
    steps = torch.arange(bins * samples, dtype=start.dtype, device=start.device) + 0.5
    places = (start + steps * length / (bins * samples)).reshape(bins, samples, 1)
    distances = (places.clamp(0, size - 1) - torch.arange(size, device=start.device)).abs()
    weights = (1 - distances).clamp(min=0) * ((places >= -1) & (places <= size))
    return weights.sum(1) / max(samples, 1)


def _aligned_regions(
    rois: Tensor, shape: Sequence[int], bins: Sequence[int], scale: float, samples: int, mode: int
) -> Iterator[_Region]:
    checks.require_shape("rois", rois, (None, 5))
    checks.require_choice("roi_end_mode", mode, range(4))
    checks.require(min(bins) > 0, "pooled_height and pooled_width must be positive.")
    checks.limit_dtype(checks.OLDER_FLOATS, rois=rois)
    start, end = rois.double()[:, 1:].chunk(2, dim=1)
    start, length = start * scale, (end + (mode == 1) - start) * scale
    start, length = (start - 0.5, length) if mode >= 2 else (start, length.clamp(min=1))
    weigh = functools.partial(_sampling_weights, samples=samples)
    return _regions(rois[:, 0], start, length, shape, bins, weigh)


@operator(
    "npu_roi_align(Tensor self, Tensor rois, float spatial_scale, int pooled_height, "
    "int pooled_width, int sample_num, int roi_end_mode) -> Tensor",
    ALL_CHIPS,
)
def roi_align(
    x: Tensor, rois: Tensor, scale: float, height: int, width: int, samples: int, mode: int
) -> Tensor:
    """Pools each region to a grid of bins, by bilinear sampling.

        y[r, c, i, j] = mean(bilinear(self[image of r, c], place) for places in bin (i, j) of r)

    It has no gradient, as on the chip: call `npu_roi_alignbk` yourself.

    Args:
        self: (batch, channels, height, width), in float16 or float32.
        rois: rows of (image, x1, y1, x2, y2), in float16 or float32.
        spatial_scale: turns those coordinates into pixels of `self`.
        pooled_height, pooled_width: the grid's size.
        sample_num: the samples along each side of a bin, or 0 for about one to a pixel.
        roi_end_mode: 0 takes the corners as they are, and 1 includes the last pixel. 2 and 3 shift
            by half a pixel, and allow regions smaller than one.

    Returns:
        y, in float16 if `rois` is, and otherwise like `self`.

    Differences: modes 2 and 3 are guesses. An image number out of range is undefined on the chip,
    and an error here.

    Evidence: op-plugin's torch_npu-npu_roi_align.md (beta) and RoiAlignKernelNpu.cpp.
    """
    checks.require_rank("self", x, 4)
    checks.limit_dtype(checks.OLDER_FLOATS, self=x)
    regions = _aligned_regions(rois, x.shape, (height, width), scale, samples, mode)
    features = wide(x)
    pooled = features.new_zeros(rois.shape[0], x.shape[1], height, width)
    for number, window, rows, columns in regions:
        pooled[number] = rows.to(pooled) @ features[window] @ columns.to(pooled).T
    return pooled.to(torch.float16 if rois.dtype == torch.float16 else x.dtype)


@operator(
    "npu_roi_alignbk(Tensor self, Tensor rois, int[] xdiff_shape, int pooled_width, "
    "int pooled_height, float spatial_scale, int sample_num, int? roi_end_mode=None) -> Tensor",
    ALL_CHIPS,
)
def roi_align_backward(
    grad: Tensor, rois: Tensor, shape: Sequence[int], width: int, height: int, scale: float,
    samples: int, mode: int | None,
) -> Tensor:  # fmt: skip
    """The gradient of `npu_roi_align`.

        dx = each bin's gradient, spread over its pixels by the forward call's weights

    Args:
        self: the pooled result's gradient.
        xdiff_shape: the forward input's shape.
        rois, spatial_scale, sample_num: as in the forward call.
        pooled_width, pooled_height: likewise, but here the width comes first.
        roi_end_mode: likewise; None means 1.

    Returns:
        dx.

    Evidence: op-plugin's RoiAlignBackwardKernelNpu.cpp.
    """
    checks.require(len(shape) == 4, f"xdiff_shape is {shape}, but it needs 4 entries.")
    mode = 1 if mode is None else mode
    regions = _aligned_regions(rois, shape, (height, width), scale, samples, mode)
    checks.require_shape("self", grad, (rois.shape[0], shape[1], height, width))
    checks.limit_dtype(checks.OLDER_FLOATS, self=grad)
    pooled = wide(grad)
    features = pooled.new_zeros(shape)
    for number, window, rows, columns in regions:
        features[window] += rows.to(pooled).T @ pooled[number] @ columns.to(pooled)
    return features.to(grad.dtype)


def _averaging_weights(start: Tensor, length: Tensor, bins: int, size: int) -> Tensor:
    """(bins, size): the mean of the pixels that each bin touches."""
    edges = start + torch.arange(bins + 1, device=start.device)[:, None] * (length / bins)
    pixels = torch.arange(size, device=start.device)
    inside = ((pixels >= edges[:-1].floor()) & (pixels < edges[1:].ceil())).double()
    return inside / inside.sum(1, keepdim=True).clamp(min=1)


def _sensitive_regions(
    rois: Tensor, shape: Sequence[int], scale: float, bins: int, channels: int
) -> Iterator[_Region]:
    checks.require_shape("rois", rois, (shape[0], 5, None))
    checks.require(bins > 0 and channels > 0, "group_size and output_dim must be positive.")
    checks.limit_range("group_size", bins, 1, 127)
    rows = wide(rois).mT.flatten(0, 1)
    start, end = (rows[:, 1:] + 0.5).floor().chunk(2, dim=1)
    start, end = start * scale, (end + 1) * scale
    length = (end - start).clamp(min=0.1)
    return _regions(rows[:, 0], start, length, shape, (bins, bins), _averaging_weights)


def _gradient(call: Call, grad: Tensor) -> dict[str, Tensor]:
    options = call.spatial_scale, call.group_size, call.output_dim, call.self.shape[2:]
    return {"self": torch.ops.npu.npu_ps_roi_pooling_backward(grad, call.rois, *options)}


@operator(
    "npu_ps_roi_pooling(Tensor self, Tensor rois, float spatial_scale, int group_size, "
    "int output_dim) -> Tensor",
    ALL_CHIPS,
    gradient=Gradient(_gradient),
)
def ps_roi_pooling(x: Tensor, rois: Tensor, scale: float, bins: int, channels: int) -> Tensor:
    """Position-sensitive pooling: every bin of a region averages a channel of its own.

        y[r, c, i, j] = mean(self[image of r, (c * group_size + i) * group_size + j, bin (i, j)])

    Args:
        self: (batch, output_dim * group_size ** 2, height, width), in float16 or float32.
        rois: (batch, 5, n) in the same dtype, with columns of (image, x1, y1, x2, y2). The corners
            are rounded, and include the last pixel.
        spatial_scale: turns those coordinates into pixels of `self`.
        group_size: the bins along each side, from 1 to 127.
        output_dim: the result's channels.

    Returns:
        y, of shape (batch * n, output_dim, group_size, group_size).

    Differences: an image number out of range is undefined on the chip, and an error here.

    Evidence: op-plugin's torch_npu-npu_ps_roi_pooling.md (beta).
    """
    checks.require_shape("self", x, (None, channels * bins * bins, None, None))
    checks.limit_same_dtype(checks.OLDER_FLOATS, self=x, rois=rois)
    regions = _sensitive_regions(rois, x.shape, scale, bins, channels)
    features = wide(x)
    pooled = features.new_zeros(rois.shape[0] * rois.shape[2], channels, bins, bins)
    for number, window, rows, columns in regions:
        maps = features[window].unflatten(0, (channels, bins, bins))
        pooled[number] = torch.einsum("cijhw,ih,jw->cij", maps, rows.to(maps), columns.to(maps))
    return pooled.to(x.dtype)


@operator(
    "npu_ps_roi_pooling_backward(Tensor output_grad, Tensor rois, float spatial_scale, "
    "int group_size, int output_dim, SymInt[] input_size) -> Tensor",
    ALL_CHIPS,
)
def ps_roi_pooling_backward(
    grad: Tensor, rois: Tensor, scale: float, bins: int, channels: int, size: Sequence[int]
) -> Tensor:
    """The gradient of `npu_ps_roi_pooling`.

        dx = each bin's gradient, shared equally among its pixels

    Args:
        output_grad: the pooled result's gradient.
        rois, spatial_scale, group_size, output_dim: as in the forward call.
        input_size: its input's [height, width].

    Returns:
        dx.

    Evidence: op-plugin's torch_npu-npu_ps_roi_pooling.md (beta).
    """
    checks.require(len(size) == 2, "input_size must be [height, width].")
    checks.require_rank("rois", rois, 3)
    checks.require_shape("output_grad", grad, (rois.shape[0] * rois.shape[2], channels, bins, bins))
    pooled = wide(grad)
    features = pooled.new_zeros(rois.shape[0], channels * bins * bins, *size)
    for i, window, rows, columns in _sensitive_regions(rois, features.shape, scale, bins, channels):
        maps = torch.einsum("cij,ih,jw->cijhw", pooled[i], rows.to(pooled), columns.to(pooled))
        features[window] += maps.flatten(0, 2)
    return features.to(grad.dtype)
