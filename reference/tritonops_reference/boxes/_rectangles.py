"""Rotated boxes, and the area that two of them share.

Seen from one box, that box is the upright rectangle |x| <= W, |y| <= H. Clamp the other's outline to it: what was
outside collapses onto the border and encloses nothing, so the clamped outline encloses just the intersection. Its area
is the integral of x dy, a sum over four edges that is continuous in every input. No vertex is ever found, classified
or sorted, so edges that coincide are no special case.

Points and sizes are arrays whose first axis is (x, y).
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tritonops_reference.common.sin_cos import sin_cos
from tritonops_reference.common.types import Array

# The angle in each format, as a multiple of the turn from the x axis towards the y axis. The first two are
# torchvision's, in degrees; the last two are MMCV's (cx, cy, w, h, radians). "xyxyxyxy" has no angle.
ANGLE_SIGNS = {"xywhr": -1, "cxcywhr": -1, "clockwise": 1, "counterclockwise": -1}
IN_DEGREES = ("xywhr", "cxcywhr")
TINY = 2.0**-80  # stands in for a sine or cosine of 0, so that every slope is finite
HULLS_PER_BLOCK = 1 << 18  # pairs of hulls compared at once
PAIRS_PER_BLOCK = 1 << 12  # pairs intersected at once: their temporaries stay in the processor's cache


class Rectangles(NamedTuple):
    """Each part is [2, N]. A box that isn't finite is all NaN."""

    centre: Array  # float64
    axis: Array  # float64: the unit vector along the width
    half: Array  # half the width and height, at least 0
    low: Array  # the corners of the upright hull
    high: Array

    def take(self, indices: Array) -> "Rectangles":
        return Rectangles(*(part.take(indices, axis=1) for part in self))

    def widened(self) -> "Rectangles":
        return self._replace(half=self.half.astype(np.float64))

    @property
    def area(self) -> Array:
        return 4 * self.half[0] * self.half[1]


@np.errstate(all="ignore")
def rectangles_of(boxes: Array, fmt: str, dtype: np.dtype[Any]) -> Rectangles:
    """From [N, 5] or [N, 8]."""
    numbers = np.ascontiguousarray(boxes.T, dtype).astype(np.float64)
    numbers = np.where(np.isfinite(numbers).all(axis=0), numbers, np.nan)
    if fmt == "xyxyxyxy":
        top, right = numbers[2:4] - numbers[:2], numbers[4:6] - numbers[2:4]
        size = np.sqrt([top[0] * top[0] + top[1] * top[1], right[0] * right[0] + right[1] * right[1]])
        axis = np.where(size[0] == 0, 0, top / size[0])
    else:
        sin, cos = sin_cos(ANGLE_SIGNS[fmt] * numbers[4], fmt in IN_DEGREES)
        size, axis = numbers[2:4], np.stack([cos, sin])
    half = np.maximum(size * 0.5, 0)
    centre = numbers[:2] + turned(half, axis) if fmt in ("xywhr", "xyxyxyxy") else numbers[:2]
    reach = _reach(half, axis)
    return Rectangles(centre, axis, *(part.astype(dtype) for part in (half, centre - reach, centre + reach)))


