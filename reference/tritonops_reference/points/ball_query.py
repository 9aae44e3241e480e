"""The first points within a radius of each centre. A ball that isn't full repeats its first point."""

import numpy as np

from tritonops_reference.common.types import Array
from tritonops_reference.points._clouds import distance_rows, fill_balls, slices_of


def ball_query(points: Array, centres: Array, min_radius: float, max_radius: float, samples: int) -> Array:
    balls = np.full((*centres.shape[:2], samples), 0 if points.shape[1] else -1, np.int32)
    for cloud in range(len(points)):
        _fill(balls[cloud], points[cloud], centres[cloud], min_radius, max_radius)
    return balls


def stacked_ball_query(
    points: Array, centres: Array, point_counts: Array, centre_counts: Array, min_radius: float, max_radius: float,
    samples: int,
) -> Array:  # fmt: skip
    balls = np.zeros((len(centres), samples), np.int32)
    balls[:, :1] = -1
    for cloud, rows in zip(slices_of(point_counts), slices_of(centre_counts), strict=True):
        _fill(balls[rows], points[cloud], centres[rows], min_radius, max_radius)
    return balls


def _fill(balls: Array, points: Array, centres: Array, min_radius: float, max_radius: float) -> None:
    """Leaves an empty ball as it is."""
    for first, distances in distance_rows(points, centres):
        with np.errstate(over="ignore"):
            inner, outer = np.square(np.array([min_radius, max_radius], distances.dtype))
        inside = ((distances >= inner) & (distances < outer)) | (distances == 0)
        row, index = np.divmod(np.flatnonzero(inside), max(len(points), 1))
        fill_balls(balls, first + row, index)
