"""Rotated boxes as polygons, their overlap, and pairs of them that are hard to intersect."""

import math

import numpy as np
import torch

SIGNS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])


def corners_of(boxes, fmt):
    """[..., 4, 2] in float64. `fmt` is one of torchvision's, or "radians" for MMCV's clockwise boxes."""
    boxes = boxes.double().numpy()
    point = boxes[..., :2]
    if fmt == "xyxyxyxy":
        top, right = boxes[..., 2:4] - point, boxes[..., 4:6] - boxes[..., 2:4]
        size, angle = np.linalg.norm(np.stack([top, right], -2), axis=-1), np.arctan2(top[..., 1], top[..., 0])
    else:
        size, angle = boxes[..., 2:4], boxes[..., 4] if fmt == "radians" else -np.radians(boxes[..., 4])
    offsets = (SIGNS + (fmt in ("xywhr", "xyxyxyxy"))) * size[..., None, :] / 2
    turned = (offsets[..., 0] + 1j * offsets[..., 1]) * np.exp(1j * angle)[..., None]
    return point[..., None, :] + np.stack([turned.real, turned.imag], -1)


def cross(a, b):
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def area(polygons):
    spokes = polygons - polygons[:, :1]
    return cross(spokes, np.roll(spokes, -1, 1)).sum(1) / 2


def clipped(polygons, start, end):
    """What lies left of a line, of each of [N, V, 2], after Sutherland and Hodgman. Spare places repeat a vertex."""
    side = cross((end - start)[:, None], polygons - start[:, None])
    following, next_side = np.roll(polygons, -1, 1), np.roll(side, -1, 1)
    crosses = (side >= 0) != (next_side >= 0)
    crossings = polygons + (side / np.where(crosses, side - next_side, 1))[..., None] * (following - polygons)
    points = np.stack([polygons, crossings], 2).reshape(len(polygons), -1, 2)
    kept = np.stack([side >= 0, crosses], 2).reshape(len(polygons), -1)
    order = np.argsort(~kept, axis=1, kind="stable")[:, : max(kept.sum(1).max(), 1)]
    order = np.where(np.take_along_axis(kept, order, 1), order, order[:, :1])
    return np.take_along_axis(points, order[..., None], 1)


def common_area(first, second):
    """Of two [N, 4, 2] convex polygons. It computes in their type, so it is exact for arrays of `Fraction`."""
    smaller = np.minimum(area(first), area(second))
    for corner in range(4):
        first = clipped(first, second[:, corner - 1], second[:, corner])
    return np.clip(area(first), 0, smaller)  # a point has no edges to clip by, and a segment leaves rounding errors


def exact_overlap(boxes1, boxes2, fmt, mode="iou"):
    """The IoU or IoF of boxes that broadcast, in float64. test_polygons.py holds it to rational arithmetic."""
    pair = np.stack(np.broadcast_arrays(corners_of(boxes1, fmt), corners_of(boxes2, fmt)))
    first, second = (pair - pair[0, ..., :1, :]).reshape(2, -1, 4, 2)
    common = common_area(first, second)
    whole = area(first) + (area(second) - common if mode == "iou" else 0)
    overlap = common / np.where(whole == 0, 1, whole)  # rounded corners can leave two empty boxes
    return torch.from_numpy(overlap).view(pair.shape[1:-2])


def hard_pairs(count, seed=0):
    """Two float64 [count, 5] in radians. Ten relations take turns, over ordinary, thin, far, and thin and far boxes."""
    rng = np.random.default_rng(seed)
    relation, thin, far = np.arange(count) % 10, np.arange(count) // 10 % 2 == 1, np.arange(count) // 20 % 2 == 1
    width = np.exp(rng.uniform(0, 7, count))
    height = width * np.where(thin, 1e-3, rng.uniform(0.1, 1, count))
    angle = np.where(rng.random(count) < 0.2, rng.integers(-8, 9, count) * math.pi / 4, rng.uniform(-7, 7, count))
    x, y = rng.uniform(0, 1000, (2, count)) + 20_000 * far
    u, v, w = rng.uniform(-1, 1, (3, count))
    part, zero = (1.1 + w) / 2.2, np.zeros(count)
    # A move along the width and along the height, the other box's width and height, and a turn.
    relations = [
        (zero, zero, width, height, zero),  # identical
        (zero, zero, width, height, 1e-6 * u),  # all but identical
        (zero, zero, width, height, zero + math.pi),  # half a turn
        (zero, zero, height, width, zero + math.pi / 2),  # a quarter turn, sides swapped
        (zero, zero, width * part, height, zero),  # nested between two shared edges
        (u * width * (1 - part) / 2, v * height * (1 - part) / 2, width * part, height * part, zero),  # nested
        (u * width, zero, width, height, zero),  # slid along an edge
        (np.where(u > 0, u * width, width), np.where(v > 0, height, v * height), width, height, zero),  # often touching
        (u * width / 2, v * height, width * (0.5 + part), height, w * height / width),  # nearly parallel
        (u * width / 2, v * width / 2, width * 2 * part, height * (1.1 + u), 3 * w),  # any
    ]
    along, across, *size, turn = np.array(relations)[relation, :, np.arange(count)].T
    move = (along + 1j * across) * np.exp(1j * angle)
    first, second = [x, y, width, height, angle], [x + move.real, y + move.imag, *size, angle + turn]
    return torch.tensor(np.stack(first, 1)), torch.tensor(np.stack(second, 1))
