"""The features of points, reduced over each voxel."""

import numpy as np

from tritonops_reference.common.types import Array, compute_type

ELEMENTS = 2**22  # of the features, reduced at once


def scatter_points(feats: Array, coors: Array, reduce_type: str) -> tuple[Array, Array, Array, Array, Array]:
    """Each voxel's features and coordinates, each point's voxel, each voxel's span, and each maximum's point.

    A span is a range of the points sorted by voxel, where those without one come first.
    """
    inside = np.flatnonzero((coors >= 0).all(1))
    members = inside[np.lexsort(coors[inside].T[::-1])]
    opens = np.ones(len(members), bool)
    opens[1:] = (coors[members[1:]] != coors[members[:-1]]).any(1)
    starts = np.flatnonzero(opens)
    sizes = np.diff(starts, append=len(members))
    owners = np.full(len(coors), -1, np.int32)
    owners[members] = np.cumsum(opens) - 1
    spans = np.stack([starts, starts + sizes], 1) + len(coors) - len(members)

    channels, step = feats.shape[1], max(ELEMENTS // max(len(members), 1), 1)
    reduced = np.empty((len(starts), channels), feats.dtype)
    winners = np.empty((len(starts), channels if reduce_type == "max" else 0), np.int32)
    for block in (slice(first, first + step) for first in range(0, channels, step)):
        values = np.ascontiguousarray(feats[members, block].T)  # `reduceat` is quick only along rows
        if reduce_type == "max":
            maxima = np.fmax(np.fmax.reduceat(values, starts, 1), -np.inf)
            holders = np.where(values == np.repeat(maxima, sizes, 1), members, len(feats))
            earliest = np.minimum.reduceat(holders, starts, 1)
            reduced[:, block], winners[:, block] = maxima.T, np.where(earliest < len(feats), earliest, -1).T
        else:
            with np.errstate(all="ignore"):
                reduced[:, block] = _sums(values, starts, sizes if reduce_type == "mean" else 1).T
    return reduced, coors[members[starts]], owners, spans.astype(np.int32), winners


def _sums(values: Array, starts: Array, divisors: Array | int) -> Array:
    """Of the runs in each row, divided. A sum that overflows on the way is taken again from smaller terms."""
    sums = np.add.reduceat(values, starts, 1, np.float64) / divisors
    if np.isfinite(sums).all():
        return sums
    smaller = np.add.reduceat(np.ldexp(values.astype(np.float64), -32), starts, 1) / divisors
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
