"""2-D max pooling with small windows, which ATen's CPU kernel does not vectorise."""

import itertools
import math

import torch

from torch_npu._kernels.copy import same
from torch_npu._kernels.geometry import Operand, dense_strides
from torch_npu._kernels.plan import Plan, Results
from torch_npu._kernels.tracing import Value, where
from torch_npu._ops.planning import plans, share_a_float_type

_SMALLEST = 1 << 16  # elements
_WINDOWS = (2, 3)
_NARROWEST_RESULT = 8


def _largest(top: Value, left: Value, *taps_and_offsets: Value) -> tuple[Value, Value]:
    """As in ATen, the first of equals wins, and the last NaN."""
    best, index = taps_and_offsets[0].like(-math.inf), top.at_least(0) + left.at_least(0)
    for tap, offset in zip(taps_and_offsets[::2], taps_and_offsets[1::2], strict=True):
        stays = where(best.equals(best), tap <= best, tap.equals(tap))
        best, index = where(stays, best, tap), where(stays, index, top + left + offset)
    return best, index.to_int64()


def _padded(plan: Plan, x: Operand, padding: list[int]) -> Operand:
    if not any(padding):
        return x
    size = [n + 2 * pad for n, pad in zip(x.sizes[2:], padding, strict=True)]
    whole = plan.empty((*x.sizes[:2], *size), x.dtype)
    plan.map(same, [plan.scalar(-math.inf, x.dtype)], [whole])
    plan.map(same, [x], [whole.view(x.sizes, whole.strides, padding[0] * size[1] + padding[1])])
    return whole


@plans("max_pool2d_with_indices", smallest=_SMALLEST)
def _plan(
    plan: Plan, x: Operand, window: list[int], stride: list[int], padding: list[int],
    dilation: list[int], ceil_mode: bool,
) -> Results:  # fmt: skip
    stride = stride or window
    if not (
        not (plan.on_gpu or ceil_mode)
        and share_a_float_type(x)
        and (len(x.sizes), x.strides) == (4, dense_strides(x.sizes))
        and math.prod(x.sizes[2:]) < 1 << 30
        and len(window) == len(stride) == len(padding) == 2
        and dilation == [1, 1]
        and all(taps in _WINDOWS for taps in window)
        and min(stride) > 0
        and all(pad in (0, 1) for pad in padding)
    ):
        return None
    axes = zip(x.sizes[2:], window, stride, padding, strict=True)
    tops, lefts = (range(-pad, n + pad - taps + 1, step) for n, taps, step, pad in axes)
    if not tops or len(lefts) < _NARROWEST_RESULT:
        return None
    shape, width = (*x.sizes[:2], len(tops), len(lefts)), x.sizes[3]
    padded = _padded(plan, x, padding)
    row = padded.strides[2]
    steps = (*padded.strides[:2], row * stride[0], stride[1])
    inputs = [
        plan.constant([top * width for top in tops], torch.int32).unsqueeze(1),
        plan.constant(lefts, torch.int32),
    ]
    for down, right in itertools.product(*map(range, window)):
        inputs.append(padded.view(shape, steps, down * row + right))
        inputs.append(plan.scalar(down * width + right, torch.int32))
    results = plan.empty(shape, x.dtype), plan.empty(shape, torch.int64)
    plan.map(_largest, inputs, results)
    return results
