"""Boxes as offsets from anchors, and the choice of anchors for training."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, checks, operator, wide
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
    f"npu_bounding_box_encode(Tensor anchor_box, Tensor ground_truth_box, {_STATISTICS}) -> Tensor",
    ALL_CHIPS,
)
def bounding_box_encode(
    anchors: Tensor, true: Tensor,
    m0: float, m1: float, m2: float, m3: float, s0: float, s1: float, s2: float, s3: float,
) -> Tensor:  # fmt: skip
    """Codes true boxes as offsets from anchors, as Faster R-CNN does.

        shift = (true centre - anchor centre) / anchor size
        y = (cat([shift, log(true size / anchor size)]) - means) / stds

    Args:
        anchor_box, ground_truth_box: rows of (x1, y1, x2, y2), in float16 or float32. A box
            includes its last pixel, so its width is x2 - x1 + 1.
        means0, means1, means2, means3, stds0, stds1, stds2, stds3: standardise the four columns.

    Returns:
        y, with rows of (dx, dy, dw, dh).

    Differences: the steps in between are float32, where the chip often has float16.

    Evidence: op-plugin's torch_npu-npu_bounding_box_encode.md (beta).
    """
    _check_pair((None, 4), anchor_box=anchors, ground_truth_box=true)
    deltas = _encode(wide(anchors), wide(true), margin=1)
    means, stds = deltas.new_tensor([[m0, m1, m2, m3], [s0, s1, s2, s3]])
    return ((deltas - means) / stds).to(anchors.dtype)


@operator(
    f"npu_bounding_box_decode(Tensor rois, Tensor deltas, {_STATISTICS}, int[1] max_shape, "
    "float wh_ratio_clip) -> Tensor",
    ALL_CHIPS,
)
def bounding_box_decode(
    rois: Tensor, deltas: Tensor,
    m0: float, m1: float, m2: float, m3: float, s0: float, s1: float, s2: float, s3: float,
    image: Sequence[int], clip: float,
) -> Tensor:  # fmt: skip
    """Undoes `npu_bounding_box_encode`, and clips the boxes to the image.

        shift, growth = (deltas * stds + means).chunk(2, -1)
        centre, size = roi centre + shift * roi size, roi size * exp(growth)

    Args:
        rois, deltas: rows of (x1, y1, x2, y2) and of (dx, dy, dw, dh), in float16 or float32.
        means0, means1, means2, means3, stds0, stds1, stds2, stds3: as in the encoding.
        max_shape: the image's [height, width].
        wh_ratio_clip: positive. The growth is kept within `abs(log(wh_ratio_clip))` of 0.

    Returns:
        Rows of (x1, y1, x2, y2).

    Evidence: op-plugin's torch_npu-npu_bounding_box_decode.md (beta).
    """
    _check_pair((None, 4), rois=rois, deltas=deltas)
    checks.require(len(image) == 2, f"max_shape is {image}, but it must be [height, width].")
    checks.require(clip > 0, f"wh_ratio_clip is {clip}, but it must be positive.")
    deltas, bound = wide(deltas), abs(math.log(clip))
    means, stds = deltas.new_tensor([[m0, m1, m2, m3], [s0, s1, s2, s3]])
    shift, growth = (deltas * stds + means).chunk(2, dim=-1)
    boxes = _decode(wide(rois), shift, growth.clamp(-bound, bound), margin=1)
    last = boxes.new_tensor([image[1] - 1, image[0] - 1] * 2)
    return boxes.minimum(last).clamp(min=0).to(rois.dtype)


def _rotated_weight(weight: Tensor, like: Tensor) -> Tensor:
    checks.require_shape("weight", weight, (5,))
    return wide(weight).to(like.device)


@operator(
    "npu_rotated_box_encode(Tensor self, Tensor gt_bboxes, Tensor weight) -> Tensor",
    ALL_CHIPS,
    host_arguments=["weight"],
)
def rotated_box_encode(anchors: Tensor, true: Tensor, weight: Tensor) -> Tensor:
    """Codes rotated boxes as offsets from anchors.

        shift = (true centre - anchor centre) / anchor size
        turn = tan(true angle) - tan(anchor angle)
        y = cat([shift, log(true size / anchor size), turn]) * weight

    Args:
        self, gt_bboxes: anchors and true boxes, (batch, 5, n), in float16 or float32. A column is
            (x1, y1, x2, y2, degrees).
        weight: 5 values, which may stay on the CPU.

    Returns:
        y, of shape (batch, 5, n).

    Differences: the way that `weight` enters is a guess.

    Evidence: op-plugin's RotatedBoxEncodeKernelNpu.cpp.
    """
    _check_pair((None, 5, None), self=anchors, gt_bboxes=true)
    a, b = wide(anchors).mT, wide(true).mT
    turn = b[..., 4:].deg2rad().tan() - a[..., 4:].deg2rad().tan()
    deltas = torch.cat([_encode(a, b, margin=0), turn], dim=-1) * _rotated_weight(weight, a)
    return deltas.mT.to(anchors.dtype)


@operator(
    "npu_rotated_box_decode(Tensor self, Tensor deltas, Tensor weight) -> Tensor",
    ALL_CHIPS,
    host_arguments=["weight"],
)
def rotated_box_decode(anchors: Tensor, deltas: Tensor, weight: Tensor) -> Tensor:
    """Undoes `npu_rotated_box_encode`.

        shift, growth, turn = deltas / weight
        centre, size = anchor centre + shift * anchor size, anchor size * exp(growth)
        angle = atan(tan(anchor angle) + turn)

    Args:
        self, deltas: the anchors and their codes, (batch, 5, n), in float16 or float32.
        weight: 5 values, which may stay on the CPU.

    Returns:
        (batch, 5, n), with columns of (x1, y1, x2, y2, degrees).

    Differences: the way that `weight` enters is a guess.

    Evidence: op-plugin's RotatedBoxDecodeKernelNpu.cpp.
    """
    _check_pair((None, 5, None), self=anchors, deltas=deltas)
    a = wide(anchors).mT
    shift, growth, turn = (wide(deltas).mT / _rotated_weight(weight, a)).split(2, dim=-1)
    angle = (a[..., 4:].deg2rad().tan() + turn).atan().rad2deg()
    return torch.cat([_decode(a, shift, growth, margin=0), angle], dim=-1).mT.to(anchors.dtype)


@operator(
    "npu_yolo_boxes_encode(Tensor self, Tensor gt_bboxes, Tensor stride, "
    "bool performance_mode=False) -> Tensor",
    ALL_CHIPS,
    no_effect="performance_mode",
)
def yolo_boxes_encode(anchors: Tensor, true: Tensor, stride: Tensor) -> Tensor:
    """Codes true boxes as offsets from anchors, as YOLO does.

        place = clamp((true centre - anchor centre) / stride + 0.5, 1e-6, 1 - 1e-6)
        y = cat([place, log(max(true size / anchor size, 1e-6))])

    Args:
        self, gt_bboxes: up to 20480 anchors and true boxes, as rows of (x1, y1, x2, y2), in float16
            or float32.
        stride: each anchor's cell size, in integers of at most 32 bits.

    Returns:
        y, in the dtype of `gt_bboxes`.

    Evidence: op-plugin's torch_npu-npu_yolo_boxes_encode.md (beta).
    """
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
    "int num_base_anchors) -> Tensor",
    ALL_CHIPS,
)
def anchor_response_flags(
    true: Tensor, size: Sequence[int], stride: Sequence[int], anchors: int
) -> Tensor:
    """Flags the anchors of each cell that holds the centre of a true box.

        flags[centre y // stride[1], centre x // stride[0], :] = 1

    Args:
        self: rows of (x1, y1, x2, y2), in float16 or float32. A centre outside the map counts for
            the nearest cell.
        featmap_size: the map's [height, width], in cells.
        stride: a cell's [width, height].
        num_base_anchors: the anchors in each cell.

    Returns:
        flags, flattened, in uint8.

    Evidence: op-plugin's torch_npu-npu_anchor_response_flags.md (beta).
    """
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
    "bool gt_max_assign_all) -> Tensor",
    ALL_CHIPS,
)
def grid_assign_positive(
    assigned: Tensor, overlaps: Tensor, flags: Tensor, best: Tensor, best_true: Tensor,
    true_best: Tensor, true_best_box: Tensor, count: int, positive: float, lowest: float,
    assign_all: bool,
) -> Tensor:  # fmt: skip
    """Gives each responsible box the number, from 1, of the true box that it should learn.

        y[b] = argmax_overlaps[b] + 1    if max_overlaps[b] > pos_iou_thr
        y[best box of t] = t + 1         for each true box t with gt_max_overlaps[t] > min_pos_iou

    Args:
        self: the n boxes' numbers so far, in float16 or float32, like all the overlaps.
        overlaps: (true boxes, n).
        box_responsible_flags: uint8. A box with 0 keeps its number.
        max_overlaps, argmax_overlaps: each box's best overlap, and with which true box.
        gt_max_overlaps, gt_argmax_overlaps: each true box's best overlap, and with which box.
        num_gts: how many true boxes take part in the second step.
        pos_iou_thr, min_pos_iou: the two steps' thresholds.
        gt_max_assign_all: whether every box that ties for best counts.

    Returns:
        y, a changed copy of `self`.

    Evidence: op-plugin's torch_npu-npu_grid_assign_positive.md (beta).
    """
    checks.require_rank("self", assigned, 1)
    checks.require_shape("overlaps", overlaps, (None, assigned.shape[0]))
    trues, boxes = overlaps.shape
    checks.require_shape("box_responsible_flags", flags, (boxes,))
    checks.require_shapes((boxes,), max_overlaps=best, argmax_overlaps=best_true)
    checks.require_shapes((trues,), gt_max_overlaps=true_best, gt_argmax_overlaps=true_best_box)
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
