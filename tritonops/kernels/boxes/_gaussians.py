"""The ProbIoU of two rotated boxes, for any kernel that has two blocks of `Gaussians` that broadcast.

The reference's file of this name derives the formulas. The value decides things, so it has the reference's bits: launch
without fusion. Only preparing a box uses float64.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonops.kernels.boxes._loading import load_four
from tritonops.kernels.common.arithmetic import (
    INVERSE_FACTORIALS,
    all_finite,
    divide,
    exp_in_own_type,
    maximum,
    sin_cos,
)


class Gaussians(NamedTuple):
    """Standard deviations along and across the longer side, whose direction is in heads of 12 bits and their tails."""

    x: Any
    y: Any
    long: Any
    short: Any
    cos_head: Any
    cos_tail: Any
    sin_head: Any
    sin_tail: Any


@triton.jit
def load_five(first, stride, mask, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """(cx, cy, w, h, radians), from a block of pointers to the first of them."""
    x, y, width, height = load_four(first, stride, mask, DTYPE)
    return x, y, width, height, tl.load(first + 4 * tl.cast(stride, tl.int64), mask).to(DTYPE)


@triton.jit
def gaussians_of(box, min_variance=0.0) -> Gaussians:
    """From a tuple (cx, cy, w, h, radians) in the compute type. A box that isn't finite has NaN deviations."""
    x, y, width, height, angle = box
    sin, cos = sin_cos(angle)
    tall = tl.abs(height) > tl.abs(width)
    cos, sin = tl.where(tall, -sin, cos), tl.where(tall, cos, sin)
    finite = all_finite(box)
    long = tl.where(finite, _deviation(tl.where(tall, height, width), min_variance), float("nan"))
    short = tl.where(finite, _deviation(tl.where(tall, width, height), min_variance), float("nan"))
    cos_head, sin_head = _head(cos.to(x.dtype)), _head(sin.to(x.dtype))
    return Gaussians(x, y, long, short, cos_head, (cos - cos_head).to(x.dtype), sin_head, (sin - sin_head).to(x.dtype))


@triton.jit
def probiou(a, b, eps) -> tl.tensor:
    """In [0, 1], or NaN. `eps` is a scalar of the compute type."""
    return compared(a, b, eps).iou


class Comparison(NamedTuple):
    """The IoU, and the terms on the way to it that its gradient needs."""

    iou: Any
    along_a: Any
    across_a: Any
    along_b: Any
    across_b: Any
    cos: Any
    sin: Any
    excess: Any
    determinant: Any
    per_least: Any
    ratio: Any
    separation: Any
    coefficient: Any
    distance: Any
    clamped: Any


@triton.jit
def compared(a, b, eps) -> Comparison:
    dx, dx_head, dx_tail = _difference(b.x, a.x)
    dy, dy_head, dy_tail = _difference(b.y, a.y)
    cos_a, sin_a = a.cos_head + a.cos_tail, a.sin_head + a.sin_tail
    cos_b, sin_b = b.cos_head + b.cos_tail, b.sin_head + b.sin_tail
    along_a, across_a = cos_a * dx + sin_a * dy, _cross(a, dx_head, dx_tail, dy_head, dy_tail)
    along_b, across_b = cos_b * dx + sin_b * dy, _cross(b, dx_head, dx_tail, dy_head, dy_tail)
    cos, sin = cos_a * cos_b + sin_a * sin_b, _cross(a, b.cos_head, b.cos_tail, b.sin_head, b.sin_tail)

    area_a, area_b = a.long * a.short, b.long * b.short
    least = 4 * area_a * area_b
    excess = (area_a - area_b) * (area_a - area_b) + _squares(
        cos * (a.long * b.short - a.short * b.long), sin * (a.long * b.long - a.short * b.short)
    )
    spread = _squares(a.short * along_a, a.long * across_a) + _squares(b.short * along_b, b.long * across_b)
    determinant = least + excess + eps
    separation = divide(0.25 * spread, determinant)
    one = tl.full(least.shape, 1, least.dtype)
    per_least = divide(one, least + eps)
    ratio = (least + excess) * per_least + eps

    root, decay = _sqrt(ratio), exp_in_own_type(-separation)
    scale = divide(one, root + ratio)
    coefficient = decay * (1 + root) * scale
    squared = ((excess - eps) * per_least + eps + _one_less(decay, separation) * (1 + root)) * scale
    lowest = eps - 0.5 * eps * eps
    distance = _sqrt(maximum(squared, lowest) + eps)
    iou = tl.where(squared < 0.5, 1 - distance, divide(coefficient - eps, 1 + distance))
    apart = (iou < 0) | (least + eps == 0) | (ratio > 2.0**100)
    return Comparison(
        tl.where(apart, 0, iou), along_a, across_a, along_b, across_b, cos, sin, excess, determinant, per_least, ratio,
        separation, coefficient, distance, apart | (squared <= lowest) | (coefficient == 0),
    )  # fmt: skip


@triton.jit
def _deviation(side, min_variance) -> tl.tensor:
    wide = side.to(tl.float64)
    return tl.sqrt(wide * wide * (1 / 12) + min_variance).to(side.dtype)


@triton.jit
def _head(x) -> tl.tensor:
    scaled = x * 4097
    return scaled - (scaled - x)


@triton.jit
def _difference(end, start) -> tuple[tl.tensor, ...]:
    """Rounded; and as a head and a tail, which has what the rounding lost."""
    difference = end - start
    back = difference - end
    head = _head(difference)
    return difference, head, (difference - head) + ((end - (difference - back)) - (start + back))


@triton.jit
def _cross(a, x_head, x_tail, y_head, y_tail) -> tl.tensor:
    mixed = (a.cos_head * y_tail - a.sin_tail * x_head) + (a.cos_tail * y_head - a.sin_head * x_tail)
    return (a.cos_head * y_head - a.sin_head * x_head) + (mixed + (a.cos_tail * y_tail - a.sin_tail * x_tail))


@triton.jit
def _squares(x, y) -> tl.tensor:
    return x * x + y * y


@triton.jit
def _sqrt(x) -> tl.tensor:
    if x.dtype == tl.float64:
        return tl.sqrt(x)
    else:
        return tl.sqrt_rn(x)


@triton.jit
def _one_less(decay, x) -> tl.tensor:
    """1 - `decay`, which is exp(-x), by a series where that would cancel."""
    TERMS: tl.constexpr = 12 if x.dtype == tl.float64 else 6
    series = tl.zeros_like(x)
    for n in tl.static_range(TERMS, 0, -1):
        series = INVERSE_FACTORIALS[n] - series * x
    return tl.where(x < 0.25, series * x, 1 - decay)
