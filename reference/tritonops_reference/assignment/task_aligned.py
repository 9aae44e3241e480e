"""Task-aligned assignment (Feng et al., 2021), under the rules of Ultralytics' YOLO.

Only the pairs of an object and an anchor inside it are measured, a few objects at a time. Metrics are ranked by their
logarithms, which can't underflow.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tritonops_reference.boxes._gaussians import gaussians_of, probiou
from tritonops_reference.common.atan import atan
from tritonops_reference.common.log import log
from tritonops_reference.common.sin_cos import sin_cos
from tritonops_reference.common.types import Array, compute_type

PAIRS_PER_BLOCK = 1 << 20
IOU_EPS = 1e-7


class Pairs(NamedTuple):
    truth: Array
    anchor: Array
    overlap: Array
    rank: Array  # the metric's logarithm; -inf for a metric that is 0 or not finite

    def take(self, which: Array) -> "Pairs":
        return Pairs(*(part[which] for part in self))

    def best_of_each_truth(self, count: int) -> "Pairs":
        ordered = self.take(np.lexsort((self.anchor, -self.rank, self.truth)))
        place = np.arange(len(ordered.truth)) - np.searchsorted(ordered.truth, ordered.truth)
        return ordered.take((place < count) & (ordered.rank > -np.inf))

    def closest_for_each_anchor(self) -> "Pairs":
        ordered = self.take(np.lexsort((self.truth, -self.overlap.astype(np.float32), self.anchor)))
        return ordered.take(np.unique(ordered.anchor, return_index=True)[1])

    def __add__(self, other: "Pairs") -> "Pairs":  # type: ignore[override]
        return Pairs(*map(np.concatenate, zip(self, other, strict=True)))


@np.errstate(all="ignore")
def task_aligned_assign(
    pd_scores: Array, pd_bboxes: Array, anc_points: Array, gt_labels: Array, gt_bboxes: Array, mask_gt: Array,
    topk: int, topk2: int | None, alpha: float, beta: float, min_side: float, small_side: float, eps: float,
) -> tuple[Array, Array, Array, Array, Array]:  # fmt: skip
    """Each anchor's label, box and scores, whether it is foreground, and its object."""
    dtype, (images, anchors, classes) = compute_type(pd_scores, pd_bboxes, anc_points, gt_bboxes), pd_scores.shape
    scores, foreground = np.zeros(pd_scores.shape, dtype), np.zeros((images, anchors), bool)
    owners = np.zeros((images, anchors), np.int64)
    if not gt_bboxes.shape[1]:
        return owners + classes, np.zeros(pd_bboxes.shape, dtype), scores, foreground, owners

    known = (gt_labels[..., 0].astype(np.float64) >= 0) & (gt_labels[..., 0].astype(np.float64) < classes)
    labels, truths = np.where(known, gt_labels[..., 0], 0).astype(np.int64), gt_bboxes.astype(dtype)
    for image in range(images):
        (real,) = np.nonzero(known[image] & (mask_gt[image, :, 0] != 0))
        chosen = closest = Pairs(real[:0], real[:0], np.zeros(0, dtype), np.zeros(0, dtype))
        for truth, anchor in _inside(truths[image], real, anc_points.astype(dtype), min_side, small_side):
            overlap = _overlap(truths[image, truth], pd_bboxes[image, anchor].astype(dtype))
            score = pd_scores[image, anchor, labels[image, truth]].astype(dtype)
            pairs = Pairs(truth, anchor, overlap, _log_of_power(score, alpha) + _log_of_power(overlap, beta))
            chosen, closest = chosen + pairs.best_of_each_truth(topk), (closest + pairs).closest_for_each_anchor()

        claims = np.bincount(chosen.anchor, minlength=anchors)
        final = chosen.take(claims[chosen.anchor] == 1) + closest.take(claims[closest.anchor] > 1)
        final = final if topk2 is None else final.best_of_each_truth(topk2)
        foreground[image, final.anchor], owners[image, final.anchor] = True, final.truth
        scores[image, final.anchor, labels[image, final.truth]] = _target_scores(final, truths.shape[1], eps)
    rows = np.arange(images)[:, None]
    return labels[rows, owners], truths[rows, owners], scores, foreground, owners


