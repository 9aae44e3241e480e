"""Greedy non-maximum suppression."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tritonops_reference.boxes._rectangles import Rectangles, meeting_pairs, overlap, rectangles_of
from tritonops_reference.boxes.quadrilaterals import meeting_hulls, paired_overlap
from tritonops_reference.common.types import Array, compute_type

# Pairs are examined BLOCK candidates by KEPT_BLOCK kept boxes at a time, which bounds memory and stays in cache.
BLOCK, KEPT_BLOCK = 256, 2048


class Geometry(NamedTuple):
    """What the numbers of a box mean. By default they are (x1, y1, x2, y2)."""

    inclusive: bool = False  # the second corner is a pixel inside the box, so every side is one longer
    unordered: bool = False  # either end of a side may come first
    rotated_format: str | None = None  # one that `rectangles_of` reads, or "quadrilateral"


UPRIGHT = Geometry()


def nms(
    boxes: Array,
    scores: Array,
    iou_threshold: float,
    max_output: int | None = None,
    idxs: Array | None = None,
    score_threshold: float | None = None,
    inclusive: bool = False,
    unordered: bool = False,
) -> Array:
    """Indices of the boxes that are kept, best first. Boxes with different `idxs` leave each other alone."""
    order = best_first(scores, score_threshold)
    return _by_class(boxes, order, iou_threshold, max_output, idxs, Geometry(inclusive, unordered))


def nms_rotated(
    boxes: Array, scores: Array, iou_threshold: float, max_output: int | None, idxs: Array | None, fmt: str
) -> Array:
    return _by_class(boxes, best_first(scores), iou_threshold, max_output, idxs, Geometry(rotated_format=fmt))


def nms_quadri(boxes: Array, scores: Array, iou_threshold: float, max_output: int | None, idxs: Array | None) -> Array:
    return nms_rotated(boxes, scores, iou_threshold, max_output, idxs, "quadrilateral")


def _by_class(
    boxes: Array, order: Array, iou_threshold: float, max_output: int | None, idxs: Array | None, geometry: Geometry
) -> Array:
    if idxs is None or max_output is not None:
        return greedy(boxes, order, iou_threshold, limit=max_output, labels=idxs, geometry=geometry)
    # With no limit to reach, classes can be taken one after another, which spares most comparisons.
    keep = np.zeros(len(boxes), bool)
    for group in _whole_classes(order, idxs):
        kept = greedy(boxes[group], np.arange(len(group)), iou_threshold, labels=idxs[group], geometry=geometry)
        keep[group[kept]] = True
    return order[keep[order]]


def _whole_classes(order: Array, labels: Array) -> list[Array]:
    """`order` split by class. Small classes share a part, so that many of them don't mean many Python steps."""
    grouped = order[np.argsort(labels[order], kind="stable")]
    labels = labels[grouped]
    return np.split(grouped, np.unique(np.searchsorted(labels, labels[BLOCK::BLOCK])))


def nms_padded(
    boxes: Array,
    scores: Array,
    iou_threshold: float,
    max_output: int,
    idxs: Array | None = None,
    score_threshold: float | None = None,
) -> tuple[Array, Array]:
    """For each image, the indices that `nms` keeps, padded with -1, and their number."""
    indices = np.full((len(boxes), max_output), -1, np.int64)
    for image, row in enumerate(indices):
        labels = None if idxs is None else idxs[image]
        kept = nms(boxes[image], scores[image], iou_threshold, max_output, labels, score_threshold)
        row[: len(kept)] = kept
    return indices, (indices >= 0).sum(axis=1, dtype=np.int64)


@np.errstate(over="ignore")
def best_first(scores: Array, threshold: float | None = None) -> Array:
    """Indices by falling score, NaN first and ties by rising index. With a threshold, only scores above it."""
    scores = scores.astype(compute_type(scores) if scores.dtype.kind == "f" else np.float64)
    indices = np.arange(len(scores)) if threshold is None else np.flatnonzero(scores > scores.dtype.type(threshold))
    indices = indices[::-1]
    return indices[np.argsort(scores[indices], kind="stable")][::-1]


