import itertools
import math

import pytest
import torch

import torch_npu
from ops.harness import check

ROIS = [[0, 1.5, 2, 11, 9.25], [1, -6, -3, 20, 16], [1, 4, 4, 4.5, 5], [0, 40, 40, 44, 44]]


def interpolate(image, y, x):
    height, width = image.shape[1:]
    if not (-1 <= y <= height and -1 <= x <= width):
        return 0
    y, x = min(max(y, 0), height - 1), min(max(x, 0), width - 1)
    top, left = int(y), int(x)
    row = image[:, top].lerp(image[:, min(top + 1, height - 1)], y - top)
    return row[:, left].lerp(row[:, min(left + 1, width - 1)], x - left)


def roi_align(x, rois, scale, height, width, samples, mode):
    pooled = x.new_zeros(len(rois), x.shape[1], height, width)
    for n, (image, x1, y1, x2, y2) in enumerate(rois.tolist()):
        if mode == 1:
            x2, y2 = x2 + 1, y2 + 1
        x1, y1, x2, y2 = (c * scale - (0.5 if mode > 1 else 0) for c in (x1, y1, x2, y2))
        least = 0 if mode > 1 else 1
        tall, wide = max(y2 - y1, least) / height, max(x2 - x1, least) / width
        down, across = samples or math.ceil(tall), samples or math.ceil(wide)
        for i, j, a, b in itertools.product(*map(range, (height, width, down, across))):
            place = y1 + (i + (a + 0.5) / down) * tall, x1 + (j + (b + 0.5) / across) * wide
            pooled[n, :, i, j] += interpolate(x[int(image)], *place) / (down * across)
    return pooled


@pytest.mark.parametrize(("samples", "mode"), [(2, 0), (0, 1), (1, 2), (0, 3)])
def test_roi_align(samples, mode):
    def backward(grad, rois, shape, width, height, scale, *options):
        x = grad.new_zeros(shape, requires_grad=True)
        return torch.autograd.grad(roi_align(x, rois, scale, height, width, *options), x, grad)

    dtype = torch.float16 if mode == 2 else torch.float32
    x, rois = torch.randn(2, 3, 6, 7, dtype=dtype), torch.tensor(ROIS, dtype=dtype)
    check(torch_npu.npu_roi_align, roi_align, x, rois, 0.5, 2, 3, samples, mode, opcheck=mode == 0)
    args = torch.randn(4, 3, 2, 3, dtype=dtype), rois, list(x.shape), 3, 2, 0.5, samples, mode
    check(torch_npu.npu_roi_alignbk, backward, *args, opcheck=mode == 0)


def test_a_region_must_name_an_image():
    x, rois = torch.ones(1, 3, 6, 7).npu(), torch.tensor(ROIS).npu()
    with pytest.raises(RuntimeError, match="rois names image 1, but the batch has 1"):
        torch_npu.npu_roi_align(x, rois, 0.5, 2, 2, 2, 0)


def ps_roi_pooling(x, rois, scale, bins, channels):
    def span(low, high, i):
        low, high = math.floor(low + 0.5) * scale, (math.floor(high + 0.5) + 1) * scale
        step = max(high - low, 0.1) / bins
        return slice(max(math.floor(low + i * step), 0), math.ceil(low + (i + 1) * step))

    rois = rois.permute(0, 2, 1).reshape(-1, 5).tolist()
    pooled = x.new_zeros(len(rois), channels, bins, bins)
    for n, c, i, j in itertools.product(*map(range, pooled.shape)):
        image, x1, y1, x2, y2 = rois[n]
        pixels = x[int(image), (c * bins + i) * bins + j, span(y1, y2, i), span(x1, x2, j)]
        pooled[n, c, i, j] = pixels.sum() / max(pixels.numel(), 1)
    return pooled


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_ps_roi_pooling(dtype):
    x = torch.randn(2, 12, 6, 7, dtype=dtype, requires_grad=True)
    rois = torch.tensor(ROIS, dtype=dtype).reshape(2, 2, 5).mT
    once = dtype == torch.float32
    check(torch_npu.npu_ps_roi_pooling, ps_roi_pooling, x, rois, 0.5, 2, 3, opcheck=once)
