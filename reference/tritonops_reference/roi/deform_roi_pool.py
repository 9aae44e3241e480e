"""Deformable RoI pooling. A RoI's output is its window of the map times a matrix with a row for each bin."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tritonops_reference.common.types import Array, compute_type
from tritonops_reference.roi._bins import classify, roi_chunks
from tritonops_reference.roi._spans import Samples, samples_along, sound_rois

WEIGHTS = 1 << 22  # held at once, if every bin read the whole map


class Taps(NamedTuple):
    """Along one axis."""

    cells: slice
    weights: Array  # [bins, cells]
    slopes: Array  # of the weights, as a bin moves by a cell
    length: float  # of the RoI


@np.errstate(all="ignore")
def deform_roi_pool(input: Array, rois: Array, offset: Array, scale: float, sampling_ratio: int, gamma: float) -> Array:
    out = np.empty((len(rois), input.shape[1], *offset.shape[2:]), input.dtype)
    placed = classify(rois, len(input), scale, compute_type(input, rois, offset))
    lost = placed.valid[:, None, None] & ~np.isfinite(offset).all(1)
    out[:] = np.where(lost, np.nan, placed.fill[:, None, None])[:, None]
    for roi, image, (row, column), ys, xs in _bins(input, rois, offset, scale, sampling_ratio, gamma):
        window = _cells(input[image, :, ys.cells, xs.cells])
        out[roi, :, row, column] = _product(_outer(ys.weights, xs.weights), window)
    return out


@np.errstate(all="ignore")
def deform_roi_pool_backward(
    grad: Array, input: Array, rois: Array, offset: Array, scale: float, sampling_ratio: int, gamma: float,
    wanted: Sequence[bool],
) -> tuple[Array, Array]:  # fmt: skip
    input_grad, offset_grad = np.zeros(input.shape if wanted[0] else 0), np.zeros(offset.shape if wanted[1] else 0)
    for roi, image, (row, column), ys, xs in _bins(input, rois, offset, scale, sampling_ratio, gamma):
        upstream = grad[roi, :, row, column].astype(np.float64)
        if wanted[0]:
            target = input_grad[image, :, ys.cells, xs.cells]
            target += _product(_outer(ys.weights, xs.weights).T, upstream).T.reshape(target.shape)
        if wanted[1]:
            window = _cells(input[image, :, ys.cells, xs.cells])
            reads = ys.weights.any(1, keepdims=True) & xs.weights.any(1, keepdims=True)
            for axis, slopes in enumerate([_outer(ys.weights, xs.slopes), _outer(ys.slopes, xs.weights)]):
                slope = (_product(slopes, window) * upstream).sum(1, where=reads)
                offset_grad[roi, axis, row, column] = gamma * (xs, ys)[axis].length * slope
    dtype = compute_type(input, rois, offset)
    return input_grad.astype(dtype, copy=False), offset_grad.astype(dtype, copy=False)


def _bins(
    input: Array, rois: Array, offset: Array, scale: float, sampling_ratio: int, gamma: float
) -> Iterator[tuple[int, int, Array, Taps, Taps]]:
    """Batches of one RoI's bins: its number and image, their rows and columns, and what they read in y and in x."""
    dtype, bins, size = compute_type(input, rois, offset), offset.shape[2:], input.shape[2:]
    for roi in sound_rois(rois, len(input), bins, scale, sampling_ratio, True, dtype):
        starts = roi.start[:, None, None] + (gamma * roi.length)[:, None, None] * offset[roi.number, ::-1]
        finite = np.array(np.nonzero(np.isfinite(starts).all(0)))
        for some in roi_chunks(finite.shape[1], size[0] * size[1], WEIGHTS):
            index = finite[:, some]
            ys, xs = (
                samples_along(roi, axis, starts[axis, index[0], index[1]], index[axis], bins[axis], size[axis], dtype)
                for axis in range(2)
            )
            if ys.cell.size and xs.cell.size and input.size:
                yield roi.number, roi.image, index, _taps(ys, size[0]), _taps(xs, size[1])


def _taps(samples: Samples, size: int) -> Taps:
    owner = samples.exists.nonzero()[0]
    cell, fraction, moves = (array[samples.exists] for array in (samples.cell, samples.fraction, samples.moves))
    first, end = cell.min(), min(cell.max() + 2, size)
    bins, pitch = len(samples.cell), end - first + 1

    def spread(here: Array, following: Array) -> Array:
        place = owner * pitch + cell - first
        sums = np.bincount(place, here, bins * pitch) + np.bincount(place + 1, following, bins * pitch)
        return sums.reshape(bins, pitch)[:, :-1] / samples.total

    return Taps(slice(first, end), spread(1 - fraction, fraction), spread(-1.0 * moves, moves), samples.length)


def _cells(window: Array) -> Array:
    """[cells, C]."""
    return window.astype(np.float64).reshape(len(window), -1).T


def _outer(down: Array, across: Array) -> Array:
    return (down[:, :, None] * across[:, None]).reshape(len(down), -1)


def _product(weights: Array, values: Array) -> Array:
    """`weights @ values`, where a value with the weight 0 takes no part even if it is infinite or NaN."""
    result = weights @ values
    return result if np.isfinite(result.sum()) else np.stack([row[row != 0] @ values[row != 0] for row in weights])