def greedy(
    boxes: Array,
    order: Array,
    iou_threshold: float,
    *,
    limit: int | None = None,
    labels: Array | None = None,
    geometry: Geometry = UPRIGHT,
) -> Array:
    """Visits `order` and keeps each box that no kept box suppresses, until `limit` are kept."""
    above = _comparison(boxes, geometry, iou_threshold)

    def is_suppressed(first: Array, second: Array) -> Array:
        return above(first, second, None if labels is None else labels[first, None] == labels[second])

    kept, count = np.empty(len(order), np.int64), 0
    for start in range(0, len(order), BLOCK):
        if limit is not None and count >= limit:
            break
        block = order[start : start + BLOCK]
        for first in range(0, count, KEPT_BLOCK):
            block = block[~is_suppressed(block, kept[first : min(first + KEPT_BLOCK, count)]).any(axis=1)]
        victims = np.triu(is_suppressed(block, block).T, 1)
        alive = np.ones(len(block), bool)
        for box in np.flatnonzero(victims.any(axis=1)):
            if alive[box]:
                alive[victims[box]] = False
        block = block[alive]
        kept[count : count + len(block)] = block
        count += len(block)
    return kept[:count][:limit]


def _comparison(boxes: Array, geometry: Geometry, threshold: float) -> Callable[[Array, Array, Array | None], Array]:
    """A function of candidates [N], earlier boxes [M] and `rivals` [N, M]: which rivals overlap by too much."""
    if geometry.rotated_format == "quadrilateral":
        corners = boxes.astype(compute_type(boxes), copy=False)
        return lambda a, b, rivals: _quadrilateral_overlap_above(corners[a], corners[b], threshold, rivals)
    if geometry.rotated_format:
        rectangles = rectangles_of(boxes, geometry.rotated_format, compute_type(boxes))
        return lambda a, b, rivals: _rotated_overlap_above(rectangles.take(a), rectangles.take(b), threshold, rivals)
    edges, inclusive = edges_of(boxes, geometry.unordered), geometry.inclusive
    return lambda a, b, rivals: _overlap_above(edges.take(a, 1), edges.take(b, 1), threshold, rivals, inclusive)


def edges_of(boxes: Array, unordered: bool) -> Array:
    """[4, N] in the compute type. A box that isn't finite becomes all NaN, for which no comparison holds."""
    edges = np.ascontiguousarray(boxes.T, compute_type(boxes))
    if unordered:
        edges = np.concatenate([np.minimum(edges[:2], edges[2:]), np.maximum(edges[:2], edges[2:])])
    return np.where(np.isfinite(edges).all(axis=0), edges, np.nan)


@np.errstate(all="ignore")
def paired_iou(a: Array, b: Array, inclusive: bool) -> Array:
    """The IoU of each box with its partner, for edges [4, N] that broadcast. An empty union gives NaN."""
    extra = int(inclusive)
    width, height = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]) + extra, 0)
    areas = [(box[2] - box[0] + extra) * (box[3] - box[1] + extra) for box in (a, b)]
    return width * height / (areas[0] + areas[1] - width * height)


def _overlap_above(a: Array, b: Array, threshold: float, rivals: Array | None, inclusive: bool) -> Array:
    """[N, M]: which `rivals` have IoU > threshold, for edges [4, N] and [4, M]. It is symmetric, bit for bit."""
    # Few pairs touch, and only those need arithmetic.
    a_end, b_end = a[2:] + int(inclusive), b[2:] + int(inclusive)
    result = (a[0, :, None] <= b_end[0]) & (b[0] <= a_end[0, :, None])
    result &= (a[1, :, None] <= b_end[1]) & (b[1] <= a_end[1, :, None])
    if rivals is not None:
        result &= rivals
    rows, columns = np.divmod(np.flatnonzero(result), max(b.shape[1], 1))
    iou = paired_iou(a.take(rows, axis=1), b.take(columns, axis=1), inclusive)
    result[rows, columns] = iou > iou.dtype.type(threshold)
    return result


def _rotated_overlap_above(later: Rectangles, earlier: Rectangles, threshold: float, rivals: Array | None) -> Array:
    """Likewise. Between boxes of equal area the order can change the last bit, so the earlier one always goes first."""
    result = np.zeros((later.half.shape[1], earlier.half.shape[1]), bool)
    for rows, columns in meeting_pairs(later, earlier, wanted=rivals):
        iou = overlap(earlier.take(columns), later.take(rows), "union")
        result[rows, columns] = iou > iou.dtype.type(threshold)
    return result


def _quadrilateral_overlap_above(later: Array, earlier: Array, threshold: float, rivals: Array | None) -> Array:
    result = np.zeros((len(later), len(earlier)), bool)
    for rows, columns in meeting_hulls(later, earlier, rivals):
        result[rows, columns] = paired_overlap(earlier[columns], later[rows]) > later.dtype.type(threshold)
    return result
