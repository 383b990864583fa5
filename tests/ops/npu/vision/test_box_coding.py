import pytest
import torch

import torch_npu
from ops.harness import check
from ops.npu.vision.box_geometry import corner_boxes

STATISTICS = (0.1, -0.1, 0.0, 0.2, 0.5, 0.6, 0.7, 0.8)
DTYPES = (torch.float32, torch.float16)


def centred(x1, y1, x2, y2, extra=0):
    return (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1 + extra, y2 - y1 + extra


def deltas(anchor, true):
    (x, y, w, h), (tx, ty, tw, th) = anchor, true
    return [(tx - x) / w, (ty - y) / h, tw.log() - w.log(), th.log() - h.log()]


def corners(anchor, dx, dy, dw, dh, extra=0):
    x, y, w, h = anchor
    x, y, w, h = x + dx * w, y + dy * h, w * dw.exp() - extra, h * dh.exp() - extra
    return [x - w / 2, y - h / 2, x + w / 2, y + h / 2]


@pytest.mark.parametrize("dtype", DTYPES)
def test_bounding_boxes(dtype):
    def encode(anchors, true, *s):
        found = deltas(centred(*anchors.T, 1), centred(*true.T, 1))
        return torch.stack([(d - s[i]) / s[4 + i] for i, d in enumerate(found)], dim=1)

    def decode(rois, coded, *s):
        dx, dy, dw, dh = (d * s[4 + i] + s[i] for i, d in enumerate(coded.T))
        dw, dh = (d.exp().clamp(0.5, 2).log() for d in (dw, dh))
        found = corners(centred(*rois.T, 1), dx, dy, dw, dh, 1)
        return torch.stack([c.clamp(0, (14, 11)[i % 2]) for i, c in enumerate(found)], dim=1)

    anchors, true, once = corner_boxes(9, dtype), corner_boxes(9, dtype), dtype == torch.float32
    check(torch_npu.npu_bounding_box_encode, encode, anchors, true, *STATISTICS, opcheck=once)
    args = anchors, torch.randn(9, 4, dtype=dtype), *STATISTICS, [12, 15], 0.5
    check(torch_npu.npu_bounding_box_decode, decode, *args, opcheck=once)


def test_rotated_boxes():
    def slope(boxes):
        return torch.tan(boxes[:, 4] * torch.pi / 180)

    def encode(anchors, true, weight):
        found = deltas(*(centred(*boxes[:, :4].unbind(1)) for boxes in (anchors, true)))
        return torch.stack([*found, slope(true) - slope(anchors)], dim=1) * weight[:, None]

    def decode(anchors, coded, weight):
        *moves, turn = (coded / weight[:, None]).unbind(1)
        angle = torch.atan(slope(anchors) + turn) * 180 / torch.pi
        return torch.stack([*corners(centred(*anchors[:, :4].unbind(1)), *moves), angle], dim=1)

    anchors, true = (
        torch.cat([corner_boxes(6), torch.rand(6, 1) * 120 - 60], 1).reshape(2, 3, 5).mT
        for _ in range(2)
    )
    weight = torch.rand(5) + 1
    coded = check(torch_npu.npu_rotated_box_encode, encode, anchors, true, weight, opcheck=True)
    check(torch_npu.npu_rotated_box_decode, decode, anchors, coded.cpu(), weight, opcheck=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_yolo_boxes(dtype):
    def reference(anchors, true, stride):
        (x, y, w, h), (tx, ty, tw, th) = centred(*anchors.T), centred(*true.T)
        places = [(d / stride + 0.5).clamp(1e-6, 1 - 1e-6) for d in (tx - x, ty - y)]
        return torch.stack([*places, (tw / w).log(), (th / h).log()], dim=1)

    args = corner_boxes(9, dtype), corner_boxes(9, dtype), torch.randint(2, 16, (9,)).int()
    check(torch_npu.npu_yolo_boxes_encode, reference, *args, opcheck=dtype == torch.float32)
    with pytest.raises(RuntimeError, match="stride has dtype int64"):
        torch_npu.npu_yolo_boxes_encode(args[0].npu(), args[1].npu(), args[2].long().npu())


def test_anchor_response_flags():
    def reference(boxes, size, stride, anchors):
        flags = torch.zeros(*size, anchors, dtype=torch.uint8)
        for x, y, _, _ in (centred(*box) for box in boxes.tolist()):
            flags[min(int(y / stride[1]), size[0] - 1), min(int(x / stride[0]), size[1] - 1)] = 1
        return flags.flatten()

    args = corner_boxes(6), [4, 5], [2, 3], 3
    check(torch_npu.npu_anchor_response_flags, reference, *args, opcheck=True)


@pytest.mark.parametrize("assign_all", [True, False])
def test_grid_assign_positive(assign_all):
    def reference(assigned, overlaps, flags, best, best_true, true_best, true_best_box, count, *_):
        assigned = assigned.clone()
        for box in flags.nonzero().flatten():
            if best[box] > 0.6:
                assigned[box] = best_true[box] + 1
            for true in range(count):
                tied = overlaps[true, box] == true_best[true]
                if true_best[true] > 0.1 and (tied if assign_all else true_best_box[true] == box):
                    assigned[box] = true + 1
        return assigned

    overlaps = torch.randint(0, 4, (4, 24)) / 4
    (best, best_true), (true_best, true_best_box) = overlaps.max(0), overlaps.max(1)
    tensors = -torch.ones(24), overlaps, (torch.rand(24) < 0.8).byte(), best, best_true.int()
    args = *tensors, true_best, true_best_box.int(), 3, 0.6, 0.1, assign_all
    check(torch_npu.npu_grid_assign_positive, reference, *args, opcheck=assign_all)
