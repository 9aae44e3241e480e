"""Reads the features of points by index. A negative index reads 0, and one past its cloud NaN, or in a stack 0."""

import numpy as np

from tritonops_reference.common.runs import ELEMENTS
from tritonops_reference.common.sums import SHORT_RUN, sum_rows
from tritonops_reference.common.types import Array, compute_type
from tritonops_reference.points._clouds import slices_of


def gather_points(features: Array, indices: Array, weights: Array | None) -> Array:
    clouds, channels, points = features.shape
    dtype = compute_type(features, indices if weights is None else weights)
    out = np.empty((clouds, channels, indices.shape[1]), dtype)
    for cloud in range(clouds):
        padded, columns = _padded(features[cloud], dtype), _columns(indices[cloud], points)
        for tap in range(indices.shape[2]):
            term = padded.take(columns[:, tap], 1)
            with np.errstate(over="ignore", invalid="ignore"):
                if weights is not None:
                    term *= np.where(columns[:, tap] == 0, 0, weights[cloud, :, tap])
                out[cloud] = out[cloud] + term if tap else term
    return out


@np.errstate(over="ignore", invalid="ignore")
def gather_points_backward(grad: Array, indices: Array, weights: Array | None, points: int) -> Array:
    out = np.empty((*grad.shape[:2], points), compute_type(grad, indices if weights is None else weights))
    for cloud in range(len(grad)):
        results, targets, factors = _taps(indices[cloud], None if weights is None else weights[cloud], points)
        is_crowded = np.bincount(targets).max(initial=0) > SHORT_RUN
        reads_all = np.array_equal(results, np.arange(grad.shape[2]))
        step = max(ELEMENTS // max(len(targets), points, 1), 1)  # channels at once, as one flat array
        places = (np.arange(min(step, grad.shape[1]))[:, None] * points + targets).ravel()
        for first in range(0, grad.shape[1], step):
            terms, sums = grad[cloud, first : first + step], out[cloud, first : first + step].ravel()
            terms = (terms if reads_all else terms.take(results, 1)).astype(out.dtype, copy=False)
            terms = (terms if factors is None else terms * factors).ravel()
            if is_crowded:  # this is slower, but sums in float64
                sums[:] = np.bincount(places[: len(terms)], terms, len(sums))
            else:
                sums.fill(0)
                np.add.at(sums, places[: len(terms)], terms)
    return out


def gather_stacked(features: Array, indices: Array, point_counts: Array, row_counts: Array) -> Array:
    joined = _joined(indices, point_counts, row_counts, len(features))
    out = gather_points(features.T[None], joined, None)
    return out.reshape(features.shape[1], *indices.shape).transpose(1, 0, 2)


def gather_stacked_backward(grad: Array, indices: Array, point_counts: Array, row_counts: Array, points: int) -> Array:
    by_channel = grad.transpose(1, 0, 2).reshape(1, grad.shape[1], indices.size)
    return gather_points_backward(by_channel, _joined(indices, point_counts, row_counts, points), None, points)[0].T


def interpolate_rows(features: Array, indices: Array, weights: Array) -> Array:
    return gather_points(features.T[None], indices[None], weights[None])[0].T


def interpolate_rows_backward(grad: Array, indices: Array, weights: Array, points: int) -> Array:
    results, targets, factors = _taps(indices, weights, points)
    out = np.zeros((points, grad.shape[1]), compute_type(grad, weights))
    sum_rows(out, targets, grad, results, factors)
    return out


def _taps(indices: Array, weights: Array | None, points: int) -> tuple[Array, Array, Array | None]:
    """Of the taps [M, T] that pass a gradient: their results, their points and their weights."""
    passes = (indices >= 0) & (indices < points) & (True if weights is None else weights != 0)
    return passes.nonzero()[0], indices[passes].astype(np.int64), None if weights is None else weights[passes]


def _padded(features: Array, dtype: np.dtype) -> Array:
    """[C, N] between a column of 0 and one of NaN."""
    padded = np.empty((len(features), features.shape[1] + 2), dtype)
    padded[:, 0], padded[:, 1:-1], padded[:, -1] = 0, features, np.nan
    return padded


def _columns(indices: Array, points: int) -> Array:
    """Where the indices lead in `_padded` features."""
    return indices.astype(np.int64).clip(-1, points) + 1


def _joined(indices: Array, point_counts: Array, row_counts: Array, points: int) -> Array:
    """Indices into each cloud as [1, M * S, 1] indices into the whole stack, with -1 for those outside their cloud."""
    first, count = np.zeros((2, len(indices), 1), np.int64)
    for cloud, rows in zip(slices_of(point_counts), slices_of(row_counts), strict=True):
        members = range(points)[cloud]
        first[rows], count[rows] = members.start, len(members)
    return np.where((indices >= 0) & (indices < count), first + indices, -1).reshape(1, indices.size, 1)
