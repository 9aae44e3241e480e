"""RoIAlign, on one map or on a pyramid.

Bilinear weights are separable, so a RoI's output is `row_weights @ window @ column_weights.T` for each channel, and its
gradient the same product transposed. RoIs are taken one at a time, so working memory doesn't depend on their number.
The inputs' type decides which samples count. Their positions, weights and sums are float64.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tritonops_reference.common.types import Array, compute_type
from tritonops_reference.roi._bins import NEAR, classify, refined, roi_chunks

WINDOW_ELEMENTS = 1 << 18  # larger windows are taken a few channels at a time
SERIAL_PRODUCT = 1 << 18  # a larger one wakes OpenBLAS's threads, which then spin and hold up torch's
FEW_SAMPLES = 16
SHORT_SUM = 48  # cells along a side; longer sums are taken in float64
PLACED_AT_ONCE = 64

Taps = tuple[Array, Array]  # along one axis: ascending cells, and their weights as [bins, cells]
Box = tuple[Array, Array]  # (y, x) corners in the inputs' type, and in float64


def roi_align(
    input: Array, rois: Array, bins_y: int, bins_x: int, scale: float, sampling_ratio: int, aligned: bool
) -> Array:
    return pyramid_roi_align([input], rois, bins_y, bins_x, [scale], 0.0, sampling_ratio, aligned)


def pyramid_roi_align(
    features: Sequence[Array], rois: Array, bins_y: int, bins_x: int,
    scales: Sequence[float], split_area: float, sampling_ratio: int, aligned: bool,
) -> Array:  # fmt: skip
    dtype, (images, channels) = compute_type(rois, *features), features[0].shape[:2]
    out = np.zeros((len(rois), channels, bins_y, bins_x), features[0].dtype)
    with np.errstate(all="ignore"):
        places = _place(rois, images, scales, split_area, dtype)
        for (level, image, box, fill), pooled in zip(places, out, strict=True):
            if box is None:
                pooled[:] = fill
                continue
            planes = features[level][image]
            rows, columns = _box_taps(box, planes.shape, pooled.shape, sampling_ratio, aligned)
            wide = dtype if max(len(rows[0]), len(columns[0])) <= SHORT_SUM else np.float64
            down, across = rows[1].astype(wide), columns[1].astype(wide)
            for window in _windows(channels, rows[0], columns[0]):
                pooled[window[0]] = _transform(down, planes[window].astype(wide), across)
    return out


def roi_align_backward(
    grad: Array, rois: Array, templates: Sequence[Array], channels_last: Sequence[bool],
    scales: Sequence[float], split_area: float, sampling_ratio: int, aligned: bool,
) -> list[Array]:  # fmt: skip
    dtype, images, channels = compute_type(rois, *templates), len(templates[0]), grad.shape[1]
    results = [np.zeros((images, channels, *template.shape[2:])) for template in templates]
    with np.errstate(all="ignore"):
        places = _place(rois, images, scales, split_area, dtype)
        for (level, image, box, _), upstream in zip(places, grad, strict=True):
            if box is None:
                continue
            planes = results[level][image]
            rows, columns = _box_taps(box, planes.shape, upstream.shape, sampling_ratio, aligned)
            for window in _windows(channels, rows[0], columns[0]):
                planes[window] += _transform(rows[1].T, upstream[window[0]].astype(np.float64), columns[1].T)
        return [result.astype(dtype, copy=False) for result in results]


def _place(
    rois: Array, images: int, scales: Sequence[float], split_area: float, dtype: np.dtype[Any]
) -> Iterator[tuple[int, int, Box | None, float]]:
    """Each RoI's level, its image, its (y, x) corners in that map's cells, and its output if those are None."""
    thresholds = (split_area * 4.0 ** np.arange(len(scales) - 1)).astype(dtype)
    for chunk in roi_chunks(len(rois), 1, PLACED_AT_ONCE):
        _, x1, y1, x2, y2 = rois[chunk].astype(dtype).T
        levels = (((x2 - x1) * (y2 - y1))[:, None] >= thresholds).sum(1)
        placed = classify(rois[chunk], images, np.array(scales)[levels, None], dtype)
        exact = rois[chunk][:, [[2, 1], [4, 3]]].astype(dtype) * np.array(scales, np.float64)[levels, None, None]
        for level, corners, image, low, high, valid, fill in zip(levels, exact, *placed, strict=True):
            yield level, image, (np.array([low, high]), corners) if valid else None, fill


def _box_taps(
    box: Box, map_shape: Sequence[int], out_shape: Sequence[int], sampling_ratio: int, aligned: bool
) -> tuple[Taps, Taps]:
    (low, high), (exact_low, exact_high) = (corners - corners.dtype.type(0.5 * aligned) for corners in box)
    least = -np.inf if aligned else 1
    y, x = zip(low, np.maximum(high - low, least), exact_low, np.maximum(exact_high - exact_low, least), strict=True)
    return (
        _axis_taps(y, out_shape[1], map_shape[1], sampling_ratio),
        _axis_taps(x, out_shape[2], map_shape[2], sampling_ratio),
    )


def _axis_taps(extent: Sequence[Any], bins: int, size: int, sampling_ratio: int) -> Taps:
    """Each bin is the mean of evenly spaced samples. One that lies over a cell off the map counts as 0."""
    start, length, exact_start, exact_length = extent
    real = start.dtype.type
    bin_size = length / real(bins)
    samples = real(sampling_ratio) if sampling_ratio > 0 else np.ceil(bin_size)
    edges = start + np.arange(bins, dtype=real)[:, None] * bin_size
    if samples <= FEW_SAMPLES or abs(bin_size) <= 1:
        index = np.arange(max(int(samples), 0), dtype=real)
    else:  # only those near the map, of what may be billions
        spacing = bin_size / samples
        first = np.floor(((-1 if spacing > 0 else size) - edges) / spacing).clip(1, samples) - 1
        index = first + np.arange(int(min(samples, (size + 1) / abs(spacing) + 4)), dtype=real)
    positions = edges + (index + real(0.5)) * bin_size / samples
    counted = (index < samples) & (positions >= -1) & (positions <= size)
    if not (size and counted.any()):
        return np.zeros(0, np.intp), np.zeros((bins, 0))

    share = (np.arange(bins)[:, None] + (index.astype(np.float64) + 0.5) / samples) / bins
    positions = refined(positions, exact_start + share * exact_length, abs(start) + abs(length) < NEAR)
    owners, positions = counted.nonzero()[0], positions[counted].clip(0, size - 1)
    before = positions.astype(np.intp)
    after, fractions = np.minimum(before + 1, size - 1), positions - before
    low, span = before.min(), after.max() - before.min() + 1
    weights = np.bincount(owners * span + before - low, 1 - fractions, bins * span)
    weights += np.bincount(owners * span + after - low, fractions, bins * span)
    weights = weights.reshape(bins, span) / samples
    # Skipping the cells between sparse samples pays only if they are most.
    kept = np.arange(span) if span <= 6 * len(positions) else np.flatnonzero(weights.any(0))
    return low + kept, weights[:, kept]


def _windows(channels: int, rows: Array, columns: Array) -> Iterator[tuple[Any, ...]]:
    """Indices into [C, H, W] that cover these rows and columns of all channels."""
    if not (len(rows) and len(columns)):
        return
    cells: tuple[Any, ...] = (slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1))
    if rows[-1] - rows[0] >= len(rows) or columns[-1] - columns[0] >= len(columns):
        cells = np.ix_(rows, columns)
    step = max(WINDOW_ELEMENTS // (len(rows) * len(columns)), 1)
    for first in range(0, channels, step):
        yield slice(first, first + step), *cells


def _transform(left: Array, values: Array, right: Array) -> Array:
    """`left @ values @ right.T`, where a value with the weight 0 takes no part even if it is infinite or NaN."""
    mixed, step = (left @ values).reshape(-1, right.shape[1]), max(SERIAL_PRODUCT // right.size, 1)
    result = np.empty((len(mixed), len(right)), np.result_type(mixed, right))
    for first in range(0, len(mixed), step):
        np.matmul(mixed[first : first + step], right.T, out=result[first : first + step])
    if np.isfinite(result.sum()):
        return result.reshape(len(values), len(left), len(right))
    mixed_rows = np.stack([weights[weights > 0] @ values[:, weights > 0] for weights in left], 1)
    return np.stack([mixed_rows[..., weights > 0] @ weights[weights > 0] for weights in right], 2)
