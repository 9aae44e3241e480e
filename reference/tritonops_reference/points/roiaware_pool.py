"""The features of points, pooled over a grid of cells in each box. A cell takes its first `capacity` points."""

from collections.abc import Iterator, Sequence

import numpy as np

from tritonops_reference.common.types import Array
from tritonops_reference.points._clouds import places_in_rows
from tritonops_reference.points._members import members_of


def roiaware_pool3d(
    boxes: Array, points: Array, features: Array, size: Sequence[int], capacity: int, takes_max: bool, margin: float,
    lists_members: bool,
) -> tuple[Array, Array, Array, Array, Array]:  # fmt: skip
    """For each cell: its features, its number of points, its last point, each maximum's point, and all its points."""
    shape, channels = (len(boxes), *size), features.shape[1]
    pooled, counts, lasts = (
        np.zeros((*shape, channels), features.dtype),
        np.zeros(shape, np.int32),
        np.full(shape, -1, np.int32),
    )
    winners = np.full((*shape, channels if takes_max else 0), -1, np.int32)
    lists = np.zeros((*shape, capacity if lists_members else 0), np.int32)
    for box, (members, cells) in enumerate(_cells_of_members(boxes, points, size, margin)):
        order = np.argsort(cells, kind="stable")
        places = places_in_rows(cells[order])
        taken, places = order[places < capacity], places[places < capacity]
        members, cells, starts = members[taken], cells[taken], np.flatnonzero(places == 0)
        sizes, filled = np.diff(starts, append=len(members)), _index(box, cells[starts], size)
        counts[filled], lasts[filled] = sizes, members[starts + sizes - 1]
        if lists_members:
            lists[(*_index(box, cells, size), places)] = members
        values = features[members]
        if takes_max:
            maxima = np.fmax.reduceat(values, starts)
            holders = np.where(values == np.repeat(maxima, sizes, 0), members[:, None], len(points))
            pooled[filled] = np.where(maxima > -np.inf, maxima, 0)
            winners[filled] = np.where(maxima > -np.inf, np.minimum.reduceat(holders, starts), -1)
        else:
            with np.errstate(all="ignore"):
                pooled[filled] = np.add.reduceat(values, starts, dtype=np.float64) / sizes[:, None]
    return pooled, counts, lasts, winners, lists


@np.errstate(all="ignore")
def roiaware_pool3d_backward(
    grad: Array, boxes: Array, points: Array, counts: Array, lasts: Array, winners: Array | None, margin: float
) -> Array:
    size, result = grad.shape[1:4], np.zeros((len(points), grad.shape[4]))
    for box, (members, cells) in enumerate(_cells_of_members(boxes, points, size, margin)):
        at = _index(box, cells, size)
        if winners is None:
            result[members] += np.where((members <= lasts[at])[:, None], grad[at] / counts[at][:, None], 0)
        else:
            result[members] += np.where(winners[at] == members[:, None], grad[at], 0)
    return result


def _cells_of_members(boxes: Array, points: Array, size: Sequence[int], margin: float) -> Iterator[tuple[Array, Array]]:
    """For each box, its points and their places in its flattened grid."""
    for box, members, offsets in members_of(boxes, points, margin):
        half, sides = np.vstack([box.footprint.half, box.dz * 0.5]), np.array(size, offsets.dtype)[:, None]
        with np.errstate(all="ignore"):
            positions = (offsets + half) / ((half + half) / sides)
        cells = np.fmin(np.fmax(positions, 0), sides - 1).astype(np.intp)  # a flat box has 0 / 0, and uses cell 0
        yield members, np.ravel_multi_index(tuple(cells), size)


def _index(box: int, cells: Array, size: Sequence[int]) -> tuple[Array, ...]:
    return np.full(len(cells), box), *np.unravel_index(cells, size)
