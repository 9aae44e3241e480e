"""The first points within a radius of each centre, among those of the voxels around it."""

import math
from collections.abc import Sequence

import numpy as np

from tritonops_reference.common.types import Array
from tritonops_reference.points._clouds import PAIRS, fill_balls, planes_of, squared_distance


def voxel_query(
    points: Array, centres: Array, cells: Array, grid: Array, reach: Sequence[int], radius: float, samples: int
) -> Array:
    balls = np.zeros((len(centres), samples), np.int32)
    balls[:, :1] = -1
    point_planes, centre_planes = planes_of(points, centres), planes_of(centres, points)
    with np.errstate(over="ignore"):
        limit = min(np.square(point_planes.dtype.type(radius)), np.finfo(point_planes.dtype).max)
    reaches = (0, *reach)  # a centre sees only its own cloud
    sides = [min(2 * extent + 1, size) for extent, size in zip(reaches, grid.shape, strict=True)]
    if not grid.size:
        return balls
    windows, step = np.lib.stride_tricks.sliding_window_view(grid, sides), max(PAIRS // math.prod(sides), 1)
    for first in range(0, len(centres), step):
        # A window that sticks out of the grid is moved in, and the voxels that it gains by that are dropped.
        middles = cells[first : first + step].astype(np.int64).clip(-(2**40), 2**40)
        corners = (middles - reaches).clip(0, np.subtract(grid.shape, sides))
        candidates = windows[tuple(corners.T)]
        occupied = np.flatnonzero((candidates >= 0) & (candidates < len(points)))
        (row, *voxel), index = np.unravel_index(occupied, candidates.shape), candidates.ravel()[occupied]
        near = (abs(corners[row] + np.transpose(voxel) - middles[row]) <= reaches).all(1)
        near &= squared_distance(point_planes[:, index], centre_planes[:, first + row]) <= limit
        fill_balls(balls, first + row[near], index[near])
    return balls
