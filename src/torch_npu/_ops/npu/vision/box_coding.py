"""Boxes as offsets from anchors, and the choice of anchors for training."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.vision.box_overlap import Boxes

_STATISTICS = ", ".join(f"float {name}{i}" for name in ("means", "stds") for i in range(4))
_SHORT_INTEGERS = (torch.int32, torch.int16, torch.int8, torch.uint8)
_YOLO_EPSILON = 1e-6


def _check_pair(shape: Sequence[int | None], **pair: Tensor) -> None:
    (first_name, first), (second_name, second) = pair.items()
    checks.require_shape(first_name, first, shape)
    checks.require_shape(second_name, second, first.shape)
    checks.limit_dtype(checks.OLDER_FLOATS, **pair)


def _encode(anchor_rows: Tensor, true_rows: Tensor, margin: int) -> Tensor:
    """`margin` is 1 where a box includes its last pixel."""
    anchors, true = Boxes.from_corners(anchor_rows), Boxes.from_corners(true_rows)
    size = anchors.size + margin
    return torch.cat(
        [(true.centre - anchors.centre) / size, ((true.size + margin) / size).log()], -1
    )


def _decode(anchor_rows: Tensor, shift: Tensor, growth: Tensor, margin: int) -> Tensor:
    anchors = Boxes.from_corners(anchor_rows)
    size = anchors.size + margin
    centre, half = anchors.centre + shift * size, (size * growth.exp() - margin) / 2
    return torch.cat([centre - half, centre + half], dim=-1)


@operator(
    f"npu_bounding_box_encode(Tensor anchor_box, Tensor ground_truth_box, {_STATISTICS}) -> Tensor"
)
def bounding_box_encode(anchors: Tensor, true: Tensor, *statistics: float) -> Tensor:
    _check_pair((None, 4), anchor_box=anchors, ground_truth_box=true)
    deltas = _encode(wide(anchors), wide(true), margin=1)
    means, stds = deltas.new_tensor(statistics).chunk(2)
    return ((deltas - means) / stds).to(anchors.dtype)


@operator(
    f"npu_bounding_box_decode(Tensor rois, Tensor deltas, {_STATISTICS}, int[1] max_shape, "
    "float wh_ratio_clip) -> Tensor"
)
def bounding_box_decode(rois: Tensor, deltas: Tensor, *options: Any) -> Tensor:
    *statistics, image, clip = options
    _check_pair((None, 4), rois=rois, deltas=deltas)
    checks.require(len(image) == 2, f"max_shape is {image}, but it must be [height, width].")
    checks.require(clip > 0, f"wh_ratio_clip is {clip}, but it must be positive.")
    deltas, bound = wide(deltas), abs(math.log(clip))
    means, stds = deltas.new_tensor(statistics).chunk(2)
    shift, growth = (deltas * stds + means).chunk(2, dim=-1)
    boxes = _decode(wide(rois), shift, growth.clamp(-bound, bound), margin=1)
    last = boxes.new_tensor([image[1] - 1, image[0] - 1] * 2)
    return boxes.minimum(last).clamp(min=0).to(rois.dtype)


def _rotated_weight(weight: Tensor, like: Tensor) -> Tensor:
    checks.require_shape("weight", weight, (5,))
    return wide(weight).to(like.device)


@operator(
    "npu_rotated_box_encode(Tensor self, Tensor gt_bboxes, Tensor weight) -> Tensor",
    host_arguments=["weight"],
)
def rotated_box_encode(anchors: Tensor, true: Tensor, weight: Tensor) -> Tensor:
    """Boxes are columns of (x1, y1, x2, y2, degrees). Angles are coded by their tangents."""
    _check_pair((None, 5, None), self=anchors, gt_bboxes=true)
    a, b = wide(anchors).mT, wide(true).mT
    turn = b[..., 4:].deg2rad().tan() - a[..., 4:].deg2rad().tan()
    deltas = torch.cat([_encode(a, b, margin=0), turn], dim=-1) * _rotated_weight(weight, a)
    return deltas.mT.to(anchors.dtype)


@operator(
    "npu_rotated_box_decode(Tensor self, Tensor deltas, Tensor weight) -> Tensor",
    host_arguments=["weight"],
)
def rotated_box_decode(anchors: Tensor, deltas: Tensor, weight: Tensor) -> Tensor:
    _check_pair((None, 5, None), self=anchors, deltas=deltas)
    a = wide(anchors).mT
    shift, growth, turn = (wide(deltas).mT / _rotated_weight(weight, a)).split(2, dim=-1)
    angle = (a[..., 4:].deg2rad().tan() + turn).atan().rad2deg()
    return torch.cat([_decode(a, shift, growth, margin=0), angle], dim=-1).mT.to(anchors.dtype)


@operator(
    "npu_yolo_boxes_encode(Tensor self, Tensor gt_bboxes, Tensor stride, "
    "bool performance_mode=False) -> Tensor"
)
def yolo_boxes_encode(anchors: Tensor, true: Tensor, stride: Tensor, _fast: bool) -> Tensor:
    _check_pair((None, 4), self=anchors, gt_bboxes=true)
    checks.require_shape("stride", stride, anchors.shape[:1])
    checks.limit_dtype(_SHORT_INTEGERS, stride=stride)
    checks.limit_range("the number of boxes in self", anchors.shape[0], 0, 20480)
    a, b = Boxes.from_corners(wide(anchors)), Boxes.from_corners(wide(true))
    place = ((b.centre - a.centre) / stride[:, None] + 0.5).clamp(_YOLO_EPSILON, 1 - _YOLO_EPSILON)
    growth = (b.size / a.size).clamp(min=_YOLO_EPSILON).log()
    return torch.cat([place, growth], dim=-1).to(true.dtype)


@operator(
    "npu_anchor_response_flags(Tensor self, int[2] featmap_size, int[2] stride, "
    "int num_base_anchors) -> Tensor"
)
def anchor_response_flags(
    true: Tensor, size: Sequence[int], stride: Sequence[int], anchors: int
) -> Tensor:
    """Flags the anchors of each cell that holds the centre of a true box."""
    checks.require_shape("self", true, (None, 4))
    checks.require(
        len(size) == len(stride) == 2 and min(*size, *stride, anchors) > 0,
        "featmap_size and stride need two positive entries, and num_base_anchors must be positive.",
    )
    checks.limit_dtype(checks.OLDER_FLOATS, self=true)
    (height, width), (x, y) = size, Boxes.from_corners(wide(true)).centre.unbind(-1)
    column = (x / stride[0]).floor().long().clamp(0, width - 1)
    row = (y / stride[1]).floor().long().clamp(0, height - 1)
    flags = true.new_zeros(height * width, anchors, dtype=torch.uint8)
    return flags.index_fill(0, row * width + column, 1).flatten()


@operator(
    "npu_grid_assign_positive(Tensor self, Tensor overlaps, Tensor box_responsible_flags, "
    "Tensor max_overlaps, Tensor argmax_overlaps, Tensor gt_max_overlaps, "
    "Tensor gt_argmax_overlaps, int num_gts, float pos_iou_thr, float min_pos_iou, "
    "bool gt_max_assign_all) -> Tensor"
)
def grid_assign_positive(
    assigned: Tensor, overlaps: Tensor, flags: Tensor, best: Tensor, best_true: Tensor,
    true_best: Tensor, true_best_box: Tensor, count: int, positive: float, lowest: float,
    assign_all: bool,
) -> Tensor:  # fmt: skip
    """Give each responsible box the number, from 1, of the true box that it should learn."""
    checks.require_rank("self", assigned, 1)
    checks.require_shape("overlaps", overlaps, (None, assigned.shape[0]))
    trues, boxes = overlaps.shape
    checks.require_shape("box_responsible_flags", flags, (boxes,))
    checks.require_shape("max_overlaps", best, (boxes,))
    checks.require_shape("argmax_overlaps", best_true, (boxes,))
    checks.require_shape("gt_max_overlaps", true_best, (trues,))
    checks.require_shape("gt_argmax_overlaps", true_best_box, (trues,))
    checks.limit_same_dtype(
        checks.OLDER_FLOATS,
        self=assigned, overlaps=overlaps, max_overlaps=best, gt_max_overlaps=true_best,
    )  # fmt: skip
    checks.limit_dtype([torch.uint8], box_responsible_flags=flags)
    checks.limit_dtype(_SHORT_INTEGERS, argmax_overlaps=best_true, gt_argmax_overlaps=true_best_box)

    responsible = flags != 0
    assigned = torch.where(responsible & (best > positive), best_true + 1, assigned)
    if assign_all:
        claims = overlaps == true_best[:, None]
    else:
        claims = torch.arange(boxes, device=flags.device) == true_best_box[:, None]
    numbers = torch.arange(1, trues + 1, device=flags.device)
    numbers = numbers * ((numbers <= count) & (true_best > lowest))
    last = torch.nn.functional.pad(claims * responsible * numbers[:, None], (0, 0, 1, 0)).amax(0)
    return torch.where(last > 0, last, assigned)
