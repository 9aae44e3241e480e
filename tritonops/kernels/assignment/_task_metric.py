"""How well an anchor suits an object: whether it is inside, their overlap, and the logarithm of their metric.

All three decide, so their arithmetic is the reference's, operation for operation. Launch without fusion.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonops.kernels.boxes._gaussians import gaussians_of, load_five, probiou
from tritonops.kernels.boxes._loading import load_four
from tritonops.kernels.common.arithmetic import INFINITY, all_finite, atan, divide, log, rounded, sin_cos

IOU_EPS, ASPECT_SCALE = tl.constexpr(1e-7), tl.constexpr(4 / math.pi**2)


class Scene(NamedTuple):
    """The operator's tensors as views, and their sizes."""

    scores: Any
    boxes: Any
    points: Any
    labels: Any
    truths: Any
    mask: Any
    anchors: Any
    objects: Any
    classes: Any


@triton.jit
def load_box(boxes, image, row, mask, ROTATED: tl.constexpr, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    at = boxes.data + image * boxes.batch_stride + row.to(tl.int64) * boxes.row_stride
    if ROTATED:
        return load_five(at, boxes.column_stride, mask, DTYPE)
    else:
        return load_four(at, boxes.column_stride, mask, DTYPE)


@triton.jit
def load_label(scene, image, truth) -> tuple[tl.tensor, tl.tensor]:
    """An object's class, or 0, and whether it has one."""
    at = scene.labels.data + image * scene.labels.row_stride + truth.to(tl.int64) * scene.labels.column_stride
    label = tl.load(at)
    label = label.to(tl.int64 if label.dtype.is_int() else tl.float64 if label.dtype == tl.float64 else tl.float32)
    known = (label >= 0) & (label < scene.classes)
    return tl.where(known, label, 0).to(tl.int64), known


@triton.jit
def region_of(truth, min_side, small_side) -> tuple[tl.tensor, ...]:
    """What `is_inside` takes."""
    if len(truth) == 5:
        width, height = truth[2], truth[3]
    else:
        width, height = truth[2] - truth[0], truth[3] - truth[1]
    half_width = tl.where(width < small_side, min_side, width) * 0.5
    half_height = tl.where(height < small_side, min_side, height) * 0.5
    if len(truth) == 5:
        sin, cos = sin_cos(truth[4])
        return truth[0], truth[1], half_width, half_height, sin.to(min_side.dtype), cos.to(min_side.dtype)
    else:
        x, y = (truth[0] + truth[2]) * 0.5, (truth[1] + truth[3]) * 0.5
        return x - half_width, y - half_height, x + half_width, y + half_height


@triton.jit
def is_inside(scene, region, anchor) -> tl.tensor:
    """False past the last anchor."""
    points, present = scene.points, anchor < scene.anchors
    at = points.data + anchor.to(tl.int64) * points.row_stride
    x, y = tl.load(at, present).to(region[0].dtype), tl.load(at + points.column_stride, present).to(region[0].dtype)
    if len(region) == 6:
        dx, dy, sin, cos = x - region[0], y - region[1], region[4], region[5]
        return present & (tl.abs(dx * cos + dy * sin) <= region[2]) & (tl.abs(dy * cos - dx * sin) <= region[3])
    else:
        return present & (x > region[0]) & (x < region[2]) & (y > region[1]) & (y < region[3])


@triton.jit
def shape_of(truth) -> tuple[tl.tensor, ...]:
    """The part of `measure` that depends on the object alone."""
    if len(truth) == 5:
        return gaussians_of(truth)
    else:
        return truth


@triton.jit
def measure(scene, image, anchor, mask, truth, label, alpha, beta) -> tuple[tl.tensor, tl.tensor]:
    """For the `shape_of` an object: the overlap, at least 0, and the metric's logarithm, or -inf outside `mask`."""
    DTYPE: tl.constexpr = alpha.dtype
    box, scores = load_box(scene.boxes, image, anchor, mask, len(truth) > 4, DTYPE), scene.scores
    at = scores.data + image * scores.batch_stride + label * scores.column_stride
    score = tl.load(at + anchor.to(tl.int64) * scores.row_stride, mask, 0).to(DTYPE)
    if len(truth) > 4:
        overlap = probiou(truth, gaussians_of(box), rounded(IOU_EPS, DTYPE))
    else:
        overlap = _complete_iou(truth, box)
    overlap = tl.where((overlap > 0) & (overlap < INFINITY) & all_finite(box), overlap, 0)
    return overlap, tl.where(mask, _log_of_power(score, alpha) + _log_of_power(overlap, beta), -INFINITY)


@triton.jit
def _complete_iou(a, b) -> tl.tensor:
    eps = rounded(IOU_EPS, b[0].dtype)
    a_width, a_height, b_width, b_height = a[2] - a[0], a[3] - a[1] + eps, b[2] - b[0], b[3] - b[1] + eps
    common = tl.maximum(tl.minimum(a[2], b[2]) - tl.maximum(a[0], b[0]), 0)
    common *= tl.maximum(tl.minimum(a[3], b[3]) - tl.maximum(a[1], b[1]), 0)
    iou = divide(common, a_width * a_height + b_width * b_height - common + eps)
    width, height = tl.maximum(a[2], b[2]) - tl.minimum(a[0], b[0]), tl.maximum(a[3], b[3]) - tl.minimum(a[1], b[1])
    dx, dy = b[0] + b[2] - a[0] - a[2], b[1] + b[3] - a[1] - a[3]
    distance = divide((dx * dx + dy * dy) * 0.25, width * width + height * height + eps)
    turn = atan(divide(b_width, b_height)) - atan(divide(a_width, a_height))
    v = turn * turn * ASPECT_SCALE
    return iou - (distance + v * divide(v, 1 - iou + v + eps))


@triton.jit
def _log_of_power(base, exponent) -> tl.tensor:
    least = tl.full((), 2.0**-1022 if base.dtype == tl.float64 else 2.0**-126, base.dtype)
    usable = (base >= least) & (base < INFINITY)
    return tl.where(usable, exponent * log(base), tl.where(exponent == 0, 0.0, -INFINITY))
