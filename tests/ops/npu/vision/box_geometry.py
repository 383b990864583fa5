"""Overlaps of single boxes, in plain Python."""

import math

import torch


def corner_boxes(count, dtype=torch.float32):
    low = torch.rand(count, 2) * 10
    return torch.cat([low, low + 1 + torch.rand(count, 2) * 8], dim=1).to(dtype)


def turned_boxes(*shape):
    return torch.rand(*shape, 5) * torch.tensor([9, 9, 8, 8, 360]) + torch.tensor(
        [0, 0, 1, 1, -180]
    )


def area(box, margin=0.0):
    return (box[2] - box[0] + margin) * (box[3] - box[1] + margin)


def shared_area(a, b):
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    return max(width, 0) * max(height, 0)


def iou(a, b):
    return shared_area(a, b) / (area(a) + area(b) - shared_area(a, b))


def outline(box):
    x, y, width, height, degrees = map(float, box)
    turn = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
    signs = (1, 1), (-1, 1), (-1, -1), (1, -1)
    return [complex(x, y) + turn * complex(i * width, j * height) / 2 for i, j in signs]


def edges(points):
    return zip(points, points[1:] + points[:1], strict=True)


def cross(a, b):
    return (a.conjugate() * b).imag


def turned_shared_area(a, b):
    """Sutherland and Hodgman's clipping."""
    points = outline(a)
    for start, end in edges(outline(b)):
        clipped = []
        for p, q in edges(points):
            side_p, side_q = cross(end - start, p - start), cross(end - start, q - start)
            if side_p >= 0:
                clipped.append(p)
            if side_p * side_q < 0:
                clipped.append(p + (q - p) * side_p / (side_p - side_q))
        points = clipped
    return sum(cross(p, q) for p, q in edges(points)) / 2


def turned_iou(a, b):
    shared = turned_shared_area(a, b)
    return shared / float(a[2] * a[3] + b[2] * b[3] - shared)
