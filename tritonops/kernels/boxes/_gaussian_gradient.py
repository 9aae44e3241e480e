"""The gradient of ProbIoU by the first box. That by the second is the same with the two swapped."""

import triton
import triton.language as tl

from tritonops.kernels.boxes._gaussians import compared


@triton.jit
def probiou_gradient(a, b, upstream, eps) -> tuple[tl.tensor, ...]:
    """`upstream` times the derivatives by `a`'s x, y, long, short and angle. They are 0 wherever `upstream` is."""
    t = compared(a, b, eps)
    # Each `d_term` is that product for a term, and twice it for `spread` and `excess`, which are sums of squares.
    d_log = upstream * t.coefficient / t.distance
    d_spread = -0.25 * d_log / t.determinant
    d_determinant = -4 * d_spread * t.separation
    d_ratio = -0.5 * d_log / t.ratio * t.per_least
    d_excess = d_determinant + d_ratio
    d_area = 2 * (d_determinant - d_ratio * ((t.excess - eps) * t.per_least)) * (b.long * b.short)
    d_area += d_excess * (a.long * a.short - b.long * b.short)
    d_unlike = d_excess * t.cos * t.cos * (a.long * b.short - a.short * b.long)
    d_alike = d_excess * t.sin * t.sin * (a.long * b.long - a.short * b.short)
    d_long = d_area * a.short + d_unlike * b.short + d_alike * b.long + d_spread * a.long * t.across_a * t.across_a
    d_short = d_area * a.long - d_unlike * b.long - d_alike * b.short + d_spread * a.short * t.along_a * t.along_a

    stretch_a, stretch_b = (a.long - a.short) * (a.long + a.short), (b.long - b.short) * (b.long + b.short)
    d_angle = -stretch_a * (d_spread * t.along_a * t.across_a + d_excess * t.sin * t.cos * stretch_b)
    x_a, y_a = _pull(a, t.along_a, t.across_a)
    x_b, y_b = _pull(b, t.along_b, t.across_b)
    flat, zero = t.clamped | (upstream == 0), 0 * upstream
    return (
        tl.where(flat, zero, -d_spread * (x_a + x_b)),
        tl.where(flat, zero, -d_spread * (y_a + y_b)),
        tl.where(flat, zero, d_long),
        tl.where(flat, zero, d_short),
        tl.where(flat, zero, d_angle),
    )


@triton.jit
def by_numbers(gradient, box, gaussians) -> tuple[tl.tensor, ...]:
    """The chain rule, from `probiou_gradient` or a sum of them to the five numbers `box` that gave `gaussians`."""
    d_x, d_y, d_long, d_short, d_angle = gradient
    by_long, by_short = _per_deviation(d_long, gaussians.long), _per_deviation(d_short, gaussians.short)
    tall = tl.abs(box[3]) > tl.abs(box[2])
    by_width, by_height = tl.where(tall, by_short, by_long), tl.where(tall, by_long, by_short)
    return (
        d_x,
        d_y,
        tl.where(by_width == 0, 0, by_width * box[2]),
        tl.where(by_height == 0, 0, by_height * box[3]),
        d_angle,
    )


@triton.jit
def _pull(box, along, across) -> tuple[tl.tensor, tl.tensor]:
    """Half the derivatives of this box's part of the spread by the offset between the centres."""
    cos, sin = box.cos_head + box.cos_tail, box.sin_head + box.sin_tail
    along, across = box.short * box.short * along, box.long * box.long * across
    return along * cos - across * sin, along * sin + across * cos


@triton.jit
def _per_deviation(slope, deviation) -> tl.tensor:
    return tl.where((slope == 0) | (deviation == 0), 0, slope / (12 * deviation))