def _inside(
    truths: Array, real: Array, points: Array, min_side: float, small_side: float
) -> Iterator[tuple[Array, Array]]:
    """The `real` objects and the anchors inside them, as pairs. A rotated object includes its edge."""
    step, rotated = max(PAIRS_PER_BLOCK // max(len(points), 1), 1), truths.shape[1] == 5
    x, y = np.ascontiguousarray(points.T)
    for some in np.split(real, range(step, len(real), step)):
        box = truths[some].T[..., None]
        centre, size = (box[:2], box[2:4]) if rotated else ((box[:2] + box[2:]) / 2, box[2:] - box[:2])
        half = np.where(size < truths.dtype.type(small_side), truths.dtype.type(min_side), size) / 2
        if rotated:
            (sin, cos), dx, dy = (part.astype(truths.dtype) for part in sin_cos(box[4])), x - centre[0], y - centre[1]
            inside = (np.abs(dx * cos + dy * sin) <= half[0]) & (np.abs(dy * cos - dx * sin) <= half[1])
        else:
            low, high = centre - half, centre + half
            inside = (x > low[0]) & (x < high[0]) & (y > low[1]) & (y < high[1])
        row, anchor = np.nonzero(inside & np.isfinite(box).all(0))
        yield some[row], anchor


def _overlap(truths: Array, boxes: Array) -> Array:
    """Row by row, and 0 unless it is positive and both boxes are finite."""
    if truths.shape[1] == 4:
        overlap = _complete_iou(truths.T, boxes.T)
    else:
        overlap = probiou(gaussians_of(truths, truths.dtype), gaussians_of(boxes, boxes.dtype), IOU_EPS)
    return np.where((overlap > 0) & (overlap < np.inf) & np.isfinite(boxes).all(1), overlap, 0)


def _complete_iou(a: Array, b: Array) -> Array:
    """With YOLO's guards against a division by 0."""
    real = a.dtype.type
    eps = real(IOU_EPS)
    (a_width, a_height), (b_width, b_height) = ((box[2] - box[0], box[3] - box[1] + eps) for box in (a, b))
    common = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0).prod(0)
    iou = common / (a_width * a_height + b_width * b_height - common + eps)
    hull, apart = np.maximum(a[2:], b[2:]) - np.minimum(a[:2], b[:2]), b[:2] + b[2:] - a[:2] - a[2:]
    distance = np.square(apart).sum(0) / 4 / (np.square(hull).sum(0) + eps)
    v = real(4 / math.pi**2) * np.square(atan(b_width / b_height) - atan(a_width / a_height))
    return iou - (distance + v * (v / (1 - iou + v + eps)))


def _log_of_power(base: Array, exponent: float) -> Array:
    """A base below the normal numbers counts as 0, and anything to the power of 0 is 1."""
    usable = (base >= np.finfo(base.dtype).tiny) & (base < np.inf)
    return np.where(usable, base.dtype.type(exponent) * log(base), -np.inf if exponent else 0).astype(base.dtype)


def _target_scores(pairs: Pairs, objects: int, eps: float) -> Array:
    """Metrics, scaled so that an object's highest becomes its highest overlap."""
    metric, (peak_metric, peak_overlap) = np.exp(pairs.rank).astype(np.float64), np.zeros((2, objects))
    np.maximum.at(peak_metric, pairs.truth, metric)
    np.maximum.at(peak_overlap, pairs.truth, pairs.overlap)
    return np.where(metric > 0, metric / (peak_metric[pairs.truth] + eps) * peak_overlap[pairs.truth], 0)
