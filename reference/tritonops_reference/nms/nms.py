"""Greedy non-maximum suppression."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tritonops_reference.boxes._rectangles import Rectangles, meeting_pairs, overlap, rectangles_of
from tritonops_reference.boxes.quadrilaterals import meeting_hulls, paired_overlap
from tritonops_reference.common.types import Array, compute_type

# Pairs are examined BLOCK kept boxes by WINDOW candidates at a time, which bounds memory and stays in cache.
BLOCK, WINDOW = 256, 2048
_LATER = ~np.tri(BLOCK, dtype=bool)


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

    def suppresses(earlier: Array, later: Array, rivals: Array | None = None) -> Array:
        if labels is None:
            return above(earlier, later, rivals)
        alike = labels[earlier, None] == labels[later]
        return above(earlier, later, alike if rivals is None else alike & rivals)

    def spared(candidates: Array, earlier: Array) -> Array:
        for first in range(0, len(earlier), BLOCK):
            if len(candidates):
                candidates = candidates[~suppresses(earlier[first : first + BLOCK], candidates).any(axis=0)]
        return candidates

    kept, count, wanted = np.empty(len(order), np.int64), 0, len(order) if limit is None else limit
    window = min(max(2 * wanted, BLOCK), WINDOW)
    for start in range(0, len(order), window):
        waiting, applied = order[start : start + window], 0
        while count < wanted and len(waiting := spared(waiting, kept[applied:count])):
            block, waiting, applied = waiting[:BLOCK], waiting[BLOCK:], count
            block = block[_survivors(suppresses(block, block, _LATER[: len(block), : len(block)]))]
            kept[count : count + len(block)] = block
            count += len(block)
    return kept[:count][:limit]


def _survivors(victims: Array) -> list[int]:
    """The rows of a square matrix, in order, that no surviving row has as a victim. Sets are the bits of integers."""
    packed, width = np.packbits(victims, axis=1, bitorder="little").tobytes(), -(-len(victims) // 8)
    survivors, left = [], (1 << len(victims)) - 1
    while left:
        lowest = left & -left
        survivors.append(box := lowest.bit_length() - 1)
        left &= ~(int.from_bytes(packed[box * width : (box + 1) * width], "little") | lowest)
    return survivors


def _comparison(boxes: Array, geometry: Geometry, threshold: float) -> Callable[[Array, Array, Array | None], Array]:
    """A function of earlier boxes [N], later ones [M] and `rivals` [N, M]: which rivals overlap by too much."""
    if geometry.rotated_format == "quadrilateral":
        corners = boxes.astype(compute_type(boxes), copy=False)
        return lambda a, b, rivals: _quadrilateral_overlap_above(corners[a], corners[b], threshold, rivals)
    if geometry.rotated_format:
        rectangles = rectangles_of(boxes, geometry.rotated_format, compute_type(boxes))
        return lambda a, b, rivals: _rotated_overlap_above(rectangles.take(a), rectangles.take(b), threshold, rivals)
    edges, inclusive = edges_of(boxes, geometry.unordered), geometry.inclusive

    def upright(a: Array, b: Array, rivals: Array | None) -> Array:
        earlier = edges.take(a, 1)
        return _overlap_above(earlier, earlier if a is b else edges.take(b, 1), threshold, rivals, inclusive)

    return upright


def edges_of(boxes: Array, unordered: bool) -> Array:
    """[4, N] in the compute type. A box that isn't finite becomes all NaN, for which no comparison holds."""
    edges = np.ascontiguousarray(boxes.T, compute_type(boxes))
    if unordered:
        edges = np.concatenate([np.minimum(edges[:2], edges[2:]), np.maximum(edges[:2], edges[2:])])
    return np.where(np.isfinite(edges).all(axis=0), edges, np.nan)


@np.errstate(all="ignore")
def paired_iou(a: Array, b: Array, inclusive: bool) -> Array:
    """The IoU of each box with its partner, for edges [4, N] that broadcast. An empty union gives NaN."""
    shared, sides_a, sides_b = np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), a[2:] - a[:2], b[2:] - b[:2]
    if inclusive:
        shared, sides_a, sides_b = shared + 1, sides_a + 1, sides_b + 1
    width, height = np.maximum(shared, 0)
    both = width * height
    return both / (sides_a[0] * sides_a[1] + sides_b[0] * sides_b[1] - both)


def _overlap_above(a: Array, b: Array, threshold: float, rivals: Array | None, inclusive: bool) -> Array:
    """[N, M]: which `rivals` have IoU > threshold, for edges [4, N] and [4, M]. It is symmetric, bit for bit."""
    # Few pairs touch, and only those need arithmetic.
    a_end, b_end = (a[2:] + 1, b[2:] + 1) if inclusive else (a[2:], b[2:])
    result = (a[0, :, None] <= b_end[0]) & (a[1, :, None] <= b_end[1])
    result &= result.T.copy() if a is b else (b[0] <= a_end[0, :, None]) & (b[1] <= a_end[1, :, None])
    if rivals is not None:
        result &= rivals
    (pairs,) = result.ravel().nonzero()
    rows = pairs // max(b.shape[1], 1)
    iou = paired_iou(a.take(rows, axis=1), b.take(pairs - rows * b.shape[1], axis=1), inclusive)
    result.ravel()[pairs] = iou > iou.dtype.type(threshold)
    return result


def _rotated_overlap_above(earlier: Rectangles, later: Rectangles, threshold: float, rivals: Array | None) -> Array:
    """Likewise. Between boxes of equal area the order can change the last bit, so the earlier one always goes first."""
    result = np.zeros((earlier.half.shape[1], later.half.shape[1]), bool)
    for rows, columns in meeting_pairs(earlier, later, wanted=rivals):
        iou = overlap(earlier.take(rows), later.take(columns), "union")
        result[rows, columns] = iou > iou.dtype.type(threshold)
    return result


def _quadrilateral_overlap_above(earlier: Array, later: Array, threshold: float, rivals: Array | None) -> Array:
    result = np.zeros((len(earlier), len(later)), bool)
    for rows, columns in meeting_hulls(earlier, later, rivals):
        result[rows, columns] = paired_overlap(earlier[rows], later[columns]) > later.dtype.type(threshold)
    return result
