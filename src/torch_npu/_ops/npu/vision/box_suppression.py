"""Non-maximum suppression: take boxes in order, and drop those that overlap one already taken."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, checks, operator, wide
from torch_npu._ops.define.forms import Refuses
from torch_npu._ops.npu.vision import rotated_boxes
from torch_npu._ops.npu.vision.box_overlap import Boxes

Overlap = Callable[[Tensor, Tensor], Tensor]


def _upright_iou(a: Tensor, b: Tensor) -> Tensor:
    """A box may be given by either pair of opposite corners."""
    first, second = (
        Boxes(low.minimum(high), low.maximum(high)) for low, high in map(Boxes.from_corners, (a, b))
    )
    shared = first.shared_area(second)
    return rotated_boxes.ratio(shared, first.area() + second.area() - shared)


def _rotated_iou(a: Tensor, b: Tensor) -> Tensor:
    shared = rotated_boxes.shared_area(a, b)
    return rotated_boxes.ratio(shared, rotated_boxes.area(a) + rotated_boxes.area(b) - shared)


def _ranked(scores: Tensor, threshold: float | Tensor) -> Tensor:
    """The indices of the scores above the threshold, best first."""
    values, order = wide(scores).sort(descending=True, stable=True)
    return order[values > threshold]


def _suppress(
    boxes: Tensor, order: Tensor, threshold: float, most: int, overlap: Overlap = _upright_iou
) -> Tensor:
    kept: list[int] = []
    while len(order) and len(kept) < most:
        best, order = int(order[0]), order[1:]
        kept.append(best)
        order = order[overlap(boxes[best], boxes[order]) <= threshold]
    return order.new_tensor(kept)


@operator(
    "npu_nms_v4(Tensor self, Tensor scores, Scalar max_output_size, Tensor iou_threshold, "
    "Tensor scores_threshold, bool pad_to_max_output_size=False) -> (Tensor, Tensor)",
    ALL_CHIPS,
)
def nms_v4(
    boxes: Tensor, scores: Tensor, most: int, iou: Tensor, lowest: Tensor, pad: bool
) -> tuple[Tensor, Tensor]:
    """Non-maximum suppression of upright boxes.

        for box in those with score > scores_threshold, best first:
            keep it unless iou(box, a kept box) > iou_threshold

    Args:
        self, scores: rows of two opposite corners, and a score for each, in float16 or float32.
        max_output_size: the most boxes to keep.
        iou_threshold, scores_threshold: tensors with one value.
        pad_to_max_output_size: whether zeros follow the kept indices. Without it, only the first
            `count` mean anything.

    Returns:
        The kept indices and their count, in int32. The vendor's host code allocates
        `max_output_size` indices with either setting, and never shortens them.

    Differences: the vendor promises nothing about indices past the count that were not padded. Here
    they are -1. That the padding is zeros, and the overlap a plain IoU, are guesses.

    Evidence: op-plugin's torch_npu-npu_nms_v4.md (beta), NmsV4KernelNpu.cpp and
    KernelNpuOutputSize.cpp.
    """
    checks.require_shape("self", boxes, (None, 4))
    checks.require_shape("scores", scores, boxes.shape[:1])
    checks.require_shapes((), (1,), iou_threshold=iou, scores_threshold=lowest)
    checks.require(most >= 0, f"max_output_size is {most}, but it must not be negative.")
    checks.limit_dtype(checks.OLDER_FLOATS, self=boxes, scores=scores)
    indices = boxes.new_full([int(most)], 0 if pad else -1, dtype=torch.int32)
    count = indices.new_zeros(())
    if checks.has_values(boxes):
        kept = _suppress(wide(boxes), _ranked(scores, float(lowest)), float(iou), int(most))
        indices[: len(kept)] = kept
        count += len(kept)
    return indices, count


@operator(
    "npu_nms_with_mask(Tensor input, Scalar iou_threshold) -> (Tensor, Tensor, Tensor)", ALL_CHIPS
)
def nms_with_mask(proposals: Tensor, threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    """Non-maximum suppression that marks the survivors, taking the rows in the order given.

        mask[i] = no earlier survivor has iou(box i, it) > iou_threshold

    Args:
        input: rows of 5 or 8 values that start with (x1, y1, x2, y2, score), in float16 or float32.
        iou_threshold: the most overlap that is allowed.

    Returns:
        The first 5 columns of `input`, the rows' int32 numbers, and the uint8 mask.

    Differences: that the overlap is a plain IoU is a guess.

    Evidence: op-plugin's torch_npu-npu_nms_with_mask.md (beta).
    """
    checks.require_shape("input", proposals, (None, 5), (None, 8))
    checks.limit_dtype(checks.OLDER_FLOATS, input=proposals)
    order = torch.arange(proposals.shape[0], device=proposals.device)
    mask = torch.zeros_like(order, dtype=torch.uint8)
    if checks.has_values(proposals):
        mask[_suppress(wide(proposals), order, threshold, len(order))] = 1
    return proposals[:, :5], order.int(), mask


def _check_rotated(boxes: Tensor, scores: Tensor, mode: int) -> None:
    checks.require_shape("self", boxes, (None, 5))
    checks.require_shape("scores", scores, boxes.shape[:1])
    checks.require_choice("mode", mode, (0, 1))


def _fake_nms_rotated(boxes: Tensor, scores: Tensor, *, mode: int) -> tuple[Tensor, Tensor]:
    _check_rotated(boxes, scores, mode)
    count = torch.library.get_ctx().new_dynamic_size()
    return boxes.new_empty(count, dtype=torch.int32), boxes.new_empty(1, dtype=torch.int32)


@operator(
    "npu_nms_rotated(Tensor self, Tensor scores, float iou_threshold, float scores_threshold=0, "
    "int max_output_size=-1, int mode=0) -> (Tensor, Tensor)",
    ALL_CHIPS,
    fake=_fake_nms_rotated,
)
def nms_rotated(
    boxes: Tensor, scores: Tensor, iou: float, lowest: float, most: int, mode: int
) -> tuple[Tensor, Tensor]:
    """Non-maximum suppression of rotated boxes.

        for box in those with score > scores_threshold, best first:
            keep it unless iou(box, a kept box) > iou_threshold

    Args:
        self, scores: (n, 5) boxes, and a score for each.
        iou_threshold, scores_threshold: the most overlap that is allowed, and the score to exceed.
        max_output_size: the most boxes to keep, or -1 for any number.
        mode: 0 reads a box as (centre x, centre y, width, height, degrees). 1 reads it as (x1, y1,
            x2, y2, degrees), turning the other way.

    Returns:
        The kept indices, and their count with shape (1,), in int32.

    Differences: the vendor's page says that mode 1 is not supported. Here it runs.

    Evidence: op-plugin's torch_npu-npu_nms_rotated.md (beta).
    """
    _check_rotated(boxes, scores, mode)
    boxes = boxes.double()
    if mode == 1:  # boxes given by corners turn the other way
        boxes = rotated_boxes.centred(boxes) * boxes.new_tensor([1, 1, 1, 1, -1])
    most = len(boxes) if most < 0 else most
    kept = _suppress(boxes, _ranked(scores, lowest), iou, most, _rotated_iou).int()
    return kept, kept.new_tensor([len(kept)])


@operator(
    "npu_batch_nms(Tensor self, Tensor scores, float score_threshold, float iou_threshold, "
    "int max_size_per_class, int max_total_size, bool change_coordinate_frame=False, "
    "bool transpose_box=False) -> (Tensor, Tensor, Tensor, Tensor)",
    ALL_CHIPS,
    form=Refuses(absent="change_coordinate_frame transpose_box"),
    missing="change_coordinate_frame, transpose_box",
)
def batch_nms(
    boxes: Tensor, scores: Tensor, lowest: float, iou: float, per_class: int, total: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Non-maximum suppression within each class, of which each image keeps its best.

        for each image and class: keep up to max_size_per_class boxes, as npu_nms_v4 does
        for each image: keep the max_total_size best of those

    Args:
        self: (batch, anchors, 1 or classes, 4), in float16 or float32.
        scores: (batch, anchors, classes), in the same dtype.
        score_threshold, iou_threshold: the score to exceed, and the most overlap that is allowed.
        max_size_per_class, max_total_size: positive.

    Returns:
        Each image's boxes, scores and classes, with zeros in unused rows, and its int32 count.

    Differences: that the overlap is a plain IoU is a guess.

    Evidence: op-plugin's torch_npu-npu_batch_nms.md (beta). It omits the A2 and A3, but the
    vendor's test_batch_nms.py has no condition on the chip.
    """
    checks.require_rank("scores", scores, 3)
    batch, anchors, classes = scores.shape
    checks.require_shape("self", boxes, (batch, anchors, 1, 4), (batch, anchors, classes, 4))
    checks.require(scores.numel() > 0, "self and scores must not be empty.")
    checks.require(
        per_class > 0 and total > 0, "max_size_per_class and max_total_size must be positive."
    )
    checks.limit_same_dtype(checks.OLDER_FLOATS, self=boxes, scores=scores)
    best_boxes = boxes.new_zeros(batch, total, 4)
    best_scores, best_classes = boxes.new_zeros(batch, total), boxes.new_zeros(batch, total)
    counts = boxes.new_zeros(batch, dtype=torch.int32)
    boxes = boxes.expand(-1, -1, classes, -1)
    for image in range(batch if checks.has_values(boxes) else 0):
        survivors = torch.full_like(scores[image], -torch.inf)
        for label in range(classes):
            order = _ranked(scores[image, :, label], lowest)
            kept = _suppress(wide(boxes[image, :, label]), order, iou, per_class)
            survivors[kept, label] = scores[image, kept, label]
        best = _ranked(survivors.flatten(), -torch.inf)[:total]
        rows, labels, count = best // classes, best % classes, len(best)
        best_boxes[image, :count] = boxes[image, rows, labels]
        best_scores[image, :count] = scores[image, rows, labels]
        best_classes[image, :count], counts[image] = labels, count
    return best_boxes, best_scores, best_classes, counts
