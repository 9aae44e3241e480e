"""Rotated boxes as Gaussians, and their ProbIoU: one less the Hellinger distance between two of them.

A box has the covariance of a uniform density on it. With d between the centres and S the sum of the covariances,

    separation  = d' adj(S) d / (4 (det S + eps))
    ratio       = det S / (least + eps) + eps         where least = 4 sqrt(det S1 det S2)
    coefficient = exp(-separation) / sqrt(ratio)      Bhattacharyya's, at most exp(-eps)
    ProbIoU     = 1 - sqrt(1 - coefficient + eps)     at least 0

From the entries of S these cancel, for thin boxes and for boxes that nearly coincide. In the boxes' own axes,
d' adj(S) d and the excess of det S over `least` are sums of squares, and 1 - coefficient follows from that excess.
Two cross products still cancel. Their factors are split into a head of 12 bits, whose products are exact, and a tail.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tritonops_reference.common.exp import exp_in_own_type
from tritonops_reference.common.sin_cos import sin_cos
from tritonops_reference.common.types import Array

Split = tuple[Array, Array]  # a head and a tail


class Gaussians(NamedTuple):
    """A box that isn't finite has NaN deviations."""

    x: Array
    y: Array
    long: Array  # the standard deviation along the longer side
    short: Array
    cos_head: Array  # the direction of the longer side
    cos_tail: Array
    sin_head: Array
    sin_tail: Array

    def at(self, index: Any) -> "Gaussians":
        """Each part indexed alike: `np.s_[:, None]` makes a list of boxes the rows of a matrix."""
        return Gaussians(*(part[index] for part in self))

    @property
    def axis(self) -> tuple[Array, Array]:
        return self.cos_head + self.cos_tail, self.sin_head + self.sin_tail

    def cross(self, x: Split, y: Split) -> Array:
        """The part of the vector (x, y) that lies across the longer side."""
        heads, tails = self.cos_head * y[0] - self.sin_head * x[0], self.cos_tail * y[1] - self.sin_tail * x[1]
        mixed = (self.cos_head * y[1] - self.sin_tail * x[0]) + (self.cos_tail * y[0] - self.sin_head * x[1])
        return heads + (mixed + tails)


@np.errstate(all="ignore")
def gaussians_of(boxes: Array, dtype: np.dtype[Any], min_variance: float = 0.0) -> Gaussians:
    """From [..., 5], as (cx, cy, w, h, radians)."""
    numbers = np.ascontiguousarray(np.moveaxis(boxes, -1, 0), dtype)
    x, y, width, height, angle = numbers
    sin, cos = sin_cos(angle)
    tall = np.abs(height) > np.abs(width)
    sides = np.where(tall, [height, width], [width, height]).astype(np.float64)
    deviations = np.where(np.isfinite(numbers).all(axis=0), np.sqrt(sides * sides * (1 / 12) + min_variance), np.nan)
    long, short = deviations.astype(dtype)
    axis = np.where(tall, [-sin, cos], [cos, sin])
    heads = _head(axis.astype(dtype))
    tails = (axis - heads).astype(dtype)
    return Gaussians(x, y, long, short, heads[0], tails[0], heads[1], tails[1])


def probiou(a: Gaussians, b: Gaussians, eps: float) -> Array:
    """In [0, 1], or NaN, for boxes that broadcast."""
    return Comparison(a, b, eps).iou


class Comparison:
    """The IoU, and the terms on the way to it that its gradient needs."""

    @np.errstate(all="ignore")
    def __init__(self, a: Gaussians, b: Gaussians, epsilon: float) -> None:
        eps = a.x.dtype.type(epsilon)
        (dx, split_x), (dy, split_y) = _difference(b.x, a.x), _difference(b.y, a.y)
        (cos_a, sin_a), (cos_b, sin_b) = a.axis, b.axis
        self.along_a, self.across_a = cos_a * dx + sin_a * dy, a.cross(split_x, split_y)
        self.along_b, self.across_b = cos_b * dx + sin_b * dy, b.cross(split_x, split_y)
        self.cos = cos_a * cos_b + sin_a * sin_b
        self.sin = a.cross((b.cos_head, b.cos_tail), (b.sin_head, b.sin_tail))

        area_a, area_b = a.long * a.short, b.long * b.short
        self.gaps = area_a - area_b, a.long * b.short - a.short * b.long, a.long * b.long - a.short * b.short
        self.excess = self.gaps[0] ** 2 + ((self.cos * self.gaps[1]) ** 2 + (self.sin * self.gaps[2]) ** 2)
        least = 4 * area_a * area_b
        spread_a = (a.short * self.along_a) ** 2 + (a.long * self.across_a) ** 2
        spread_b = (b.short * self.along_b) ** 2 + (b.long * self.across_b) ** 2
        self.determinant = least + self.excess + eps
        self.separation = 0.25 * (spread_a + spread_b) / self.determinant
        self.per_least = 1 / (least + eps)
        self.ratio = (least + self.excess) * self.per_least + eps

        root, decay = np.sqrt(self.ratio), exp_in_own_type(-self.separation)
        scale = 1 / (root + self.ratio)
        self.coefficient = decay * (1 + root) * scale
        ratio_less_one = (self.excess - eps) * self.per_least + eps
        squared = (ratio_less_one + _one_less(decay, self.separation) * (1 + root)) * scale  # 1 - coefficient
        lowest = eps - eps / 2 * eps  # 1 - exp(-eps)
        self.distance = np.sqrt(np.maximum(squared, lowest) + eps)
        # The second form is the same number, and keeps the digits of a small one.
        iou = np.where(squared < 0.5, 1 - self.distance, (self.coefficient - eps) / (1 + self.distance))
        apart = (iou < 0) | (least + eps == 0) | (self.ratio > 2.0**100)
        self.iou = np.where(apart, 0, iou)
        self.clamped = apart | (squared <= lowest) | (self.coefficient == 0)


def _head(x: Array) -> Array:
    """Veltkamp's split: the leading 12 bits of a float32."""
    scaled = x * 4097
    return scaled - (scaled - x)


def _difference(end: Array, start: Array) -> tuple[Array, Split]:
    """Rounded, and split. The tail has what the rounding lost, by Knuth's two-sum."""
    difference = end - start
    back = difference - end
    lost = (end - (difference - back)) - (start + back)
    head = _head(difference)
    return difference, (head, (difference - head) + lost)


def _one_less(decay: Array, x: Array) -> Array:
    """1 - `decay`, which is exp(-x), by a series where that would cancel."""
    series = np.array([1 / math.factorial(n) for n in range(12 if x.dtype == np.float64 else 6, 0, -1)], x.dtype)
    return np.where(x < 0.25, np.polyval(series, -x) * x, 1 - decay)
