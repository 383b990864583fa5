"""Overlaps of rotated boxes. A box is (x, y, width, height, degrees)."""

import torch
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, checks, operator
from torch_npu._ops.npu.vision.box_overlap import Boxes

_NOISE = 1e-12  # relative to a box's area, what is left when a disjoint outline's terms cancel
_PAIRS_AT_ONCE = 1 << 16


def centred(corner_boxes: Tensor) -> Tensor:
    """From (x1, y1, x2, y2, degrees)."""
    boxes = Boxes.from_corners(corner_boxes)
    return torch.cat([boxes.centre, boxes.size, corner_boxes[..., 4:]], dim=-1)


def area(boxes: Tensor) -> Tensor:
    """Zero if just one side is negative."""
    return (boxes[..., 2] * boxes[..., 3]).clamp(min=0)


def shared_area(a: Tensor, b: Tensor) -> Tensor:
    """The areas that float64 boxes share. The leading dimensions broadcast.

    In b's frame, this is the integral of x dy around a's outline, with x and y clamped to b. It
    needs no list of crossings, so touching and equal boxes are not special cases.
    """
    outline = a.new_tensor([[0.5, 0.5], [-0.5, 0.5], [-0.5, -0.5], [0.5, -0.5]])
    corners = _rotate(outline * a[..., None, 2:4], a[..., 4:]) + (a - b)[..., None, :2]
    start = _rotate(corners, -b[..., 4:])
    edge = start.roll(-1, dims=-2) - start
    half = b[..., None, 2:4].abs() / 2

    # Between the times at which an edge meets the lines of b's sides, its clamped path is straight.
    times = torch.cat([(half - start) / edge, (-half - start) / edge], dim=-1).nan_to_num(0.0)
    times = torch.nn.functional.pad(times.clamp(0, 1).sort().values, (1, 0))
    path = start[..., None, :] + times[..., None] * edge[..., None, :]
    x, y = path.clamp(-half[..., None, :], half[..., None, :]).flatten(-3, -2).unbind(-1)
    shared = ((x + x.roll(-1, dims=-1)) * (y.roll(-1, dims=-1) - y)).sum(-1).abs() / 2
    return shared.minimum(area(a).minimum(area(b))) * (shared > _NOISE * area(b))


def ratio(shared: Tensor, whole: Tensor) -> Tensor:
    """Zero where the boxes are empty."""
    return torch.where(whole > 0, shared / whole, 0.0)


def _rotate(points: Tensor, degrees: Tensor) -> Tensor:
    (x, y), angle = points.unbind(-1), degrees.deg2rad()
    return torch.stack([x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()], -1)


def _overlaps(boxes: Tensor, queries: Tensor, trans: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The (batch, box, query) shared areas, and each side's own."""
    checks.require_shape("self", boxes, (None, None, 5))
    checks.require_shape("query_boxes", queries, (boxes.shape[0], None, 5))
    checks.limit_dtype(checks.OLDER_FLOATS, self=boxes, query_boxes=queries)
    a, b = boxes.double()[:, :, None], queries.double()[:, None]
    if trans:
        a, b = centred(a), centred(b)
    if not checks.has_values(boxes):
        return area(a) + area(b), area(a), area(b)
    rows = max(1, _PAIRS_AT_ONCE // max(1, b[..., 0].numel()))
    return torch.cat([shared_area(part, b) for part in a.split(rows, 1)], 1), area(a), area(b)


@operator(
    "npu_rotated_overlaps(Tensor self, Tensor query_boxes, bool trans=False) -> Tensor", ALL_CHIPS
)
def rotated_overlaps(boxes: Tensor, queries: Tensor, trans: bool) -> Tensor:
    """The area that each rotated box shares with each query.

        y[b, i, j] = area(self[b, i] & query_boxes[b, j])

    Args:
        self, query_boxes: (batch, n, 5) and (batch, k, 5), in float16 or float32. A box is (centre
            x, centre y, width, height, degrees).
        trans: True reads a box as (x1, y1, x2, y2, degrees).

    Returns:
        y, of shape (batch, n, k).

    Differences: the reading of `trans=True` is unconfirmed.

    Evidence: op-plugin's torch_npu-npu_rotated_overlaps.md (beta).
    """
    return _overlaps(boxes, queries, trans)[0].to(boxes.dtype)


@operator(
    "npu_rotated_iou(Tensor self, Tensor query_boxes, bool trans=False, int mode=0, "
    "bool is_cross=True, float v_threshold=0.0, float e_threshold=0.0) -> Tensor",
    ALL_CHIPS,
    no_effect="v_threshold e_threshold",  # they steady a search that `shared_area` does not make
    missing="is_cross=False",
)
def rotated_iou(boxes: Tensor, queries: Tensor, trans: bool, mode: int, is_cross: bool) -> Tensor:
    """Intersection over union of each rotated box with each of up to 1600 queries.

        y[b, i, j] = shared area / area of the union

    Args:
        self, query_boxes: (batch, n, 5) and (batch, k, 5), in float16 or float32. A box is (centre
            x, centre y, width, height, degrees).
        trans: True reads a box as (x1, y1, x2, y2, degrees).
        mode: 1 divides by the area of the box in `self` instead.
        is_cross: True.

    Returns:
        y, of shape (batch, n, k). It is 0 where the divisor is.

    Differences: the divisor in mode 1 is a guess, and the reading of `trans=True` is unconfirmed.

    Evidence: op-plugin's torch_npu-npu_rotated_iou.md (beta) and RotatedIouKernelNpu.cpp.
    """
    checks.require_choice("mode", mode, (0, 1))
    if not is_cross:
        checks.absent("is_cross=False")
    shared, own, theirs = _overlaps(boxes, queries, trans)
    checks.limit_range("the number of query_boxes", queries.shape[1], 0, 1600)
    return ratio(shared, own + theirs - shared if mode == 0 else own).to(boxes.dtype)
