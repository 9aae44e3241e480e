"""The overlap of two rotated boxes and its gradient, for any kernel that has two blocks of `Rectangles`.

Seen from one box, that box is the upright rectangle |x| <= W, |y| <= H. Clamp the other's outline to it: what was
outside collapses onto the border, so the clamped outline encloses just the intersection. Its area is the integral of
x dy, one term for each of four edges, made of clamps and so continuous in every input. There is no list of vertices to
keep in local memory or to sort, no branch, and no special case for edges that coincide.

For an IoU, only placing one box in the other's frame is done in float64, 14 operations a pair: those sums cancel for
thin boxes. The share of one box and the gradient are float64 throughout: the first would magnify a large box's
rounding by a small one's size, and the second divides by the angle between nearly parallel edges.

`FORMAT` is one of torchvision's three, or "clockwise" or "counterclockwise" for MMCV's (cx, cy, w, h, radians), or
"solid" for the footprint of (x, y, z, dx, dy, dz, yaw). `OVER` names the divisor: "union", "first" or "second". Launch
without fusion.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonops.kernels.boxes._loading import load_four
from tritonops.kernels.common.arithmetic import (
    INFINITY,
    RADIANS_PER_DEGREE,
    all_finite,
    divide,
    maximum,
    minimum,
    sin_cos,
)

TINY = tl.constexpr(2.0**-80)  # stands in for a sine or cosine of 0, so that every slope is finite


class Rectangles(NamedTuple):
    """The width lies along (cos, sin). The first four are float64 until `_seen_from` rounds them."""

    x: Any
    y: Any
    cos: Any
    sin: Any
    half_width: Any
    half_height: Any


@triton.jit
def load_rectangles(first, stride, mask, FORMAT: tl.constexpr, DTYPE: tl.constexpr) -> tuple[Any, ...]:
    """`Rectangles`, and their upright hulls as x1, y1, x2 and y2. Both are all NaN for a box that isn't finite."""
    numbers = _load_numbers(first, stride, mask, FORMAT, DTYPE)
    x, y = numbers[0].to(tl.float64), numbers[1].to(tl.float64)
    if FORMAT == "xyxyxyxy":
        top_x, top_y, right_x, right_y = _two_sides(numbers)
        width, height = tl.sqrt(top_x * top_x + top_y * top_y), tl.sqrt(right_x * right_x + right_y * right_y)
        cos, sin = tl.where(width == 0, 0, top_x / width), tl.where(width == 0, 0, top_y / width)
    else:
        width, height = numbers[2].to(tl.float64), numbers[3].to(tl.float64)
        angle = numbers[4] if FORMAT == "clockwise" or FORMAT == "solid" else -numbers[4]
        sin, cos = sin_cos(angle, FORMAT == "xywhr" or FORMAT == "cxcywhr")
    poison = tl.where(all_finite(numbers), 0.0, float("nan")).to(tl.float64)
    x, y, cos, sin = x + poison, y + poison, cos + poison, sin + poison
    half_width, half_height = (
        tl.where(width > 0, width * 0.5, 0) + poison,
        tl.where(height > 0, height * 0.5, 0) + poison,
    )
    if FORMAT == "xywhr" or FORMAT == "xyxyxyxy":
        to_x, to_y = turned(half_width, half_height, cos, sin)
        x, y = x + to_x, y + to_y
    reach_x, reach_y = _reach(half_width, half_height, cos, sin)
    hull = (x - reach_x).to(DTYPE), (y - reach_y).to(DTYPE), (x + reach_x).to(DTYPE), (y + reach_y).to(DTYPE)
    return Rectangles(x, y, cos, sin, half_width.to(DTYPE), half_height.to(DTYPE)), hull


@triton.jit
def hulls_meet(a, b) -> tl.tensor:
    """Where this is false the overlap is 0. It is true for NaN, which therefore reaches the result."""
    return ~((a[0] > b[2]) | (b[0] > a[2]) | (a[1] > b[3]) | (b[1] > a[3]))


@triton.jit
def overlap(a, b, OVER: tl.constexpr) -> tl.tensor:
    DTYPE: tl.constexpr = a.half_width.dtype
    if OVER != "union":
        a, b = widened(a), widened(b)
    common = intersection(a, b)
    return tl.where(common == 0, 0, divide(common, _whole(a, b, common, OVER))).to(DTYPE)


