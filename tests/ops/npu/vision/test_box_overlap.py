import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import chips
import torch_npu
from ops.harness import check, to_npu
from ops.npu.vision import box_geometry as geometry


def table(function, rows, columns):
    cells = [[function(row, column) for column in columns] for row in rows]
    return torch.stack([torch.stack([torch.as_tensor(c, dtype=float) for c in r]) for r in cells])


def padded_iou(boxes, true_boxes, mode):
    def cell(true, box):
        shared = geometry.shared_area(true, box)
        others = 0 if mode else geometry.area(box, 0.01) - shared
        return shared / (geometry.area(true, 0.01) + others)

    return table(cell, true_boxes, boxes)


@pytest.mark.parametrize("name", ["npu_iou", "npu_ptiou"])
@pytest.mark.parametrize("mode", [0, 1])
def test_iou(name, mode):
    boxes = geometry.corner_boxes(5, torch.float16), geometry.corner_boxes(3, torch.float16)
    check(getattr(torch_npu, name), padded_iou, *boxes, mode, opcheck=mode == 0)


def test_iou_has_only_half_precision_except_on_the_generic_chip():
    boxes, true = geometry.corner_boxes(5), geometry.corner_boxes(3)
    result = torch_npu.npu_iou(boxes.npu(), true.npu())
    assert torch.equal(result, torch_npu.npu_iou(boxes.half().npu(), true.half().npu()).float())
    with chips.chip("generic"):
        check(torch_npu.npu_iou, padded_iou, boxes, true, 0)


def loss(kind):
    def cell(true, box):
        a, b = box, true
        left, right = min(a[0], b[0]), max(a[2], b[2])
        top, bottom = min(a[1], b[1]), max(a[3], b[3])
        iou = geometry.iou(a, b)
        if kind == "npu_giou":
            union = geometry.area(a) + geometry.area(b) - geometry.shared_area(a, b)
            return iou - 1 + union / ((right - left) * (bottom - top))
        apart = (a[0] + a[2] - b[0] - b[2]) ** 2 + (a[1] + a[3] - b[1] - b[3]) ** 2
        distance = iou - apart / 4 / ((right - left) ** 2 + (bottom - top) ** 2)
        if kind == "npu_diou":
            return distance
        angles = [torch.atan2(c[2] - c[0], c[3] - c[1]) for c in (a, b)]
        v = 4 / math.pi**2 * (angles[0] - angles[1]) ** 2
        return distance - v * (v / (1 - iou + v)).item()

    def reference(boxes, true, trans, is_cross):
        if trans:
            boxes, true = (torch.cat([b[:2] - b[2:] / 2, b[:2] + b[2:] / 2]) for b in (boxes, true))
        cells = table(cell, true.T, boxes.T)
        cells = cells if is_cross else cells.diagonal()[None]
        return cells.T if kind == "npu_giou" else cells

    return reference


@pytest.mark.parametrize("name", ["npu_giou", "npu_diou", "npu_ciou"])
def test_losses(name):
    operator = getattr(torch_npu, name)
    for dtype in torch.float32, torch.float16:
        pair = [geometry.corner_boxes(4, dtype).T.requires_grad_() for _ in range(2)]
        check(operator, loss(name), *pair, True, False, opcheck=dtype == torch.float32)
    with chips.chip("generic"):
        pair = [geometry.corner_boxes(count).T.requires_grad_() for count in (5, 3)]
        check(operator, loss(name), *pair, False, True)


def test_the_chip_differentiates_only_paired_centred_boxes():
    boxes = to_npu(geometry.corner_boxes(3).T.requires_grad_())
    with pytest.raises(RuntimeError, match="npu_giou: this operator needs trans=True"):
        torch_npu.npu_giou(boxes, boxes)
    result = torch_npu.npu_diou(boxes, boxes)
    with pytest.raises(RuntimeError, match="npu_diou: a gradient needs trans=True"):
        result.sum().backward()


def batched(cell):
    return lambda a, b, **_: torch.stack([table(cell, *pair) for pair in zip(a, b, strict=True)])


def test_rotated_overlaps():
    pair = geometry.turned_boxes(2, 5), geometry.turned_boxes(2, 4)
    check(torch_npu.npu_rotated_overlaps, batched(geometry.turned_shared_area), *pair, opcheck=True)
    check(torch_npu.npu_rotated_iou, batched(geometry.turned_iou), *pair, opcheck=True)
    share = batched(lambda a, b: geometry.turned_shared_area(a, b) / (a[2] * a[3]))
    check(torch_npu.npu_rotated_iou, share, *pair, mode=1)
    with pytest.raises(NotImplementedError, match="npu_rotated_iou: is_cross=False"):
        torch_npu.npu_rotated_iou(*to_npu(pair), is_cross=False)


def test_rotated_boxes_given_by_corners():
    pair = [torch.nn.functional.pad(geometry.corner_boxes(4), (0, 1))[None] for _ in range(2)]
    check(torch_npu.npu_rotated_overlaps, batched(geometry.shared_area), *pair, trans=True)


small = st.integers(1, 4)
on_a_grid = st.tuples(small, small, small, small, st.sampled_from([0, 45, 90, 180, -90]))


@settings(max_examples=60)
@given(on_a_grid, on_a_grid)
def test_rotated_boxes_that_touch_or_coincide(a, b):
    boxes = torch.tensor([[a, b]], dtype=torch.float32)
    check(torch_npu.npu_rotated_overlaps, batched(geometry.turned_shared_area), boxes, boxes)
