"""Intersection over union of upright boxes, and the GIoU, DIoU and CIoU losses."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu._chips.quirks import Quirk
from torch_npu._ops.define import ALL_CHIPS, checks, operator, wide
from torch_npu._ops.define.gradients import RECOMPUTED

_EPSILON = 1e-9
_SIDE_EPSILON = 0.01  # npu_iou lengthens each side by this, except in the intersection
_PAIRS = "Tensor self, Tensor gtboxes, bool trans=False"


class Boxes(NamedTuple):
    """Corners, with x and y along the last dimension."""

    low: Tensor
    high: Tensor

    @classmethod
    def from_corners(cls, rows: Tensor) -> "Boxes":
        return cls(rows[..., :2], rows[..., 2:4])

    @classmethod
    def from_centres(cls, rows: Tensor) -> "Boxes":
        centre, half = rows[..., :2], rows[..., 2:4] / 2
        return cls(centre - half, centre + half)

    @property
    def size(self) -> Tensor:
        return self.high - self.low

    @property
    def centre(self) -> Tensor:
        return (self.low + self.high) / 2

    def area(self, margin: float = 0.0) -> Tensor:
        width, height = (self.size + margin).unbind(-1)
        return width * height

    def shared_area(self, other: "Boxes") -> Tensor:
        sides = self.high.minimum(other.high) - self.low.maximum(other.low)
        width, height = sides.clamp(min=0).unbind(-1)
        return width * height

    def hull(self, other: "Boxes") -> "Boxes":
        return Boxes(self.low.minimum(other.low), self.high.maximum(other.high))


@operator("npu_ptiou(Tensor bboxes, Tensor gtboxes, int mode=0) -> Tensor", ALL_CHIPS)
@operator("npu_iou(Tensor bboxes, Tensor gtboxes, int mode=0) -> Tensor", ALL_CHIPS)
def iou(bboxes: Tensor, gtboxes: Tensor, mode: int) -> Tensor:
    """Intersection over union of every true box with every predicted one.

        y[t, b] = shared area / (area of b + area of t - shared area)

    As on the chip, coordinates and results are rounded to float16, and each side is 0.01 longer in
    the two areas, so equal boxes score just below 1. The `generic` chip keeps float32.

    Args:
        bboxes, gtboxes: predicted and true boxes, as rows of (x1, y1, x2, y2).
        mode: 1 divides by the true box's area instead.

    Returns:
        y, with a row for each true box, in the dtype of `bboxes`.

    Evidence: op-plugin's torch_npu-npu_iou.md and torch_npu-npu_ptiou.md (beta), and
    IouKernelNpu.cpp.
    """
    checks.require_shapes((None, 4), bboxes=bboxes, gtboxes=gtboxes)
    checks.require_choice("mode", mode, (0, 1))
    dtype = torch.float16 if Quirk.IOU_IN_FLOAT16.holds else wide(bboxes).dtype
    found = Boxes.from_corners(wide(bboxes.to(dtype)))
    true = Boxes.from_corners(wide(gtboxes.to(dtype))[:, None])
    shared, whole = found.shared_area(true), true.area(_SIDE_EPSILON)
    if mode == 0:
        whole = whole + found.area(_SIDE_EPSILON) - shared
    return (shared / whole).to(dtype).to(bboxes.dtype)


class _Pairs:
    """Predicted and true boxes, given as the columns of (4, n) tensors."""

    def __init__(self, boxes: Tensor, true: Tensor, trans: bool, is_cross: bool, mode: int) -> None:
        checks.require_shape("self", boxes, (4, None))
        checks.require_shape("gtboxes", true, (4, None) if is_cross else boxes.shape)
        checks.require_choice("mode", mode, (0, 1))
        checks.limit_dtype(checks.OLDER_FLOATS, self=boxes, gtboxes=true)
        # Only the backward pass runs these functions on tensors that require a gradient.
        if torch.is_grad_enabled() and (boxes.requires_grad or true.requires_grad):
            _limit_to_paired_centres("a gradient", trans, is_cross, mode)
        self.dtype = torch.float16 if true.dtype == torch.float16 else boxes.dtype
        read = Boxes.from_centres if trans else Boxes.from_corners
        self.found = read(wide(boxes).T[None])
        self.true = read(wide(true).T.unsqueeze(1 if is_cross else 0))
        self.hull = self.found.hull(self.true)
        shared = self.found.shared_area(self.true)
        self.union = self.found.area() + self.true.area() - shared + _EPSILON
        self.iou = shared / (self.union if mode == 0 else self.true.area() + _EPSILON)

    def distance_iou(self) -> Tensor:
        distance = (self.found.centre - self.true.centre).square().sum(-1)
        return self.iou - distance / (self.hull.size.square().sum(-1) + _EPSILON)


def _limit_to_paired_centres(subject: str, trans: bool, is_cross: bool, mode: int) -> None:
    checks.limit(
        trans and not is_cross and mode == 0,
        f"{subject} needs trans=True, is_cross=False and mode=0",
    )


@operator(
    f"npu_giou({_PAIRS}, bool is_cross=False, int mode=0) -> Tensor", ALL_CHIPS, gradient=RECOMPUTED
)
def giou(boxes: Tensor, true: Tensor, trans: bool, is_cross: bool, mode: int) -> Tensor:
    """Generalised intersection over union. The hull is the least box around both.

        y = iou - (area of hull - area of union) / area of hull

    Args:
        self, gtboxes: predicted and true boxes, as the columns of (4, n) tensors, in float16 or
            float32.
        trans, is_cross, mode: must be True, False and 0. The `generic` chip takes those of
            `npu_diou`.

    Returns:
        y, of shape (n, 1), unlike the (1, n) of the other two losses.

    Evidence: op-plugin's torch_npu-npu_giou.md (beta) and GiouKernelNpu.cpp.
    """
    _limit_to_paired_centres("this operator", trans, is_cross, mode)
    pairs = _Pairs(boxes, true, trans, is_cross, mode)
    hull = pairs.hull.area().abs() + _EPSILON
    return (pairs.iou - (hull - pairs.union) / hull).T.to(pairs.dtype)


@operator(
    f"npu_diou({_PAIRS}, bool is_cross=False, int mode=0) -> Tensor", ALL_CHIPS, gradient=RECOMPUTED
)
def diou(boxes: Tensor, true: Tensor, trans: bool, is_cross: bool, mode: int) -> Tensor:
    """Distance intersection over union. The hull is the least box around both.

        y = iou - (distance between centres / diagonal of hull) ** 2

    Args:
        self, gtboxes: predicted and true boxes, as the columns of (4, n) tensors, in float16 or
            float32.
        trans: True reads a box as (centre x, centre y, width, height), and False as two corners.
        is_cross: True compares every pair, and False matching columns.
        mode: 0 divides the shared area by the union, and 1 by the true box's area.

    Returns:
        y, of shape (1, n), or with a row for each true box if crossed. A gradient needs
        `trans=True`, `is_cross=False` and `mode=0`.

    Differences: the divisor in mode 1 is a guess.

    Evidence: op-plugin's torch_npu-npu_diou.md (beta).
    """
    pairs = _Pairs(boxes, true, trans, is_cross, mode)
    return pairs.distance_iou().to(pairs.dtype)


_CIOU = f"{_PAIRS}, bool is_cross=True, int mode=0, bool atan_sub_flag=False"


@operator(
    f"_npu_ciou({_CIOU}) -> (Tensor, Tensor)",
    ALL_CHIPS,
    gradient=RECOMPUTED,
    no_effect="atan_sub_flag",
)
def ciou_and_angle(
    boxes: Tensor, true: Tensor, trans: bool, is_cross: bool, mode: int
) -> tuple[Tensor, Tensor]:
    """`npu_ciou`, with the angle between the two boxes' diagonals.

        angle = atan(true width / true height) - atan(width / height)

    Args:
        self, gtboxes, trans, is_cross, mode: as for `npu_ciou`.

    Returns:
        Its result, and the angle in float32.

    Differences: the chip skips the angle without `atan_sub_flag`. Here it is always given.

    Evidence: op-plugin's torch_npu-npu_ciou.md (beta).
    """
    pairs = _Pairs(boxes, true, trans, is_cross, mode)

    def slant(boxes: Boxes) -> Tensor:
        width, height = boxes.size.unbind(-1)
        return (width / (height + _EPSILON)).atan()

    angle = slant(pairs.true) - slant(pairs.found)
    mismatch = (angle * (2 / math.pi)).square()
    weight = (mismatch / (1 - pairs.iou + mismatch + _EPSILON)).detach()
    return (pairs.distance_iou() - weight * mismatch).to(pairs.dtype), angle


@operator(f"npu_ciou({_CIOU}) -> Tensor", ALL_CHIPS, gradient=RECOMPUTED, no_effect="atan_sub_flag")
def ciou(boxes: Tensor, true: Tensor, trans: bool, is_cross: bool, mode: int) -> Tensor:
    """Complete intersection over union, which adds a term for shape to `npu_diou`.

        v = (2 / pi * (atan(true width / true height) - atan(width / height))) ** 2
        y = diou - alpha * v, where alpha = v / (1 - iou + v) has no gradient

    Args:
        self, gtboxes: predicted and true boxes, as the columns of (4, n) tensors, in float16 or
            float32.
        trans: True reads a box as (centre x, centre y, width, height), and False as two corners.
        is_cross: True compares every pair, and False matching columns.
        mode: 0 divides the shared area by the union, and 1 by the true box's area.

    Returns:
        y, of shape (1, n), or with a row for each true box if crossed. A gradient needs
        `trans=True`, `is_cross=False` and `mode=0`.

    Differences: the divisor in mode 1 is a guess.

    Evidence: op-plugin's torch_npu-npu_ciou.md (beta).
    """
    return ciou_and_angle(boxes, true, trans, is_cross, mode)[0]