@triton.jit
def overlap_gradient(a, b, upstream, OVER: tl.constexpr) -> tuple[tl.tensor, ...]:
    """As `area_gradient`. `d_term` is `upstream` times the derivative by a term."""
    DTYPE: tl.constexpr = a.half_width.dtype
    a, b = widened(a), widened(b)
    common = intersection(a, b)
    per_whole = 1 / _whole(a, b, common, OVER)
    if OVER != "union":
        per_whole += 0 * common  # one box's area doesn't show that the other is NaN
    d_whole = -upstream * (common * per_whole) * per_whole
    d_common = upstream * per_whole - d_whole if OVER == "union" else upstream * per_whole
    d_area = tl.zeros_like(d_whole) if OVER == "second" else d_whole
    return area_gradient(a, b, common, d_common, d_area, DTYPE)


@triton.jit
def area_gradient(a, b, common, d_common, d_area, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """From the gradients of the intersection and of `a`'s area, those of five changes to `a`, or 0 if `common` is.

    They are a move along its width and along its height, its width and height, and its turn. The intersection grows by
    what `a`'s edges sweep inside `b`.
    """
    seen = _seen_from(b, a)
    right, right_moment = _edge_inside(b, seen, seen.cos, seen.sin, a.half_width, a.half_height)
    bottom, bottom_moment = _edge_inside(b, seen, -seen.sin, seen.cos, a.half_height, a.half_width)
    left, left_moment = _edge_inside(b, seen, -seen.cos, -seen.sin, a.half_width, a.half_height)
    top, top_moment = _edge_inside(b, seen, seen.sin, -seen.cos, a.half_height, a.half_width)
    return (
        tl.where(common == 0, 0, d_common * (right - left)).to(DTYPE),
        tl.where(common == 0, 0, d_common * (bottom - top)).to(DTYPE),
        tl.where(common == 0, 0, d_common * (right + left) * 0.5 + d_area * 2 * a.half_height).to(DTYPE),
        tl.where(common == 0, 0, d_common * (bottom + top) * 0.5 + d_area * 2 * a.half_width).to(DTYPE),
        tl.where(common == 0, 0, -d_common * (right_moment + bottom_moment + left_moment + top_moment)).to(DTYPE),
    )


@triton.jit
def store_gradient(out, mask, gradient, box, first, stride, FORMAT: tl.constexpr) -> None:
    """Stores an `overlap_gradient` as that of the numbers at `first`, from which `box` was loaded."""
    d_along, d_across, d_width, d_height, d_turn = gradient
    cos, sin = box.cos.to(d_turn.dtype), box.sin.to(d_turn.dtype)
    d_x, d_y = turned(d_along, d_across, cos, sin)
    if FORMAT == "xywhr" or FORMAT == "xyxyxyxy":  # it grows from a corner and turns about it, which moves its centre
        d_width, d_height = d_width + 0.5 * d_along, d_height + 0.5 * d_across
        d_turn += box.half_width * d_across - box.half_height * d_along
    if FORMAT == "xyxyxyxy":
        _, _, right_x, right_y = _two_sides(_load_numbers(first, stride, mask, FORMAT, d_turn.dtype))
        d_top_x, d_top_y = turned(d_width, d_turn * _per_side(box.half_width), cos, sin)
        d_right_x = d_height * _per_side(box.half_height) * right_x.to(d_turn.dtype)
        d_right_y = d_height * _per_side(box.half_height) * right_y.to(d_turn.dtype)
        store_each(out, (d_x - d_top_x, d_y - d_top_y, d_top_x - d_right_x, d_top_y - d_right_y), mask)
        store_each(out + 4, (d_right_x, d_right_y, tl.zeros_like(d_x), tl.zeros_like(d_y)), mask)
    else:
        d_angle = d_turn if FORMAT == "clockwise" else -d_turn
        if FORMAT == "xywhr" or FORMAT == "cxcywhr":
            d_angle *= RADIANS_PER_DEGREE
        store_each(out, (d_x, d_y, d_width, d_height, d_angle), mask)


@triton.jit
def store_each(out, numbers, mask) -> None:
    for i in tl.static_range(len(numbers)):
        tl.store(out + i, numbers[i], mask)


@triton.jit
def intersection(a, b) -> tl.tensor:
    # From the smaller box, rounding errors are small beside the union, and a box inside another gives its own area.
    swap = area_of(b) < area_of(a)
    frame = _either(swap, b, a)
    box = _seen_from(frame, _either(swap, a, b))
    cos, sin = box.cos, box.sin
    along_x, along_y = box.half_width * cos, box.half_width * sin
    across_x, across_y = box.half_height * -sin, box.half_height * cos
    x0, y0 = box.x + along_x - across_x, box.y + along_y - across_y
    x1, y1 = box.x + along_x + across_x, box.y + along_y + across_y
    x2, y2 = box.x - along_x + across_x, box.y - along_y + across_y
    x3, y3 = box.x - along_x - across_x, box.y - along_y - across_y
    tan, cot = divide(sin, cos), divide(cos, sin)
    heights = _edge_term(frame, x0, y0, y1, sin < 0, -cot, -tan) + _edge_term(frame, x2, y2, y3, sin > 0, -cot, -tan)
    widths = _edge_term(frame, x1, y1, y2, cos < 0, tan, cot) + _edge_term(frame, x3, y3, y0, cos > 0, tan, cot)

    # For boxes that are apart the terms cancel only to rounding, so a separating axis makes the 0 exact.
    back_x, back_y = turned(box.x, box.y, cos, -sin)
    apart = _beside(frame, box, box.x, box.y, cos, sin) | _beside(box, frame, back_x, back_y, cos, sin)
    return _clamp(tl.where(apart, 0, heights + widths), 0.0, minimum(area_of(a), area_of(b)))


@triton.jit
def _edge_term(frame, x, y, end_y, rightwards, dy_dx, dx_dy) -> tl.tensor:
    """The integral of x dy along the edge from (x, y) to the height `end_y`, clamped to `frame`.

    The edge runs beside the frame, where its x is -side, then through it from `enter` to `leave`, then at +side.
    """
    side = tl.where(rightwards, frame.half_width, -frame.half_width)
    # Keeping NaN takes several instructions in float64, so only `middle` does.
    start, end = _limit(y, -frame.half_height, frame.half_height), _limit(end_y, -frame.half_height, frame.half_height)
    low, high = tl.minimum(start, end), tl.maximum(start, end)
    enter, leave = _limit(y + (-side - x) * dy_dx, low, high), _limit(y + (side - x) * dy_dx, low, high)
    middle = _clamp(x + ((enter + leave) * 0.5 - y) * dx_dy, -frame.half_width, frame.half_width)
    return side * ((end - leave) - (enter - start)) + middle * (leave - enter)


@triton.jit
def _beside(frame, box, x, y, cos, sin) -> tl.tensor:
    """Whether a side of `frame` separates it from `box`, whose centre it sees at (x, y)."""
    reach_x, reach_y = _reach(box.half_width, box.half_height, cos, sin)
    return (tl.abs(x) >= frame.half_width + reach_x) | (tl.abs(y) >= frame.half_height + reach_y)


@triton.jit
def _edge_inside(frame, box, normal_x, normal_y, distance, half_length) -> tuple[tl.tensor, tl.tensor]:
    """The length of the part of an edge of `box` that is inside `frame`, and its moment about the edge's middle."""
    first_x, last_x, along_x = _between_walls(box.x + distance * normal_x, -normal_y, frame.half_width)
    first_y, last_y, along_y = _between_walls(box.y + distance * normal_y, normal_x, frame.half_height)
    # NaN reaches the gradient through the intersection.
    first = tl.maximum(tl.maximum(first_x, first_y), -half_length)
    last = tl.minimum(tl.minimum(last_x, last_y), half_length)
    length = (last - first) * tl.where(along_x | along_y, 0.5, 1.0).to(first.dtype)
    return tl.where(last > first, length, 0), tl.where(last > first, length * (first + last) * 0.5, 0)


@triton.jit
def _between_walls(position, speed, wall) -> tuple[tl.tensor, ...]:
    """The range of t for which |position + t * speed| <= wall, and whether the line runs along a wall."""
    parallel, per_speed = tl.abs(speed) == TINY, 1 / tl.abs(speed)
    ahead = tl.where(speed > 0, position, -position)
    along = parallel & (tl.abs(position) == wall)
    return (
        tl.where(along, -INFINITY, (-wall - ahead) * per_speed),
        tl.where(along, INFINITY, (wall - ahead) * per_speed),
        along,
    )


@triton.jit
def _seen_from(frame, box) -> Rectangles:
    """`box` in `frame`'s coordinates, rounded once to the type of its sides."""
    DTYPE: tl.constexpr = box.half_width.dtype
    x, y = turned(box.x - frame.x, box.y - frame.y, frame.cos, -frame.sin)
    cos, sin = turned(box.cos, box.sin, frame.cos, -frame.sin)
    cos, sin = cos.to(DTYPE), sin.to(DTYPE)
    if cos.dtype == tl.float64:  # the cosine between parallel boxes must be exactly 1, as rounding to float32 makes it
        cos = tl.where(sin == 0, tl.where(cos > 0, 1.0, tl.where(cos < 0, -1.0, cos)), cos)
    cos, sin = tl.where(tl.abs(cos) < TINY, TINY, cos), tl.where(tl.abs(sin) < TINY, TINY, sin)
    return Rectangles(x.to(DTYPE), y.to(DTYPE), cos, sin, box.half_width, box.half_height)


@triton.jit
def _load_numbers(first, stride, mask, FORMAT: tl.constexpr, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    fifth = first + 4 * tl.cast(stride, tl.int64)
    if FORMAT == "xyxyxyxy":
        return load_four(first, stride, mask, DTYPE) + load_four(fifth, stride, mask, DTYPE)
    elif FORMAT == "solid":
        x, y, z, _dx = load_four(first, stride, mask, DTYPE)
        dx, dy, dz, yaw = load_four(fifth - stride, stride, mask, DTYPE)
        return x, y, dx, dy, yaw, z, dz
    else:
        return load_four(first, stride, mask, DTYPE) + (tl.load(fifth, mask).to(DTYPE),)


@triton.jit
def _two_sides(corners) -> tuple[tl.tensor, ...]:
    """The vectors from the first corner to the second, and from there to the third."""
    x, y = corners[2].to(tl.float64), corners[3].to(tl.float64)
    return x - corners[0], y - corners[1], corners[4] - x, corners[5] - y


@triton.jit
def widened(box) -> Rectangles:
    return Rectangles(box.x, box.y, box.cos, box.sin, box.half_width.to(tl.float64), box.half_height.to(tl.float64))


@triton.jit
def _either(condition, a, b) -> Rectangles:
    return Rectangles(
        tl.where(condition, a.x, b.x),
        tl.where(condition, a.y, b.y),
        tl.where(condition, a.cos, b.cos),
        tl.where(condition, a.sin, b.sin),
        tl.where(condition, a.half_width, b.half_width),
        tl.where(condition, a.half_height, b.half_height),
    )


@triton.jit
def _whole(a, b, common, OVER: tl.constexpr) -> tl.tensor:
    if OVER == "union":
        return area_of(a) + area_of(b) - common
    else:
        return area_of(a) if OVER == "first" else area_of(b)


@triton.jit
def area_of(box) -> tl.tensor:
    return 4 * box.half_width * box.half_height


@triton.jit
def turned(x, y, cos, sin) -> tuple[tl.tensor, tl.tensor]:
    return x * cos - y * sin, x * sin + y * cos


@triton.jit
def _reach(half_width, half_height, cos, sin) -> tuple[tl.tensor, tl.tensor]:
    """Half the size of a box's upright hull."""
    return half_width * tl.abs(cos) + half_height * tl.abs(sin), half_width * tl.abs(sin) + half_height * tl.abs(cos)


@triton.jit
def _per_side(half) -> tl.tensor:
    return tl.where(half == 0, 0, 0.5 / half)


@triton.jit
def _clamp(value, low, high) -> tl.tensor:
    return minimum(maximum(value, low), high)


@triton.jit
def _limit(value, low, high) -> tl.tensor:
    """`_clamp`, but anything for NaN."""
    return tl.minimum(tl.maximum(value, low), high)
