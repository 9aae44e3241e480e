"""Greedy non-maximum suppression."""

import numpy as np

from tritonops_reference._types import Array, compute_type

# Pairs are examined BLOCK candidates by KEPT_BLOCK kept boxes at a time, which bounds memory and stays in cache.
BLOCK, KEPT_BLOCK = 256, 2048


def nms(boxes: Array, scores: Array, iou_threshold: float, idxs: Array | None = None) -> Array:
    """Indices of the boxes that are kept, best first. Boxes with different `idxs` leave each other alone."""
    return greedy(boxes, best_first(scores), iou_threshold, labels=idxs)


def nms_padded(
    boxes: Array,
    scores: Array,
    iou_threshold: float,
    max_output: int,
    idxs: Array | None = None,
    score_threshold: float | None = None,
) -> tuple[Array, Array]:
    """For each image, the first `max_output` indices that `nms` keeps, padded with -1, and their number."""
    indices = np.full((len(boxes), max_output), -1, np.int64)
    for image, row in enumerate(indices):
        order = best_first(scores[image], score_threshold)
        labels = None if idxs is None else idxs[image]
        kept = greedy(boxes[image], order, iou_threshold, labels=labels, limit=max_output)
        row[: len(kept)] = kept
    return indices, (indices >= 0).sum(axis=1, dtype=np.int64)


def best_first(scores: Array, threshold: float | None = None) -> Array:
    """Indices by falling score, NaN first and ties by rising index. With a threshold, only scores above it."""
    scores = scores.astype(compute_type(scores) if scores.dtype.kind == "f" else np.float64)
    order = len(scores) - 1 - np.argsort(scores[::-1], kind="stable")[::-1]
    if threshold is None:
        return order
    with np.errstate(over="ignore"):
        return order[scores[order] > scores.dtype.type(threshold)]


def greedy(
    boxes: Array,
    order: Array,
    iou_threshold: float,
    *,
    labels: Array | None = None,
    limit: int | None = None,
) -> Array:
    """Visits `order` and keeps each box that no kept box suppresses, until `limit` are kept."""
    corners = np.ascontiguousarray(boxes.T, compute_type(boxes))
    # No comparison with NaN holds, so a box with a non-finite corner overlaps nothing.
    corners = np.where(np.isfinite(corners).all(axis=0), corners, np.nan)

    def suppresses(first: Array, second: Array) -> Array:
        rivals = True if labels is None else labels[first, None] == labels[second]
        return _overlap_above(corners.take(first, axis=1), corners.take(second, axis=1), iou_threshold, rivals)

    kept, count = np.empty(len(order), np.int64), 0
    for start in range(0, len(order), BLOCK):
        if limit is not None and count >= limit:
            break
        block = order[start : start + BLOCK]
        for first in range(0, count, KEPT_BLOCK):
            block = block[~suppresses(block, kept[first : min(first + KEPT_BLOCK, count)]).any(axis=1)]
        victims = np.triu(suppresses(block, block), 1)
        alive = np.ones(len(block), bool)
        for box in np.flatnonzero(victims.any(axis=1)):
            if alive[box]:
                alive[victims[box]] = False
        block = block[alive]
        kept[count : count + len(block)] = block
        count += len(block)
    return kept[:count][:limit]


def _overlap_above(a: Array, b: Array, threshold: float, rivals: Array | bool) -> Array:
    """[N, M]: which `rivals` have IoU > threshold, for corners [4, N] and [4, M]. It is symmetric, bit for bit."""
    # Few pairs touch, and only those need arithmetic.
    result = (a[0, :, None] < b[2]) & (b[0] < a[2, :, None]) & (a[1, :, None] < b[3]) & (b[1] < a[3, :, None])
    result &= rivals
    rows, columns = np.divmod(np.flatnonzero(result), max(b.shape[1], 1))
    a, b = a.take(rows, axis=1), b.take(columns, axis=1)
    with np.errstate(all="ignore"):
        sides = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0)
        intersection = sides[0] * sides[1]
        union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection
        result[rows, columns] = intersection / union > a.dtype.type(threshold)
    return result
