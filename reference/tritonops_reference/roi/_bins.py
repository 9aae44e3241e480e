"""What the pooling operators share: sorting out RoIs, bins of whole cells, and batches of like bins."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tritonops_reference.common.types import Array

CHUNK_BINS = 1 << 15  # bins whose geometry is held at once
BATCH_VALUES = 1 << 18  # values gathered at once, unless one bin has more: they stay in the cache
NEAR = 2.0**25  # RoIs that reach further keep their float32 positions


class Rois(NamedTuple):
    image: Array
    low: Array  # [K, 2] as (y, x), like every pair here
    high: Array
    valid: Array
    fill: Array  # the output where there is nothing to pool: NaN for a faulty RoI, otherwise 0


def classify(boxes: Array, images: int, scale: float | Array, dtype: np.dtype[Any]) -> Rois:
    """Scales [K, 5] RoIs by a number or a column. Padding and faulty ones aren't `valid`: a point in image 0."""
    index, corners = boxes[:, 0].astype(dtype), boxes[:, 1:].astype(dtype) * dtype.type(scale)
    valid = (index >= 0) & (index < images) & np.isfinite(corners[:, 2:] - corners[:, :2]).all(1)
    corners[~valid] = 0
    fill = np.where(valid | (index < 0), 0, np.nan).astype(dtype)
    return Rois(np.where(valid, index, 0).astype(np.intp), corners[:, [1, 0]], corners[:, [3, 2]], valid, fill)


def refined(rounded: Array, exact: Array, near: Any) -> Array:
    """The float64 positions that weights come from, for `rounded` ones that decide which samples count.

    In float32 they are multiples of 2**-22, so that a sample on a cell's centre gives its neighbour no weight at all.
    """
    return rounded if rounded.dtype == np.float64 else np.round(np.where(near, exact, rounded) * 2.0**22) / 2.0**22


def round_half_away(values: Array) -> Array:
    fraction, whole = np.modf(values)
    return whole + np.trunc(2 * fraction)


def cell_ranges(
    start: Array, length: Array, index: Array, bins: Array, limit: Array, rest: Any = 0
) -> tuple[Array, Array]:
    """The first cell and the number of cells of bin `index` of `bins`, which divide `length` from `start + rest` on."""
    bin_size, index = length / bins.astype(start.dtype), index.astype(start.dtype)
    first = np.clip(np.floor(index * bin_size + rest) + start, 0, limit).astype(np.intp)
    end = np.clip(np.ceil((index + 1) * bin_size + rest) + start, 0, limit).astype(np.intp)
    return first, end - first


def roi_chunks(count: int, bins_per_roi: int, budget: int = CHUNK_BINS) -> Iterator[slice]:
    step = max(budget // max(bins_per_roi, 1), 1)
    return (slice(start, start + step) for start in range(0, count, step))


def like_bins(counts: Array, values_per_point: int) -> Iterator[tuple[Array, int, int]]:
    """Batches of the bins that have equal, positive `counts` [bins, 2] of points: their indices, and those counts."""
    live = np.flatnonzero((counts > 0).all(1))
    if not live.size or not values_per_point:
        return
    order = live[np.lexsort(counts[live].T)]
    for alike in np.split(order, np.flatnonzero(np.diff(counts[order], axis=0).any(1)) + 1):
        down, across = counts[alike[0]].tolist()
        step = max(BATCH_VALUES // (down * across * values_per_point), 1)
        for start in range(0, len(alike), step):
            yield alike[start : start + step], down, across


def for_gathering(cells: Array, bins: int) -> Array:
    """`cells` [..., channels], copied to put each cell's channels side by side if `bins` are enough to repay that."""
    return np.ascontiguousarray(cells) if 64 * bins * cells.shape[-1] >= cells.size else cells
