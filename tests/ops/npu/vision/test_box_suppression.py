import pytest
import torch

import torch_npu
from ops.harness import check
from ops.npu.vision import box_geometry as geometry


def greedy(boxes, scores, lowest, threshold, iou=geometry.iou):
    kept = []
    for i in sorted(range(len(boxes)), key=lambda i: -scores[i]):
        if scores[i] > lowest and all(iou(boxes[i], boxes[j]) <= threshold for j in kept):
            kept.append(i)
    return kept


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(("most", "pad"), [(3, False), (20, False), (20, True)])
def test_nms_v4(most, pad):
    def reference(boxes, scores, most, threshold, lowest, pad):
        kept = greedy(boxes[:, [2, 1, 0, 3]], scores, lowest, threshold)[:most]
        assert most == 3 or len(kept) < most
        return int32(kept + [0 if pad else -1] * (most - len(kept))), int32(len(kept))

    boxes = geometry.corner_boxes(20)[:, [2, 1, 0, 3]]  # the other diagonal
    args = boxes, torch.rand(20), most, torch.tensor(0.2), torch.tensor(0.3), pad
    check(torch_npu.npu_nms_v4, reference, *args, opcheck=most == 3)


def test_nms_with_mask():
    def reference(rows, threshold):
        kept = greedy(rows, rows[:, 4], 0, threshold)
        assert 0 < len(kept) < 12
        return rows[:, :5], torch.arange(12), torch.tensor([i in kept for i in range(12)]).byte()

    rows = torch.cat([geometry.corner_boxes(12), torch.linspace(1, 0.1, 48).reshape(12, 4)], dim=1)
    check(torch_npu.npu_nms_with_mask, reference, rows, 0.2, opcheck=True)


@pytest.mark.parametrize(("mode", "most", "threshold"), [(0, -1, 0.2), (0, -1, 0.0), (1, 4, 0.2)])
def test_nms_rotated(mode, most, threshold):
    boxes, scores = geometry.turned_boxes(15), torch.rand(15)
    kept = greedy(boxes, scores, 0.1, threshold, geometry.turned_iou)[: most if most > 0 else None]
    if mode == 1:
        centre, size, angle = boxes.split(2, dim=1)
        boxes = torch.cat([centre - size / 2, centre + size / 2, -angle], dim=1)
    args = boxes, scores, threshold, 0.1, most, mode
    expected = int32(kept), int32([len(kept)])
    check(torch_npu.npu_nms_rotated, lambda *_: expected, *args, opcheck=mode == 1)


def batch_nms(boxes, scores, lowest, threshold, per_class, total):
    rows, counts = boxes.new_zeros(len(boxes), total, 6), []
    for image in range(len(boxes)):
        found = []
        for label in range(scores.shape[2]):
            own, ranks = boxes[image, :, label % boxes.shape[2]], scores[image, :, label]
            kept = greedy(own, ranks, lowest, threshold)[:per_class]
            found += [[*own[i], ranks[i], label] for i in kept]
        found = sorted(found, key=lambda row: -row[4])[:total]
        rows[image, : len(found)] = torch.tensor(found)
        counts.append(len(found))
    return rows[..., :4], rows[..., 4], rows[..., 5], int32(counts)


@pytest.mark.parametrize(("sets", "total"), [(1, 5), (3, 12)])
def test_batch_nms(sets, total):
    boxes, scores = geometry.corner_boxes(16 * sets).reshape(2, 8, sets, 4), torch.rand(2, 8, 3)
    check(torch_npu.npu_batch_nms, batch_nms, boxes, scores, 0.3, 0.2, 3, total, opcheck=sets == 1)
    with pytest.raises(NotImplementedError, match="npu_batch_nms: transpose_box=True"):
        torch_npu.npu_batch_nms(boxes.npu(), scores.npu(), 0.3, 0.2, 3, total, transpose_box=True)
