"""The features of points, reduced over each voxel."""

import numpy as np

from tritonops_reference.common.runs import rows_at, runs_of
from tritonops_reference.common.types import Array, compute_type


def scatter_points(feats: Array, coors: Array, reduce_type: str) -> tuple[Array, Array, Array, Array, Array]:
    """Each voxel's features and coordinates, each point's voxel, each voxel's span, and each maximum's point.

    A span is a range of the points sorted by voxel, where those without one come first.
    """
    planes = np.ascontiguousarray(coors.T, np.int64)  # NumPy is slow along short rows
    inside = np.flatnonzero((planes >= 0).all(0))
    runs = runs_of(_keys(planes.take(inside, 1)))
    runs = runs._replace(order=inside[runs.order])
    (members, starts, sizes), channels = runs, feats.shape[1]
    owners = np.full(len(coors), -1, np.int32)
    owners[members] = np.repeat(np.arange(len(starts), dtype=np.int32), sizes)
    spans = np.stack([starts, starts + sizes], 1) + len(coors) - len(members)

    reduced = np.empty((len(starts), channels), feats.dtype)
    winners = np.empty((len(starts), channels if reduce_type == "max" else 0), np.int32)
    for voxels, by_voxel, block in runs.blocks(channels):
        points = by_voxel.T.copy()
        values = rows_at(feats, points, block)
        if reduce_type == "max":
            reduced[voxels, block], winners[voxels, block] = _maxima(values, points)
        else:
            with np.errstate(all="ignore"):
                reduced[voxels, block] = _sums(values, len(points) if reduce_type == "mean" else 1)
    return reduced, coors[members[starts]], owners, spans.astype(np.int32), winners


def _keys(planes: Array) -> Array:
    """Integers in the order of the coordinates [D, N], the first axis first."""
    keys = planes[0]
    for plane in planes[1:]:
        if (int(keys.max(initial=0)) + 1) * (int(plane.max(initial=0)) + 1) >= 2**63:
            # Their ranks have 30 bits at most.
            keys, plane = (np.unique(wide, return_inverse=True)[1] for wide in (keys, plane))
        keys = keys * (plane.max(initial=0) + 1) + plane
    return keys


def _maxima(values: Array, points: Array) -> tuple[Array, Array]:
    """Of the values [L, voxels, C] of points [L, voxels], each with the first point that has it, or -1."""
    length, voxels = points.shape
    maxima = np.fmax.reduce(values, 0, initial=-np.inf)
    from_end = np.arange(length, 0, -1, dtype=np.min_scalar_type(length))  # `argmax` is slow along a first axis
    earliest = ((values == maxima) * from_end[:, None, None]).max(0)
    by_place = np.vstack([np.full(voxels, -1), points[::-1]]).T.astype(np.int32, order="C")
    return maxima, by_place.take(earliest + np.arange(voxels)[:, None] * (length + 1))


def _sums(values: Array, divisor: int) -> Array:
    """Along the first axis, divided. A sum that overflows on the way is taken again from smaller terms."""
    sums = values.sum(0, np.float64) / divisor
    if np.isfinite(sums).all():
        return sums
    smaller = np.ldexp(values.astype(np.float64), -32).sum(0) / divisor
    return np.where(np.isfinite(sums), sums, np.ldexp(smaller, 32))


def scatter_points_backward(grad: Array, owners: Array, spans: Array | None, winners: Array | None) -> Array:
    """Of a mean if there are `spans`, of a maximum if there are `winners`, and otherwise of a sum."""
    result = np.zeros((len(owners), grad.shape[1]), grad.dtype)
    if winners is not None:
        voxel, channel = np.nonzero(winners >= 0)
        result[winners[voxel, channel], channel] = grad[voxel, channel]
        return result
    shares = grad if spans is None else grad / np.diff(spans).astype(compute_type(grad))
    result[owners >= 0] = shares[owners[owners >= 0]]
    return result
