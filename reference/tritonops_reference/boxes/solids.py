"""Upright boxes in space, (x, y, z, dx, dy, dz, yaw). The geometry of their footprints is in `_rectangles`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tritonops_reference.boxes._rectangles import (
    PAIRS_PER_BLOCK,
    Rectangles,
    area_gradient,
    intersection,
    meeting_pairs,
    rectangles_of,
    turned,
)
from tritonops_reference.common.types import Array, compute_type

FOOTPRINT = [0, 1, 3, 4, 6]
TESTS_PER_BLOCK = 1 << 16  # of a point against a box


class Solids(NamedTuple):
    footprint: Rectangles  # all NaN for a box that isn't finite
    z: Array
    dz: Array

    def take(self, indices: Array) -> "Solids":
        return Solids(self.footprint.take(indices), self.z[indices], self.dz[indices])

    def widened(self) -> "Solids":
        return Solids(self.footprint.widened(), self.z.astype(np.float64), self.dz.astype(np.float64))

    @property
    def volume(self) -> Array:
        return self.footprint.area * self.dz


@np.errstate(all="ignore")
def solid_overlap(boxes1: Array, boxes2: Array, footprints: bool) -> Array:
    """[N, 7] and [M, 7] to [N, M]: the IoU of volumes, or the area that the `footprints` share."""
    dtype = compute_type(boxes1, boxes2)
    first, second = solids_of(boxes1, dtype), solids_of(boxes2, dtype)
    result = np.zeros((len(boxes1), len(boxes2)), dtype)
    for rows, columns in meeting_pairs(first.footprint, second.footprint):
        a, b = first.take(rows), second.take(columns)
        result[rows, columns] = intersection(a.footprint.widened(), b.footprint.widened()) if footprints else _iou(a, b)
    return result


@np.errstate(all="ignore")
def paired_solid_iou(boxes1: Array, boxes2: Array) -> Array:
    """[B, N, 7] twice to [B, N]."""
    result = np.empty(boxes1.shape[:-1], compute_type(boxes1, boxes2))
    for block, a, b in _partners(boxes1, boxes2):
        result.reshape(-1)[block] = _iou(a, b)
    return result


@np.errstate(all="ignore")
def paired_solid_iou_backward(grad: Array, boxes: Array, others: Array) -> Array:
    """The gradient of `boxes`, [B, N, 7]."""
    upstream, result = grad.reshape(-1), np.empty((grad.size, 7), grad.dtype)
    for block, a, b in _partners(boxes, others):
        result[block] = _iou_gradient(a.widened(), b.widened(), upstream[block]).T
    return result.reshape(boxes.shape)


@np.errstate(all="ignore")
def points_in_solids(points: Array, boxes: Array, first_only: bool) -> Array:
    """[B, M, 3] and [B, T, 7], whose z is their bottom, to flags [B, M, T], or each point's first box [B, M]."""
    dtype, (clouds, count, _), box_count = compute_type(points, boxes), points.shape, boxes.shape[1]
    result = np.full((clouds, count) if first_only else (clouds, count, box_count), -1, np.int32)
    for cloud in range(clouds if box_count else 0):
        solids, step = solids_of(boxes[cloud], dtype), max(TESTS_PER_BLOCK // box_count, 1)
        for start in range(0, count, step):
            held = holds(solids, offsets_in(solids, points[cloud, start : start + step].T[..., None].astype(dtype)))
            result[cloud, start : start + step] = np.where(held.any(1), held.argmax(1), -1) if first_only else held
    return result


def offsets_in(solids: Solids, planes: Array) -> tuple[Array, Array, Array]:
    """Of points [3, ...] that broadcast against the boxes, whose z is their bottom: from the centre, along its axes."""
    (centre_x, centre_y), (cos, sin) = (part.astype(planes.dtype) for part in solids.footprint[:2])
    x, y = planes[0] - centre_x, planes[1] - centre_y
    return x * cos + y * sin, y * cos - x * sin, planes[2] - (solids.z + solids.dz * 0.5)


def holds(solids: Solids, offsets: tuple[Array, Array, Array], margin: float = 0.0) -> Array:
    """A box holds its top and bottom, but not its sides, which the `margin` moves outwards."""
    (along, across, up), (half_dx, half_dy) = offsets, solids.footprint.half + margin
    return (abs(along) < half_dx) & (abs(across) < half_dy) & (abs(up) <= solids.dz * 0.5)


def solids_of(boxes: Array, dtype: np.dtype[Any]) -> Solids:
    boxes = boxes.astype(dtype)
    footprints = np.where(np.isfinite(boxes).all(1, keepdims=True), boxes[:, FOOTPRINT], np.nan)
    return Solids(rectangles_of(footprints, "clockwise", dtype), boxes[:, 2], boxes[:, 5])


def _partners(boxes1: Array, boxes2: Array) -> Iterator[tuple[slice, Solids, Solids]]:
    dtype, first, second = compute_type(boxes1, boxes2), boxes1.reshape(-1, 7), boxes2.reshape(-1, 7)
    for start in range(0, len(first), PAIRS_PER_BLOCK):
        block = slice(start, start + PAIRS_PER_BLOCK)
        yield block, solids_of(first[block], dtype), solids_of(second[block], dtype)


def _shared_height(a: Solids, b: Solids) -> Array:
    """From the distance of the centres, so that it is as exact far above the ground, and all of a nested box's."""
    return np.maximum(np.minimum((a.dz + b.dz) * 0.5 - abs(a.z - b.z), np.minimum(a.dz, b.dz)), 0)


def _iou(a: Solids, b: Solids) -> Array:
    common = intersection(a.footprint, b.footprint) * _shared_height(a, b)
    return np.where(common == 0, 0, common / (a.volume + b.volume - common))


def _iou_gradient(a: Solids, b: Solids, upstream: Array) -> Array:
    """[7, N], by the numbers of `a`."""
    area, height = intersection(a.footprint, b.footprint), _shared_height(a, b)
    common = area * height
    union = a.volume + b.volume - common
    by_volume = -upstream * (common / union) / union
    by_common = upstream / union - by_volume
    in_plan = area_gradient(a.footprint, b.footprint, by_common * height, by_volume * a.dz)
    # The top and the bottom each count if they are inside `b`, and half if they lie on its own.
    rise, room = a.z - b.z, (b.dz - a.dz) * 0.5
    top, bottom = by_common * area * np.heaviside([room - rise, room + rise], 0.5)
    by_dz = (top + bottom) / 2 + by_volume * a.footprint.area
    gradient = [*turned(in_plan[:2], a.footprint.axis), top - bottom, *in_plan[2:4], by_dz, in_plan[4]]
    return np.where(common == 0, 0, gradient)
