"""The overlap of two quadrilaterals, each a tuple (x1, y1, ..., x4, y4) of float64 blocks.

A polygon is the signed sum of the regions under its edges. So the area that two share is half the signed sum, over all
pairs of their edges, of the area between the two. Nothing is clipped or sorted, and the sum is continuous in the
corners: shared edges, either winding and concave corners are no special cases. Its terms cancel, hence float64.
"""

import triton
import triton.language as tl

from tritonops.kernels.common.arithmetic import all_finite

NOISE = tl.constexpr(2.0**-46)  # of the terms' sum: a smaller area is what rounding left of 0


@triton.jit
def load_numbers(first, stride, mask, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """From a block of pointers to each one's first number."""
    numbers = ()
    for i in tl.static_range(8):
        numbers += (tl.load(first + tl.cast(stride, tl.int64) * i, mask, 0).to(DTYPE),)  # type: ignore[assignment]
    return numbers


@triton.jit
def widened(q) -> tuple[tl.tensor, ...]:
    numbers = ()
    for i in tl.static_range(8):
        numbers += (q[i].to(tl.float64),)  # type: ignore[assignment]
    return numbers


@triton.jit
def hull_of(q) -> tuple[tl.tensor, ...]:
    """x1, y1, x2 and y2; NaN if a corner isn't finite."""
    poison = tl.where(all_finite(q), 0.0, float("nan")).to(q[0].dtype)
    return (
        tl.minimum(tl.minimum(q[0], q[2]), tl.minimum(q[4], q[6])) + poison,
        tl.minimum(tl.minimum(q[1], q[3]), tl.minimum(q[5], q[7])) + poison,
        tl.maximum(tl.maximum(q[0], q[2]), tl.maximum(q[4], q[6])) + poison,
        tl.maximum(tl.maximum(q[1], q[3]), tl.maximum(q[5], q[7])) + poison,
    )


@triton.jit
def _area(q) -> tl.tensor:
    return 0.5 * tl.abs((q[4] - q[0]) * (q[7] - q[3]) - (q[5] - q[1]) * (q[6] - q[2]))


@triton.jit
def _slope(x1, y1, x2, y2) -> tl.tensor:
    return (y2 - y1) / tl.where(x1 == x2, 1, x2 - x1)


@triton.jit
def _turned(q) -> tuple[tl.tensor, ...]:
    """The same outline, from its next corner on."""
    return q[2], q[3], q[4], q[5], q[6], q[7], q[0], q[1]


@triton.jit
def quadrilateral_overlap(a, b, over_first) -> tl.tensor:
    """IoU, or if `over_first` isn't 0 the share of `a` that `b` covers. NaN unless all is finite; 0 without area."""
    area_a, area_b, finite = _area(a), _area(b), all_finite(a) & all_finite(b)
    slopes = (
        _slope(b[0], b[1], b[2], b[3]), _slope(b[2], b[3], b[4], b[5]),
        _slope(b[4], b[5], b[6], b[7]), _slope(b[6], b[7], b[0], b[1]),
    )  # fmt: skip
    total = tl.zeros_like(area_a + area_b)
    size = tl.zeros_like(total)
    for _edge in tl.range(4):
        slope = _slope(a[0], a[1], a[2], a[3])
        for j in tl.static_range(4):
            x, y, next_x = b[2 * j], b[2 * j + 1], b[(2 * j + 2) % 8]
            left = tl.maximum(tl.minimum(a[0], a[2]), tl.minimum(x, next_x))
            right = tl.minimum(tl.maximum(a[0], a[2]), tl.maximum(x, next_x))
            at_left = (a[1] - y) + ((left - a[0]) * slope - (left - x) * slopes[j])
            at_right = (a[1] - y) + ((right - a[0]) * slope - (right - x) * slopes[j])
            gaps, product = tl.abs(at_left) + tl.abs(at_right), at_left * at_right
            between = tl.where(product < 0, gaps + 2 * product / gaps, gaps)  # two triangles if the edges cross
            between = tl.where(left < right, (right - left) * between, 0)
            total += tl.where((a[0] < a[2]) == (x < next_x), between, -between)
            size += between
        a = _turned(a)
    shared = tl.where(tl.abs(total) > size * NOISE, 0.25 * tl.abs(total), 0)
    shared = tl.minimum(shared, tl.minimum(area_a, area_b))
    whole = tl.where(over_first != 0, area_a, area_a + area_b - shared)
    return tl.where(finite, tl.where(shared > 0, shared / whole, 0), float("nan"))
