"""The overlap of two boxes and its gradient, for any kernel that has `Boxes` whose shapes broadcast.

`MEASURE` is "iou", "generalized", "distance" or "complete", or "first" or "second", which put that box's area in place
of the union. The gradient with respect to the second box is that of the first with the boxes swapped. The helpers
repeat each other's terms freely: they are inlined, and the compiler computes each term once.
With `PADDED`, as in the losses, `eps` is also added to the areas of the union and the hull.

Launch without fusion. A fused `area + area - width * height` rounds differently from the reference.
"""

import math

import triton
import triton.language as tl

from tritonops.kernels.common.arithmetic import atan, divide, maximum, minimum

ASPECT_SCALE = tl.constexpr(4 / math.pi**2)


@triton.jit
def overlap(a, b, eps, MEASURE: tl.constexpr, PADDED: tl.constexpr = False) -> tl.tensor:
    _, _, intersection, union = _intersect(a, b, MEASURE)
    union = _padded(union, eps, PADDED)
    iou = _ratio(intersection, union)
    if MEASURE == "iou" or MEASURE == "first" or MEASURE == "second":
        return iou
    elif MEASURE == "generalized":
        hull_width, hull_height = _hull(a, b)
        hull = _padded(hull_width * hull_height, eps, PADDED)
        return iou - _ratio(hull - union, hull)
    else:
        hull_width, hull_height = _hull(a, b)
        dx, dy = _centre_offset(a, b)
        result = iou - _ratio(dx * dx + dy * dy, hull_width * hull_width + hull_height * hull_height + eps)
        if MEASURE == "complete":
            _, mismatch, weight = _aspect_terms(a, b, iou, eps)
            result -= weight * mismatch
        return result


@triton.jit
def overlap_gradient(a, b, upstream, eps, MEASURE: tl.constexpr, PADDED: tl.constexpr = False) -> tuple[tl.tensor, ...]:
    """`upstream` times the derivatives of `overlap` by `a`'s x1, y1, x2 and y2. `d_term` is that product for a term.

    All four are 0 if `upstream` is, and otherwise NaN if it isn't finite or either box is out of range.
    """
    USES_HULL: tl.constexpr = MEASURE == "generalized" or MEASURE == "distance" or MEASURE == "complete"
    poison = _nan_if_out_of_range(a) + _nan_if_out_of_range(b) + 0 * upstream
    used = upstream != 0
    upstream += poison  # it reaches every edge through `d_union`
    common_width, common_height, intersection, union = _intersect(a, b, MEASURE)
    union = _padded(union, eps, PADDED)
    per_union = _reciprocal(union)
    iou = intersection * per_union
    d_union = -upstream * iou * per_union
    if USES_HULL:
        hull_width, hull_height = _hull(a, b)
    if MEASURE == "generalized":
        per_hull = _reciprocal(_padded(hull_width * hull_height, eps, PADDED))
        d_union += upstream * per_hull
        d_hull = -upstream * per_hull * (union * per_hull)
        d_hull_width, d_hull_height = d_hull * hull_height, d_hull * hull_width

    d_intersection = upstream * per_union
    if MEASURE == "second":
        d_union = poison
    elif MEASURE != "first":
        d_intersection -= d_union
    d_common_width = tl.where(common_width > 0, d_intersection * common_height, 0)
    d_common_height = tl.where(common_height > 0, d_intersection * common_width, 0)
    d_width, d_height = d_union * a.height, d_union * a.width
    if MEASURE == "complete":
        turn, _, weight = _aspect_terms(a, b, _ratio(intersection, union), eps)
        d_angle = -2 * upstream * weight * turn * ASPECT_SCALE * _reciprocal(a.width * a.width + a.height * a.height)
        d_width += d_angle * a.height
        d_height -= d_angle * a.width

    # How far each edge of `a` bounds the intersection. For the rest, it bounds the hull.
    left, top = _share(a.x1, b.x1), _share(a.y1, b.y1)
    right, bottom = _share(b.x2, a.x2), _share(b.y2, a.y2)
    d_x1, d_x2 = -d_width - left * d_common_width, d_width + right * d_common_width
    d_y1, d_y2 = -d_height - top * d_common_height, d_height + bottom * d_common_height

    if MEASURE == "distance" or MEASURE == "complete":
        dx, dy = _centre_offset(a, b)
        per_diagonal = _reciprocal(hull_width * hull_width + hull_height * hull_height + eps)
        d_distance = -upstream * per_diagonal
        d_diagonal = -d_distance * ((dx * dx + dy * dy) * per_diagonal)
        d_hull_width, d_hull_height = 2 * d_diagonal * hull_width, 2 * d_diagonal * hull_height
        d_x1, d_x2 = d_x1 + d_distance * dx, d_x2 + d_distance * dx
        d_y1, d_y2 = d_y1 + d_distance * dy, d_y2 + d_distance * dy
    if USES_HULL:
        d_hull_width = tl.where(hull_width > 0, d_hull_width, 0)
        d_hull_height = tl.where(hull_height > 0, d_hull_height, 0)
        d_x1, d_x2 = d_x1 - (1 - left) * d_hull_width, d_x2 + (1 - right) * d_hull_width
        d_y1, d_y2 = d_y1 - (1 - top) * d_hull_height, d_y2 + (1 - bottom) * d_hull_height
    return tl.where(used, d_x1, 0), tl.where(used, d_y1, 0), tl.where(used, d_x2, 0), tl.where(used, d_y2, 0)