def meeting_pairs(
    a: Rectangles, b: Rectangles, images: int = 1, wanted: Array | None = None
) -> Iterator[tuple[Array, Array]]:
    """The `wanted` pairs that need arithmetic, a block at a time: those whose hulls meet or are NaN.

    Each set holds the boxes of `images` images in turn. A pair is an index into `a`, ascending, and a column: an index
    into that image's part of `b`.
    """
    count = a.half.shape[1]
    if count == 0 or b.half.size == 0:
        return
    lows, highs = b.low.reshape(2, images, -1), b.high.reshape(2, images, -1)
    columns = lows.shape[2]
    step = max(HULLS_PER_BLOCK // columns, 1)
    for first in range(0, count, step):
        rows = np.arange(first, min(first + step, count))
        image = rows // (count // images) if images > 1 else [0]
        low, high = a.low.take(rows, 1)[..., None], a.high.take(rows, 1)[..., None]
        apart = (low > highs.take(image, 1)) | (lows.take(image, 1) > high)
        meet = ~(apart[0] | apart[1])
        pairs = first * columns + np.flatnonzero(meet if wanted is None else meet & wanted[rows])
        for start in range(0, len(pairs), PAIRS_PER_BLOCK):
            yield np.divmod(pairs[start : start + PAIRS_PER_BLOCK], columns)


@np.errstate(all="ignore")
def overlap(a: Rectangles, b: Rectangles, over: str) -> Array:
    """For each box and its partner, the intersection over the "union", or over the "first" or "second" box's area."""
    dtype = a.half.dtype
    if over != "union":  # a large box's rounding errors aren't small beside a small box's area
        a, b = a.widened(), b.widened()
    common = intersection(a, b)
    return np.where(common == 0, 0, common / _whole(a, b, common, over)).astype(dtype)


@np.errstate(all="ignore")
def overlap_gradient(a: Rectangles, b: Rectangles, upstream: Array, over: str) -> Array:
    """As `area_gradient`, found in float64, because where nearly parallel edges cross is sensitive to rounding."""
    dtype, a, b = a.half.dtype, a.widened(), b.widened()
    common = intersection(a, b)
    whole = _whole(a, b, common, over)
    by_whole = -upstream * (common / whole) / whole
    by_common = upstream / whole - (by_whole if over == "union" else 0)
    by_area = 0 if over == "second" else by_whole
    return np.where(common == 0, 0, area_gradient(a, b, by_common, by_area)).astype(dtype)


def area_gradient(a: Rectangles, b: Rectangles, by_common: Array, by_area: Array | int) -> Array:
    """From the gradients of the intersection and of `a`'s area, those of five changes to `a`, as [5, N].

    They are a move along its width and along its height, its width and height, and its turn. The intersection grows by
    what `a`'s edges sweep inside `b`.
    """
    lengths, middles = _edges_inside(a, b)
    by_move = by_common * (lengths[:2] - lengths[2:])
    by_size = by_common * (lengths[:2] + lengths[2:]) / 2 + by_area * 2 * a.half[::-1]
    by_turn = -by_common * (lengths * middles).sum(axis=0)
    return np.stack([*by_move, *by_size, by_turn])


def intersection(a: Rectangles, b: Rectangles) -> Array:
    # From the smaller box, rounding errors are small beside the union, and a box inside another gives its own area.
    swap = b.area < a.area
    frame = Rectangles(*(np.where(swap, *parts) for parts in zip(b, a, strict=True)))
    other = Rectangles(*(np.where(swap, *parts) for parts in zip(a, b, strict=True)))
    centre, axis = _seen_from(frame, other)
    (cos, sin), (width, height) = axis, frame.half

    along, across = other.half[0] * axis, other.half[1] * _quarter_turned(axis)
    x, y = np.stack(
        [centre + along - across, centre + along + across, centre - along + across, centre - along - across], 1
    )
    # Edge k runs from corner k to the next. Within |y| <= H it runs first beside the frame, where its clamped x is
    # -side, then through it from `enter` to `leave`, and then beside it again, at +side.
    run, rise = np.stack([-sin, -cos, sin, cos]), np.stack([cos, -sin, -cos, sin])
    side = np.where(run > 0, width, -width)
    start = _clamp(y, -height, height)
    end = np.roll(start, -1, axis=0)
    low, high = np.minimum(start, end), np.maximum(start, end)
    enter, leave = (_clamp(y + (wall - x) * (rise / run), low, high) for wall in (-side, side))
    middle = _clamp(x + ((enter + leave) * 0.5 - y) * (run / rise), -width, width)
    terms = side * ((end - leave) - (enter - start)) + middle * (leave - enter)
    area = (terms[0] + terms[2]) + (terms[1] + terms[3])

    # For boxes that are apart the terms cancel only to rounding, so a separating axis makes the 0 exact.
    apart = np.abs(centre) >= frame.half + _reach(other.half, axis)
    apart |= np.abs(_turned_back(centre, axis)) >= other.half + _reach(frame.half, axis)
    return _clamp(np.where(apart.any(axis=0), 0, area), 0, np.minimum(a.area, b.area))


def turned(vector: Array, axis: Array) -> Array:
    """`vector`, turned as far as takes (1, 0) to `axis`."""
    return vector[0] * axis + vector[1] * _quarter_turned(axis)


def _turned_back(vector: Array, axis: Array) -> Array:
    return np.stack([vector[0] * axis[0] + vector[1] * axis[1], vector[1] * axis[0] - vector[0] * axis[1]])


def _quarter_turned(vector: Array) -> Array:
    return np.stack([-vector[1], vector[0]])


def _reach(half: Array, axis: Array) -> Array:
    """Half the size of a box's upright hull."""
    return half[0] * np.abs(axis) + half[1] * np.abs(axis[::-1])


def _seen_from(frame: Rectangles, box: Rectangles) -> tuple[Array, Array]:
    """`box`'s centre and axis in `frame`'s coordinates. These sums cancel for thin boxes, so they are in float64."""
    centre = _turned_back(box.centre - frame.centre, frame.axis).astype(box.half.dtype)
    axis = _turned_back(box.axis, frame.axis).astype(box.half.dtype)
    axis[0] = np.where(axis[1] == 0, np.sign(axis[0]), axis[0])
    return centre, np.where(np.abs(axis) < TINY, TINY, axis)


def _edges_inside(box: Rectangles, frame: Rectangles) -> tuple[Array, Array]:
    """[4, N] each: the length of each edge's part inside `frame`, and how far that part's middle is from the edge's.

    The edges are those at +width, +height, -width and -height. One that lies on `frame`'s border counts half.
    """
    centre, axis = _seen_from(frame, box)
    normals = np.stack([axis, _quarter_turned(axis), -axis, -_quarter_turned(axis)], 1)
    middles, directions = centre[:, None] + box.half[[0, 1, 0, 1]] * normals, _quarter_turned(normals)
    walls, half_lengths = frame.half[:, None], box.half[[1, 0, 1, 0]]

    parallel = np.abs(directions) == TINY
    crossings = [(wall - middles) / directions for wall in (-walls, walls)]
    first = np.maximum(np.where(parallel, -np.inf, np.minimum(*crossings)).max(axis=0), -half_lengths)
    last = np.minimum(np.where(parallel, np.inf, np.maximum(*crossings)).min(axis=0), half_lengths)
    shares = np.where(parallel, (np.sign(walls - np.abs(middles)) + 1) / 2, 1).prod(axis=0)
    return np.maximum(last - first, 0) * shares, np.where(last > first, (first + last) / 2, 0)


def _whole(a: Rectangles, b: Rectangles, common: Array, over: str) -> Array:
    return a.area + b.area - common if over == "union" else a.area if over == "first" else b.area


def _clamp(values: Array, low: Array | int, high: Array) -> Array:
    return np.minimum(np.maximum(values, low), high)
