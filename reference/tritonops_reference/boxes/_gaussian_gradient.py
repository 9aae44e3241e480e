"""The gradient of ProbIoU by the first box. That by the second is the same with the two swapped."""

import numpy as np

from tritonops_reference.boxes._gaussians import Comparison, Gaussians
from tritonops_reference.common.types import Array


@np.errstate(all="ignore")
def probiou_gradient(a: Gaussians, b: Gaussians, upstream: Array, eps: float) -> Array:
    """[5, ...]: `upstream` times the derivatives by `a`'s x, y, long, short and angle. It is 0 where `upstream` is."""
    t = Comparison(a, b, eps)
    stretch_a, stretch_b = ((box.long - box.short) * (box.long + box.short) for box in (a, b))

    def by_shape(spread: Array, excess: Array, least: Array | int) -> Array:
        """From the derivatives of the three terms that depend on the box. Its centre moves only the first."""
        separation = (spread / 4 - t.separation * (excess + least)) / t.determinant
        return separation + (excess - (t.excess - eps) * t.per_least * least) / t.ratio * t.per_least / 2

    pull = _pull(a, t.along_a, t.across_a) + _pull(b, t.along_b, t.across_b)
    areas, unlike, alike = t.gaps[0], t.cos**2 * t.gaps[1], t.sin**2 * t.gaps[2]
    by_long = areas * a.short + unlike * b.short + alike * b.long
    by_short = areas * a.long - unlike * b.long - alike * b.short
    slopes = np.stack([
        *pull / (-2 * t.determinant),
        by_shape(2 * a.long * t.across_a**2, 2 * by_long, 4 * b.long * b.short * a.short),
        by_shape(2 * a.short * t.along_a**2, 2 * by_short, 4 * b.long * b.short * a.long),
        by_shape(-2 * stretch_a * t.along_a * t.across_a, -2 * t.sin * t.cos * stretch_a * stretch_b, 0),
    ])  # fmt: skip
    slopes *= -t.coefficient / (2 * t.distance)
    np.copyto(slopes, 0, where=t.clamped | (upstream == 0))
    return upstream * slopes


@np.errstate(all="ignore")
def by_numbers(gradient: Array, boxes: Array, gaussians: Gaussians) -> Array:
    """The chain rule, from `probiou_gradient` or a sum of them to the `boxes` [..., 5] that gave `gaussians`."""
    sides = np.moveaxis(boxes[..., 2:4], -1, 0).astype(gaussians.x.dtype)
    slopes, deviations = gradient[2:4], np.stack([gaussians.long, gaussians.short])
    slopes, deviations = (np.where(abs(sides[1]) > abs(sides[0]), pair[::-1], pair) for pair in (slopes, deviations))
    by_sides = np.where((slopes == 0) | (deviations == 0), 0, slopes * sides / (12 * deviations))
    return np.stack([*gradient[:2], *by_sides, gradient[4]], axis=-1)


def _pull(box: Gaussians, along: Array, across: Array) -> Array:
    """adj(covariance) times the offset between the centres, which is given in the box's axes."""
    (cos, sin), along, across = box.axis, box.short**2 * along, box.long**2 * across
    return np.stack([cos * along - sin * across, sin * along + cos * across])
