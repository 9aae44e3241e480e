"""Farthest point sampling: each sample is the point that lies farthest from all the samples before it."""

from collections.abc import Callable

import numpy as np

from tritonops_reference.common.types import Array, compute_type
from tritonops_reference.points._clouds import planes_of, slices_of, squared_distance

NOT_FINITE, TAKEN = -1, -2  # below every distance, so these points come last


def farthest_points(points: Array, samples: int) -> Array:
    planes = planes_of(points)

    def distances_from(cloud: Array, index: Array) -> Array:
        return squared_distance(planes, planes[:, cloud, index, None])

    return _sample(np.all(np.isfinite(planes), axis=0), distances_from, samples, planes.dtype)


def farthest_by_distances(distances: Array, samples: int) -> Array:
    def distances_from(cloud: Array, index: Array) -> Array:
        return np.maximum(distances[cloud, index], 0)

    return _sample(np.isfinite(distances.diagonal(0, 1, 2)), distances_from, samples, compute_type(distances))


def stacked_farthest_points(points: Array, point_counts: Array, sample_counts: Array, samples: int) -> Array:
    chosen = np.full(samples, -1, np.int32)
    for cloud, own in zip(slices_of(point_counts), slices_of(sample_counts), strict=True):
        if len(points[cloud]):
            chosen[own] = cloud.start + farthest_points(points[None, cloud], len(chosen[own]))[0]
    return chosen


def _sample(finite: Array, distances_from: Callable[[Array, Array], Array], samples: int, dtype: np.dtype) -> Array:
    clouds, count = finite.shape
    cloud, chosen = np.arange(clouds), np.full((clouds, samples), 0 if count else -1, np.int32)
    gaps = np.where(finite, np.inf, NOT_FINITE).astype(dtype)
    for step in range(min(samples, count)):
        chosen[:, step] = index = gaps.argmax(1)
        np.fmin(gaps, distances_from(cloud, index), out=gaps)
        gaps[cloud, index] = TAKEN
    return chosen
