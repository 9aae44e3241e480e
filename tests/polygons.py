"""Rotated boxes as shapely polygons, and pairs of them that are hard to intersect."""

import math

import numpy as np
import shapely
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


def exact_overlap(boxes1, boxes2, fmt, mode="iou"):
    """Shapely's IoU or IoF, in float64, of boxes that broadcast."""
    first, second = corners_of(boxes1, fmt), corners_of(boxes2, fmt)
    origin = first[..., :1, :]
    first, second = shapely.polygons(first - origin), shapely.polygons(second - origin)
    common = shapely.area(shapely.intersection(first, second))
    whole = shapely.area(first) + (shapely.area(second) - common if mode == "iou" else 0)
    return torch.from_numpy(common / np.where(whole == 0, 1, whole))  # rounded corners can leave two empty boxes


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
