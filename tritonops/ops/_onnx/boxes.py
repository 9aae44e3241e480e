"""Upright boxes. Points and sizes have (x, y) on their last axis."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tritonops._core.dtypes import compute_dtype


class Boxes(NamedTuple):
    low: Tensor
    high: Tensor
    size: Tensor


def degenerate_boxes(boxes: Tensor) -> Tensor:
    boxes = boxes.to(compute_dtype(boxes)) if boxes.is_floating_point() else boxes.long()
    sound = boxes[:, :2] < boxes[:, 2:]
    if boxes.is_floating_point():
        sound &= (boxes[:, :2] > -math.inf) & (boxes[:, 2:] < math.inf)
    return ~(sound[:, 0] & sound[:, 1])


def box_overlap(boxes1: Tensor, boxes2: Tensor, measure: str, fmt: str, eps: float) -> Tensor:
    dtype = compute_dtype(boxes1, boxes2)
    rows, columns = _read(boxes1.to(dtype).unsqueeze(-2), fmt), _read(boxes2.to(dtype).unsqueeze(-3), fmt)
    return _measure(rows, columns, measure, eps, 0)


def box_loss(boxes1: Tensor, boxes2: Tensor, measure: str, eps: float, summed: bool) -> Tensor:
    dtype = compute_dtype(boxes1, boxes2)
    losses = 1 - _measure(_read(boxes1.to(dtype), "xyxy"), _read(boxes2.to(dtype), "xyxy"), measure, eps, eps)
    return losses.sum() if summed else losses


def _read(boxes: Tensor, fmt: str) -> Boxes:
    point, other = boxes[..., :2], boxes[..., 2:]
    if fmt == "xyxy":
        return Boxes(point, other, other - point)
    return Boxes(point, point + other, other) if fmt == "xywh" else Boxes(point - other / 2, point + other / 2, other)


def _measure(a: Boxes, b: Boxes, measure: str, eps: float, pad: float) -> Tensor:
    shared = _area((a.high.minimum(b.high) - a.low.maximum(b.low)).clamp(min=0))
    if measure in ("first", "second"):
        return _share(shared, _area(a.size if measure == "first" else b.size))
    union = _area(a.size) + _area(b.size) - shared + pad
    result = iou = _share(shared, union)
    hull = (a.high.maximum(b.high) - a.low.minimum(b.low)).clamp(min=0)
    if measure == "generalized":
        result = result - _share(_area(hull) + pad - union, _area(hull) + pad)
    if measure in ("distance", "complete"):
        apart = (a.low + a.high) / 2 - (b.low + b.high) / 2
        result = result - _share(_squared_length(apart), _squared_length(hull) + eps)
    if measure == "complete":
        unlike = 4 / math.pi**2 * (_slant(a.size) - _slant(b.size)).square()
        result = result - _share(unlike, 1 - iou + unlike + eps) * unlike
    return result


def _area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]


def _squared_length(vector: Tensor) -> Tensor:
    return vector[..., 0].square() + vector[..., 1].square()


def _share(part: Tensor, whole: Tensor) -> Tensor:
    return torch.where(whole == 0, 0, part / whole)


def _slant(size: Tensor) -> Tensor:
    width, height = size[..., 0], size[..., 1]
    return torch.where((width == 0) & (height == 0), 0, (width / height).atan())
