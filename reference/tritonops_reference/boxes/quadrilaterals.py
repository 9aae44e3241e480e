"""Quadrilaterals (x1, y1, ..., x4, y4), against each other and against points.

A polygon is the signed sum of the regions under its edges. So the area that two share is half the signed sum, over all
pairs of their edges, of the area between the two. That holds for either winding, and for concave ones.
"""

from collections.abc import Iterator

import numpy as np

from tritonops_reference.common.types import Array, compute_type

NOISE = 2.0**-46  # of the terms' sum: a smaller area is what rounding left of 0
HULL_PAIRS, PAIRS = 1 << 20, 1 << 13  # taken at once


def quadrilateral_iou(boxes1: Array, boxes2: Array, over_first: bool, aligned: bool) -> Array:
    dtype = compute_type(boxes1, boxes2)
    first, second = boxes1.astype(dtype), boxes2.astype(dtype)
    out = np.zeros(len(first) if aligned else (len(first), len(second)), dtype)
    if aligned:
        for some in (slice(start, start + PAIRS) for start in range(0, len(first), PAIRS)):
            out[some] = paired_overlap(first[some], second[some], over_first)
        return out
    for rows, columns in meeting_hulls(first, second):
        out[rows, columns] = paired_overlap(first[rows], second[columns], over_first)
    return out


def meeting_hulls(first: Array, second: Array, wanted: Array | None = None) -> Iterator[tuple[Array, Array]]:
    """Blocks of the `wanted` pairs whose upright hulls meet, or of which one isn't finite."""
    (low, high), (other_low, other_high) = _hulls(first), _hulls(second)
    step = max(HULL_PAIRS // max(len(second), 1), 1)
    for start in range(0, len(first), step):
        some = slice(start, start + step)
        meet = ~((low[:, some, None] > other_high[:, None]) | (other_low[:, None] > high[:, some, None])).any(0)
        rows, columns = np.nonzero(meet if wanted is None else meet & wanted[some])
        for block in range(0, len(rows), PAIRS):
            yield start + rows[block : block + PAIRS], columns[block : block + PAIRS]


def _hulls(boxes: Array) -> tuple[Array, Array]:
    corners = np.where(np.isfinite(boxes).all(1), boxes.T, np.nan).copy("C").reshape(4, 2, len(boxes))
    return corners.min(0), corners.max(0)


@np.errstate(all="ignore")
def paired_overlap(first: Array, second: Array, over_first: bool = False) -> Array:
    """Of two [N, 8] of one type: computed in float64, and rounded to that type."""
    a, b = (np.ascontiguousarray(boxes.T, np.float64) for boxes in (first, second))
    total, size, other_edges = np.zeros(len(first)), np.zeros(len(first)), list(_edges(b))
    for x, y, next_x, slope in _edges(a):
        for u, v, next_u, other_slope in other_edges:
            left = np.maximum(np.minimum(x, next_x), np.minimum(u, next_u))
            right = np.minimum(np.maximum(x, next_x), np.maximum(u, next_u))
            at_left, at_right = ((y - v) + ((end - x) * slope - (end - u) * other_slope) for end in (left, right))
            gaps, product = abs(at_left) + abs(at_right), at_left * at_right
            between = np.where(product < 0, gaps + 2 * product / gaps, gaps)  # two triangles if the edges cross
            between = np.where(left < right, (right - left) * between, 0)
            total += np.where((x < next_x) == (u < next_u), between, -between)
            size += between
    area, other_area = (0.5 * abs((q[4] - q[0]) * (q[7] - q[3]) - (q[5] - q[1]) * (q[6] - q[2])) for q in (a, b))
    shared = np.minimum(np.where(abs(total) > NOISE * size, 0.25 * abs(total), 0), np.minimum(area, other_area))
    overlap = np.where(shared > 0, shared / (area if over_first else area + other_area - shared), 0)
    return np.where(np.isfinite(a).all(0) & np.isfinite(b).all(0), overlap, np.nan).astype(first.dtype)


def _edges(numbers: Array) -> Iterator[tuple[Array, Array, Array, Array]]:
    """Where each starts, the x at which it ends, and its slope."""
    for corner in range(4):
        x, y, next_x, next_y = numbers.take(range(2 * corner, 2 * corner + 4), 0, mode="wrap")
        yield x, y, next_x, (next_y - y) / np.where(x == next_x, 1, next_x - x)


@np.errstate(all="ignore")
def points_in_polygons(points: Array, polygons: Array) -> Array:
    """A point is inside if it is on no edge, and an odd number of them pass on its right."""
    dtype, out = compute_type(points, polygons), np.zeros((len(points), len(polygons)), np.float32)
    points, polygons = points.astype(dtype), polygons.astype(dtype)
    for rows, columns in meeting_hulls(np.tile(points, 4), polygons):
        point, polygon = points[rows], polygons[columns]
        low, high = _hulls(polygon)
        # Each axis is stretched by a power of two, so that the products below neither overflow nor vanish.
        most = np.finfo(dtype).maxexp
        powers = np.minimum(most // 2 - 5 - np.frexp(np.maximum(abs(low), abs(high)))[1], most - 1).T[:, None]
        x1, y1 = spokes = (np.ldexp(polygon.reshape(-1, 4, 2), powers) - np.ldexp(point[:, None], powers)).T
        x2, y2 = np.roll(spokes, -1, 1)
        turn = x1 * y2 - y1 * x2
        odd = np.logical_xor.reduce(((y1 < 0) != (y2 < 0)) & ((turn > 0) == (y1 < 0)))
        clear = ((turn != 0) | (x1 * x2 + y1 * y2 > 0)).all(0)
        out[rows, columns] = odd & clear & ((low < point.T) & (high > point.T)).all(0)
    return out
