"""Bins of evenly spaced bilinear samples. Where they lie is found in float64, and then counted from a cell nearby."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tritonops_reference.common.types import Array
from tritonops_reference.roi._bins import classify, roi_chunks


class Samples(NamedTuple):
    """Along one axis, the samples within a cell of the map. The arrays are [bins, most samples], or [bins]."""

    cell: Array  # at or before each
    fraction: Array  # the next cell's weight
    exists: Array
    moves: Array  # False where it has been moved onto the map's edge
    skips_first: Array  # [bins]
    total: float  # of a bin, with those off the map
    length: float  # of the RoI


class Roi(NamedTuple):
    number: int
    image: int
    start: Array  # (y, x), like every pair here
    length: Array
    samples: Array  # along each side of a bin


def sound_rois(
    rois: Array, images: int, bins: tuple[int, ...], scale: float, sampling_ratio: int, aligned: bool,
    dtype: np.dtype[Any],
) -> Iterator[Roi]:  # fmt: skip
    """All but padding and faulty ones. The number of samples is decided in `dtype`."""
    for chunk in roi_chunks(len(rois), 1):
        image, low, high, valid, _ = classify(rois[chunk], images, scale, dtype)
        rounded = (high - 0.5) - (low - 0.5) if aligned else np.maximum(high - low, 1)
        samples = np.ceil(rounded / np.array(bins, dtype)).clip(0).astype(np.float64)
        if sampling_ratio > 0:
            samples[:] = sampling_ratio
        start, end = (rois[chunk][:, columns].astype(np.float64) * scale for columns in ([2, 1], [4, 3]))
        start, length = (start - 0.5, end - start) if aligned else (start, np.maximum(end - start, 1))
        for row in np.flatnonzero(valid):
            yield Roi(chunk.start + row, image[row], start[row], length[row], samples[row])


def samples_along(roi: Roi, axis: int, start: Array, index: Array, bins: int, size: int, dtype: Any) -> Samples:
    """Of the bins `index` of `bins`, if the RoI began at `start`. They ascend, also in an inverted RoI."""
    total, bin_size = roi.samples[axis], roi.length[axis] / bins
    step = abs(bin_size) / max(total, 1)
    lowest = start + (index + (bin_size < 0)) * bin_size + 0.5 * step
    pace = max(step, 2.0**-100)
    skipped = np.ceil((-1 - lowest) / pace).clip(0, total)
    count = (np.minimum(np.floor((size - lowest) / pace) + 1, total) - skipped).clip(0, 2 * size + 64 if size else 0)
    first = (lowest + skipped * step).clip(-1, size)[:, None]
    origin, sample = np.floor(first), np.arange(int(count.max()))

    free = (first - origin).astype(dtype) + sample.astype(dtype) * dtype.type(min(step, size + 2))
    low, high = (-origin).astype(dtype), (size - 1 - origin).astype(dtype)
    position = free.clip(low, high)
    whole = np.floor(position)
    exists, moves = sample < count[:, None], (free >= low) & (free < high)
    cell = (origin + whole).astype(np.intp)
    return Samples(cell, position - whole, exists, moves, skipped > 0, total, roi.length[axis])
