"""Boxes: overlap, coding and suppression. Each computes in float32, but suppression in float16."""

from collections.abc import Sequence

import torch
from torch import Tensor

_ops = torch.ops.npu


def npu_iou(
    boxes1: Tensor,
    boxes2: Tensor,
    mode: str = "ptiou",
    is_normalized: bool = False,
    normalized_scale: float = 100.0,
) -> Tensor:
    """The overlap of each of (n, 4) corner boxes with each of (m, 4), as (n, m)."""
    if mode not in ("iou", "ptiou"):
        raise ValueError(f"mode is {mode!r}, but it must be 'iou' or 'ptiou'.")
    scale = normalized_scale if is_normalized else 1
    return getattr(_ops, f"npu_{mode}")(boxes2.float() * scale, boxes1.float() * scale)


npu_ptiou = npu_iou


def npu_giou(boxes1: Tensor, boxes2: Tensor, is_permuted: bool = True) -> Tensor:
    """Generalised IoU of paired (x, y, w, h) boxes: (n, 4) if `is_permuted`, or else (4, n)."""
    if boxes1.shape != boxes2.shape:
        raise ValueError(f"The boxes' shapes differ: {boxes1.shape} and {boxes2.shape}.")
    first, second = (b.float().T if is_permuted else b.float() for b in (boxes1, boxes2))
    return _ops.npu_giou(first, second, True, False)


def npu_diou(
    boxes1: Tensor, boxes2: Tensor, trans: bool = True, is_cross: bool = False, mode: int = 0
) -> Tensor:
    """Distance IoU of (4, n) boxes."""
    return _ops.npu_diou(boxes1, boxes2, trans, is_cross, mode)


def npu_ciou(
    boxes1: Tensor, boxes2: Tensor, trans: bool = True, is_cross: bool = False, mode: int = 0
) -> Tensor:
    """Complete IoU of (4, n) boxes."""
    return _ops.npu_ciou(boxes1, boxes2, trans, is_cross, mode, True)


def box_dtype_check(box: Tensor) -> Tensor:
    """The boxes in float32, whatever they were."""
    return box.float()


def npu_single_level_responsible_flags(
    featmap_size: Sequence[int], gt_bboxes: Tensor, stride: Sequence[int], num_base_anchors: int
) -> Tensor:
    """For each anchor, whether the centre of a box lies in its cell."""
    boxes = box_dtype_check(gt_bboxes)
    return _ops.npu_anchor_response_flags(boxes, featmap_size, stride, num_base_anchors)


def npu_bbox_coder_encode_yolo(bboxes: Tensor, gt_bboxes: Tensor, stride: Tensor) -> Tensor:
    return _ops.npu_yolo_boxes_encode(*_paired(bboxes, gt_bboxes), stride.int())


def npu_bbox_coder_encode_xyxy2xywh(
    bboxes: Tensor,
    gt_bboxes: Tensor,
    means: Sequence[float] | None = None,
    stds: Sequence[float] | None = None,
    is_normalized: bool = False,
    normalized_scale: float = 10000.0,
) -> Tensor:
    """The deltas that take each box to its ground truth."""
    scale = normalized_scale if is_normalized else 1
    boxes = (box * scale for box in _paired(bboxes, gt_bboxes))
    return _ops.npu_bounding_box_encode(*boxes, *_statistics(means, stds))


def npu_bbox_coder_decode_xywh2xyxy(
    bboxes: Tensor,
    pred_bboxes: Tensor,
    means: Sequence[float] | None = None,
    stds: Sequence[float] | None = None,
    max_shape: Sequence[int] | None = None,
    wh_ratio_clip: float = 16 / 1000,
) -> Tensor:
    """The boxes that the deltas `pred_bboxes` make of `bboxes`."""
    limits = max_shape or (9999, 9999), wh_ratio_clip
    boxes = _paired(bboxes, pred_bboxes)
    return _ops.npu_bounding_box_decode(*boxes, *_statistics(means, stds), *limits)


def npu_batched_multiclass_nms(
    multi_bboxes: Tensor,
    multi_scores: Tensor,
    score_thr: float = 0.05,
    nms_thr: float = 0.45,
    max_num: int = 50,
    score_factors: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`max_num` boxes with scores, and their classes. The last column of scores is background."""
    scores = multi_scores[..., :-1]
    if score_factors is not None:
        scores = scores * score_factors.unsqueeze(-1)
    boxes = multi_bboxes.reshape(*scores.shape[:2], -1, 4).half()
    boxes, scores, classes, _ = _ops.npu_batch_nms(
        boxes, scores.half(), score_thr, nms_thr, max_num, max_num
    )
    return torch.cat([boxes, scores.unsqueeze(-1)], -1), classes


def npu_multiclass_nms(
    multi_bboxes: Tensor,
    multi_scores: Tensor,
    score_thr: float = 0.05,
    nms_thr: float = 0.45,
    max_num: int = 50,
    score_factors: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The same for one image."""
    boxes, classes = npu_batched_multiclass_nms(
        multi_bboxes[None], multi_scores[None], score_thr, nms_thr, max_num, score_factors
    )
    return boxes[0], classes[0]


def _paired(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    if len(first) != len(second) or not first.shape[-1] == second.shape[-1] == 4:
        raise ValueError(f"Expected two (n, 4) tensors, but got {first.shape} and {second.shape}.")
    return first.float(), second.float()


def _statistics(means: Sequence[float] | None, stds: Sequence[float] | None) -> list[float]:
    return [*([0.0] * 4 if means is None else means), *([1.0] * 4 if stds is None else stds)]
