"""The k nearest points to each centre, nearest first, and of equally near ones the first."""

import numpy as np

from tritonops_reference.common.types import Array, compute_type
from tritonops_reference.points._clouds import distance_rows, places_in_rows, slices_of


def knn(points: Array, centres: Array, k: int) -> Array:
    return _nearest(points, centres, k)[1].transpose(0, 2, 1)


def three_nn(points: Array, centres: Array) -> tuple[Array, Array]:
    squared, indices = _nearest(points, centres, 3)
    return np.sqrt(squared), indices


def stacked_three_nn(points: Array, centres: Array, point_counts: Array, centre_counts: Array) -> tuple[Array, Array]:
    distances, indices = (
        np.full(centres.shape, np.inf, compute_type(points, centres)),
        np.full(centres.shape, -1, np.int32),
    )
    for cloud, rows in zip(slices_of(point_counts), slices_of(centre_counts), strict=True):
        if len(points[cloud]):
            (distances[rows],), (nearest,) = three_nn(points[None, cloud], centres[None, rows])
            indices[rows] = cloud.start + nearest
    return distances, indices


def _nearest(points: Array, centres: Array, k: int) -> tuple[Array, Array]:
    """Squared distances and indices, [B, M, k]."""
    clouds, count, _ = points.shape
    squared = np.full((*centres.shape[:2], k), np.inf, compute_type(points, centres))
    if not count:
        return squared, np.full(squared.shape, -1, np.int32)
    indices, last = np.zeros(squared.shape, np.int32), min(k, count) - 1
    for cloud in range(clouds):
        for first, distances in distance_rows(points[cloud], centres[cloud]):
            reach = np.fmin(np.partition(distances, last, 1)[:, last, None], np.finfo(distances.dtype).max)
            row, index = np.divmod(np.flatnonzero(distances <= reach), count)
            index = index[np.lexsort((distances[row, index], row))]  # stable, and the rows stay as they are
            place = places_in_rows(row)
            row, index, place = row[place < k], index[place < k], place[place < k]
            squared[cloud, first + row, place], indices[cloud, first + row, place] = distances[row, index], index
    return squared, indices
