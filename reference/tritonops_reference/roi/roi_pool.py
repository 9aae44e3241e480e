"""RoI max pooling."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tritonops_reference.common.types import Array, compute_type
from tritonops_reference.roi._bins import (
    BATCH_VALUES,
    Rois,
    cell_ranges,
    classify,
    for_gathering,
    like_bins,
    roi_chunks,
    round_half_away,
)


@np.errstate(all="ignore")
def roi_pool(
    input: Array, boxes: Array, bins_y: int, bins_x: int, scale: float, *, unrounded: bool = False
) -> tuple[Array, Array]:
    """The maxima [K, C, bins_y, bins_x], and the cell `y * W + x` of each as [K, bins_y, bins_x, C], or -1."""
    images, channels, height, width = input.shape
    out = np.empty((len(boxes), channels, bins_y, bins_x), input.dtype)
    argmax = np.full((len(boxes), bins_y, bins_x, channels), -1, np.int32 if height * width < 2**30 else np.int64)
    cells = for_gathering(input.transpose(0, 2, 3, 1), len(boxes) * bins_y * bins_x)

    for chunk in roi_chunks(len(boxes), bins_y * bins_x):
        rois = _classify(boxes[chunk], images, scale, compute_type(input, boxes), unrounded)
        if unrounded:
            start, rest, length = np.zeros_like(rois.low), rois.low, rois.high - rois.low
        else:
            start, rest = round_half_away(rois.low), np.zeros_like(rois.low)
            length = np.maximum(round_half_away(rois.high) - start + 1, 1)
        pooled = rois.valid & (length > 0).all(1)
        roi, row, column = np.indices((len(start), bins_y, bins_x)).reshape(3, -1)
        index, limit = np.stack([row, column], 1), np.array([height, width])
        first, counts = cell_ranges(start[roi], length[roi], index, np.array([bins_y, bins_x]), limit, rest[roi])

        out[chunk] = rois.fill[:, None, None, None]
        for bins, down, across in like_bins(counts * pooled[roi, None], channels):
            y = first[bins, 0, None, None] + np.arange(down)[:, None]
            x = first[bins, 1, None, None] + np.arange(across)
            values = cells[rois.image[roi[bins], None, None], y, x].reshape(len(bins), -1, channels)
            peak, place = _first_maximum(values)
            cell = (y[:, 0] * width + x[:, :, 0]) + (np.arange(down)[:, None] * width + np.arange(across)).take(place)
            out[chunk][roi[bins], :, row[bins], column[bins]] = peak
            argmax[chunk][roi[bins], row[bins], column[bins]] = np.where(peak > -np.inf, cell, -1)
    return out, argmax


def _classify(boxes: Array, images: int, scale: float, dtype: np.dtype[Any], unrounded: bool) -> Rois:
    """An unrounded RoI ends one pixel past its second corner."""
    return classify(boxes.astype(dtype) + np.array([0, 0, 0, unrounded, unrounded], dtype), images, scale, dtype)


def _first_maximum(values: Array) -> tuple[Array, Array]:
    """The maximum along axis 1, passing over NaN, and its first place. `np.argmax` is slow along an inner axis."""
    values = values.astype(compute_type(values), copy=False)
    peak = np.fmax.reduce(values, 1, initial=-np.inf)
    last = values.shape[1] - 1
    places_left = np.arange(last, -1, -1, dtype=np.min_scalar_type(last))[:, None]
    return peak, last - ((values == peak[:, None]) * places_left).max(1)


@np.errstate(all="ignore")
def roi_pool_backward(
    grad: Array, boxes: Array, argmax: Array, shape: Sequence[int], channels_last: bool, scale: float,
    *, unrounded: bool = False,
) -> Array:  # fmt: skip
    """Each upstream value goes to the cell that held the maximum."""
    images, channels, height, width = shape
    dtype = compute_type(grad, boxes)
    result = np.zeros(shape)  # float64, since a cell may get any number of terms
    for chunk in roi_chunks(len(boxes), grad[:1].size, BATCH_VALUES):
        plane = _classify(boxes[chunk], images, scale, dtype, unrounded).image[:, None] * channels + np.arange(channels)
        cell = argmax[chunk].transpose(0, 3, 1, 2)
        target = np.add(plane[:, :, None, None] * (height * width), cell, order="C").ravel()
        upstream = grad[chunk].astype(np.float64).ravel()
        if cell.min(initial=0) < 0:
            found = (cell >= 0).ravel()
            target, upstream = target[found], upstream[found]
        np.add.at(result.reshape(-1), target, upstream)
    return result.astype(dtype, copy=False)


unrounded_roi_pool = partial(roi_pool, unrounded=True)
unrounded_roi_pool_backward = partial(roi_pool_backward, unrounded=True)