@triton.jit
def _nan_if_out_of_range(box) -> tl.tensor:
    """Otherwise 0. Within the limit, no sum of two areas or two squared sides overflows."""
    limit = tl.full((), 2.0**510 if box.x1.dtype == tl.float64 else 2.0**62, box.x1.dtype)
    reach = maximum(maximum(tl.abs(box.x1), tl.abs(box.y1)), maximum(tl.abs(box.x2), tl.abs(box.y2)))
    return tl.where(reach <= limit, 0.0, float("nan"))


@triton.jit
def _padded(area, eps, PADDED: tl.constexpr) -> tl.tensor:
    return area + eps if PADDED else area


@triton.jit
def _intersect(a, b, MEASURE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The width, height and area of the intersection, and the area of the union."""
    width = maximum(minimum(a.x2, b.x2) - maximum(a.x1, b.x1), 0.0)
    height = maximum(minimum(a.y2, b.y2) - maximum(a.y1, b.y1), 0.0)
    if MEASURE == "first":
        union = a.width * a.height
    elif MEASURE == "second":
        union = b.width * b.height
    else:
        union = a.width * a.height + b.width * b.height - width * height
    return width, height, width * height, union


@triton.jit
def _hull(a, b) -> tuple[tl.tensor, tl.tensor]:
    """The width and height of the smallest box around both."""
    width = maximum(maximum(a.x2, b.x2) - minimum(a.x1, b.x1), 0.0)
    height = maximum(maximum(a.y2, b.y2) - minimum(a.y1, b.y1), 0.0)
    return width, height


@triton.jit
def _centre_offset(a, b) -> tuple[tl.tensor, tl.tensor]:
    return (a.x1 + a.x2) * 0.5 - (b.x1 + b.x2) * 0.5, (a.y1 + a.y2) * 0.5 - (b.y1 + b.y2) * 0.5


@triton.jit
def _aspect_terms(a, b, iou, eps) -> tuple[tl.tensor, ...]:
    """The angle between the diagonals, and complete IoU's v and alpha. Alpha counts as a constant in gradients."""
    turn = _diagonal_angle(a) - _diagonal_angle(b)
    mismatch = turn * turn * ASPECT_SCALE
    return turn, mismatch, _ratio(mismatch, 1 - iou + mismatch + eps)


@triton.jit
def _diagonal_angle(box) -> tl.tensor:
    return tl.where((box.width == 0) & (box.height == 0), 0, atan(divide(box.width, box.height)))


@triton.jit
def _share(first, second) -> tl.tensor:
    """The derivative of their maximum by `first`. A tie is split evenly, as in torch."""
    return tl.where(first > second, 1.0, tl.where(first == second, 0.5, 0.0)).to(first.dtype)


@triton.jit
def _ratio(part, whole) -> tl.tensor:
    return tl.where(whole == 0, 0, divide(part, whole))


@triton.jit
def _reciprocal(whole) -> tl.tensor:
    """Gradients decide nothing, so the fast division will do."""
    return tl.where(whole == 0, 0, 1 / whole)
