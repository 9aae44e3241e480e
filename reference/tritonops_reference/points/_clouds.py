"""What the operators on neighbourhoods share: the distance that decides, and clouds that are stacked end to end."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import numpy as np

from tritonops_reference.common.types import Array, compute_type

PAIRS = 2**17  # of centres and points at once, unless one centre has more


def planes_of(points: Array, *others: Array) -> Array:
    """[..., 3] as [3, ...], in the type in which it meets the `others`."""
    return np.ascontiguousarray(np.moveaxis(points, -1, 0), compute_type(points, *others))


def squared_distance(first: Array, second: Array) -> Array:
    """Between planes [3, ...] that broadcast."""
    with np.errstate(over="ignore", invalid="ignore"):
        x, y, z = (first[axis] - second[axis] for axis in range(3))
        return x * x + y * y + z * z


def distance_rows(points: Array, centres: Array) -> Iterator[tuple[int, Array]]:
    """The squared distances from centres [M, 3] to points [N, 3], a few rows at a time: (first row, rows)."""
    point_planes, centre_planes = planes_of(points, centres), planes_of(centres, points)
    rows = max(PAIRS // max(len(points), 1), 1)
    for first in range(0, len(centres), rows):
        yield first, squared_distance(point_planes[:, None], centre_planes[:, first : first + rows, None])


def places_in_rows(rows: Array) -> Array:
    """For ascending row numbers, how many of the same come before each."""
    return np.arange(len(rows)) - np.searchsorted(rows, rows)


def fill_balls(balls: Array, rows: Array, indices: Array) -> None:
    """Lists the `indices` in their ascending `rows`, as far as they fit. A list that isn't full repeats its first."""
    place = places_in_rows(rows)
    leads, fits = place == 0, place < balls.shape[1]
    balls[rows[leads]] = indices[leads, None]
    balls[rows[fits], place[fits]] = indices[fits]


def slices_of(counts: Array) -> list[slice]:
    """Of each cloud in a stack. A negative count is 0."""
    return [slice(*ends) for ends in pairwise(accumulate((max(count, 0) for count in counts.tolist()), initial=0))]
